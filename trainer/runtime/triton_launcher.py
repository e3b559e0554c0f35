"""Launches Triton kernels with less host overhead, for those that run in every step."""

from typing import Any

from torch import Tensor
from triton.compiler import CompiledKernel


class Launcher:
    """Remembers a kernel's compiled variants, as Triton takes longer to pick one than to launch."""

    def __init__(self, kernel: Any, warps: int = 4) -> None:
        self._kernel = kernel
        self._warps = warps
        # By signature: the compiled kernel, and its constants in the order of its parameters.
        self._variants: dict[tuple[object, ...], tuple[CompiledKernel, list[object]]] = {}

    def __call__(self, programs: int, *arguments: Any, **constants: object) -> None:
        """Launch a 1-D grid of `programs`. `constants` are the kernel's `constexpr` parameters.

        The kernel must list every integer argument in `do_not_specialize`.
        """
        signature = *map(_specialization, arguments), *constants.items()
        if variant := self._variants.get(signature):
            variant[0][programs, 1, 1](*arguments, *variant[1])
        elif compiled := self._kernel[programs,](*arguments, **constants, num_warps=self._warps):
            pairs = zip(self._kernel.params, arguments, strict=False)
            assert all(name.do_not_specialize for name, x in pairs if isinstance(x, int))
            names = self._kernel.arg_names[len(arguments) :]
            self._variants[signature] = compiled, [constants[name] for name in names]


def _specialization(argument: Tensor | tuple[Tensor, ...] | float | None) -> object:
    """Return the properties of an argument for which Triton compiles another variant."""
    if isinstance(argument, Tensor):
        return argument.get_device(), argument.dtype, argument.data_ptr() % 16 == 0
    if isinstance(argument, tuple):
        return tuple(map(_specialization, argument))
    return type(argument), isinstance(argument, int) and argument < 2**31
