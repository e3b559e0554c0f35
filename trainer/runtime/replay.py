"""CUDA graphs for functions of 1-D tensors whose lengths vary from batch to batch."""

from collections.abc import Callable, Sequence

import torch.nn.functional as F
from torch import Tensor

from trainer.runtime.cuda_graph import Graph


class PaddedGraph:
    """Runs one function as a CUDA graph, padding its inputs to the captured lengths.

    Bookkeeping on ids is dozens of small kernels, which take longer to launch than to run. The
    function must ignore the padding, which is zeros, and its outputs are not trimmed. An input that
    outgrows the graph causes a new capture, with warm-up calls on all zeros. On a CPU, the function
    is simply called.
    """

    def __init__(self) -> None:
        self._lengths: list[int] = []

    def __call__(
        self, function: Callable[..., Sequence[Tensor]], *lists: Tensor
    ) -> Sequence[Tensor]:
        if lists[0].is_cpu:
            return function(*lists)
        # The first capture fits exactly, as many inputs never vary. One that grows gets a margin.
        captured = self._lengths or [max(len(values), 1) for values in lists]
        lengths = [
            n if len(x) <= n else len(x) * 9 // 8 for x, n in zip(lists, captured, strict=True)
        ]
        pairs = list(zip(lists, lengths, strict=True))
        if lengths != self._lengths:
            self._lengths = lengths
            self._graph = Graph(function, [values.new_zeros(length) for values, length in pairs])
        padded = (F.pad(x, (0, length - len(x))) if len(x) < length else x for x, length in pairs)
        return [output.clone() for output in self._graph(*padded)]
