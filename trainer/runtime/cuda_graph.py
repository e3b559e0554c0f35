"""Captures a function of fixed-shape tensors as one CUDA graph, to save its launch overhead."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

WARM_UP_CALLS = 2


class Graph:
    """A captured function, which is called as the function would be.

    `inputs` become the graph's static input buffers. The function is run on them to warm up before
    the capture, so it must not update any weights. Shapes are fixed, so the exchanges, whose number
    of ids varies, stay outside.
    """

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
        """Copy the inputs in, casting them, and replay. The next call overwrites the result."""
        for buffer, values in zip(self._inputs, inputs, strict=True):
            buffer.copy_(values)
        self._graph.replay()
        return self._outputs
