"""Replaying a function of lists as one CUDA graph, whatever their length."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor

from trainer.graph import Graph


class Replay:
    """A cache's bookkeeping is a hundred small kernels, which take longer to launch than to run.

    The lists are padded with zeros, on which the function must do nothing. Longer ones than ever
    before are captured anew. On a CPU, the function is just called.
    """

    def __init__(self) -> None:
        self._length = 0

    def __call__(
        self, function: Callable[..., Sequence[Tensor]], *lists: Tensor
    ) -> Sequence[Tensor]:
        if lists[0].is_cpu:
            return function(*lists)
        length = len(lists[0])
        if length > self._length or not self._length:
            # Bags of fixed length need no margin. Once they have varied, they get one.
            self._length = length * 9 // 8 if self._length else max(length, 1)
            self._graph = Graph(function, [values.new_zeros(self._length) for values in lists])
        if gap := self._length - length:
            lists = tuple(F.pad(values, (0, gap)) for values in lists)
        return [output.clone() for output in self._graph(*lists)]
