"""Replaying a function of lists as one CUDA graph, whatever their length."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor

from trainer.runtime.cuda_graph import Graph


class Replay:
    """Bookkeeping on ids is dozens of small kernels, which take longer to launch than to run.

    The lists are padded with zeros, which the function must pass over. Longer ones than ever before
    are captured anew. On a CPU, the function is just called.
    """

    def __init__(self) -> None:
        self._lengths: list[int] = []

    def __call__(
        self, function: Callable[..., Sequence[Tensor]], *lists: Tensor
    ) -> Sequence[Tensor]:
        if lists[0].is_cpu:
            return function(*lists)
        # Lists of fixed length need no margin. Once one has varied, it gets one.
        known = self._lengths or [max(len(values), 1) for values in lists]
        lengths = [n if len(x) <= n else len(x) * 9 // 8 for x, n in zip(lists, known, strict=True)]
        pairs = list(zip(lists, lengths, strict=True))
        if lengths != self._lengths:
            self._lengths = lengths
            self._graph = Graph(function, [values.new_zeros(length) for values, length in pairs])
        padded = (F.pad(x, (0, length - len(x))) if len(x) < length else x for x, length in pairs)
        return [output.clone() for output in self._graph(*padded)]
