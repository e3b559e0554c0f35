"""Launches Triton kernels with less host overhead, for those that run in every step."""

from typing import Any

from torch import Tensor
from triton.compiler import CompiledKernel


class Launcher:
    """Remembers a kernel's compiled variants, as Triton takes longer to pick one than to launch."""

    def __init__(self, kernel: Any, warps: int = 4) -> None:
        self._kernel = kernel
        self._warps = warps
        self._variants: dict[tuple[object, ...], tuple[CompiledKernel, list[object]]] = {}

    def __call__(self, programs: int, *arguments: Any, **constants: object) -> None:
        """Launch a 1-D grid of `programs`. `constants` are the kernel's `constexpr` parameters.

        The kernel must list every integer argument in `do_not_specialize`.
        """
        signature = *map(_specialization, arguments), *constants.items()
        variant = self._variants.get(signature)
        if variant:
            compiled, constant_values = variant
            compiled[programs, 1, 1](*arguments, *constant_values)
            return
        compiled = self._kernel[programs,](*arguments, **constants, num_warps=self._warps)
        if compiled:  # Triton's interpreter compiles nothing
            pairs = zip(self._kernel.params, arguments, strict=False)
            assert all(name.do_not_specialize for name, x in pairs if isinstance(x, int))
            names = self._kernel.arg_names[len(arguments) :]
            self._variants[signature] = compiled, [constants[name] for name in names]


def _specialization(argument: Tensor | float | None) -> object:
    """Return the properties of an argument for which Triton compiles another variant."""
    if isinstance(argument, Tensor):
        return argument.get_device(), argument.dtype, argument.data_ptr() % 16 == 0
    return type(argument), isinstance(argument, int) and argument < 2**31
