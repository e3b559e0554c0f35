"""Launching a Triton kernel in every step, where the host's time counts."""

from typing import Any

from torch import Tensor
from triton.compiler import CompiledKernel


class Launcher:
    """Triton spends longer on choosing among a kernel's variants than on the launch."""

    def __init__(self, kernel: Any, warps: int = 4) -> None:
        self._kernel = kernel
        self._warps = warps
        self._known: dict[tuple[object, ...], tuple[CompiledKernel, list[object]]] = {}

    def __call__(self, programs: int, *arguments: Any, **constants: object) -> None:
        """The kernel must not specialise on any integer."""
        kind = *map(_kind, arguments), *constants.items()
        if known := self._known.get(kind):
            known[0][programs, 1, 1](*arguments, *known[1])
        elif compiled := self._kernel[programs,](*arguments, **constants, num_warps=self._warps):
            pairs = zip(self._kernel.params, arguments, strict=False)
            assert all(name.do_not_specialize for name, x in pairs if isinstance(x, int))
            names = self._kernel.arg_names[len(arguments) :]
            self._known[kind] = compiled, [constants[name] for name in names]


def _kind(argument: Tensor | float | None) -> object:
    if isinstance(argument, Tensor):
        return argument.get_device(), argument.dtype, argument.data_ptr() % 16 == 0
    return type(argument), isinstance(argument, int) and argument < 2**31
