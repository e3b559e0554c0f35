"""Replaying a function of fixed shapes as one CUDA graph."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

WARM_UP_CALLS = 2


class Graph:
    """The function is also run on `inputs` while being captured, so it must not train."""

    def __init__(self, function: Callable[..., Sequence[Tensor]], inputs: Sequence[Tensor]) -> None:
        self._inputs = inputs
        self._graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        with stream:
            for _ in range(WARM_UP_CALLS):
                function(*inputs)
        # Other threads, such as NCCL's watchdog, may go on calling CUDA.
        with torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local"):
            self._outputs = function(*inputs)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Cast the inputs to the captured types and replay. The next call overwrites the result."""
        for buffer, values in zip(self._inputs, inputs, strict=True):
            buffer.copy_(values)
        self._graph.replay()
        return self._outputs
