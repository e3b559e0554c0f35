"""CUDA graphs, which save the host from launching each kernel: of a function, or of a pipeline."""

import gc
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TypeVar

import torch
from torch import Tensor

WARM_UP_CALLS = 2
SMALL_SHARE = 1 / 32  # of a GPU's memory, which is well within what a plan leaves spare

T = TypeVar("T")


class Graph:
    """A captured function, which is called as the function would be.

    `inputs` become the graph's static input buffers. The function is run on them to warm up before
    the capture, so it must not update any weights.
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
        capture = torch.cuda.graph(self._graph, stream=stream, capture_error_mode="thread_local")
        with _without_collection(), capture:
            self._outputs = function(*inputs)

    def __call__(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Copy the inputs in, casting them, and replay. The next call overwrites the result."""
        for buffer, values in zip(self._inputs, inputs, strict=True):
            buffer.copy_(values)
        self._graph.replay()
        return self._outputs


class GraphPool:
    """Graphs that share their memory, and so must be replayed in the order of their capture.

    They cannot use what the allocator has cached, nor it theirs, so each is given back in turn.
    """

    def __init__(self) -> None:
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
        self._bytes = 0  # counted in each capture, as a snapshot may take memory between two
        self._handle = torch.cuda.graph_pool_handle()
        self._graphs: list[torch.cuda.CUDAGraph] = []

    def capture(self, issue: Callable[[], T]) -> tuple[Callable[[], None], T]:
        """Capture what `issue` puts on the current stream. Return its replay, and its result."""
        graph = torch.cuda.CUDAGraph()
        self._graphs.append(graph)
        reserved = torch.cuda.memory_reserved()
        # `to_host` allocates pinned memory meanwhile, which a stricter mode forbids.
        with _without_collection():
            graph.capture_begin(self._handle, capture_error_mode="relaxed")
            try:
                result = issue()
            except BaseException:
                with suppress(RuntimeError):  # its complaint of unjoined streams would hide this
                    graph.capture_end()
                raise
            graph.capture_end()
        self._bytes += torch.cuda.memory_reserved() - reserved
        return graph.replay, result

    def is_small(self) -> bool:
        """Return whether its memory may stay set aside while other work runs."""
        total = torch.cuda.get_device_properties().total_memory
        return bool(self._bytes <= SMALL_SHARE * total)

    def close(self) -> None:
        torch.cuda.synchronize()
        for graph in self._graphs:
            graph.reset()
        torch.cuda.empty_cache()


@contextmanager
def _without_collection() -> Iterator[None]:
    """Freeing pinned or mapped memory waits for the device, which would ruin a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def borrowed(tensor: Tensor) -> Tensor:
    """Return a view that does not keep a GPU's memory allocated. Host memory is kept."""
    if tensor.is_cpu:
        return tensor
    owner = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(
        owner.data_ptr(), tensor.device, owner.nbytes()
    )
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def to_host(tensor: Tensor) -> Tensor:
    """Return a copy in host memory, without waiting for it."""
    if tensor.is_cpu or not torch.cuda.is_current_stream_capturing():
        return tensor.to("cpu", non_blocking=True, copy=True)
    # torch never frees pinned memory that a capturing stream has allocated.
    with torch.cuda.stream(torch.cuda.default_stream()):
        pinned = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)
    return pinned.copy_(tensor, non_blocking=True)
