"""The bounded host memory in which a snapshot's files wait for background threads to write them.

Training pauses only for the copy into this buffer, and for longer only if the buffer is full.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainer.checkpoint.tensor_file import ALIGNMENT
from trainer.runtime.host_memory import HostMemory, round_up

MAX_BLOCK_BYTES = 2**27
MIN_BLOCK_BYTES = 2**16  # holds the widest row
WRITERS = 4

T = TypeVar("T")


class StagingBuffer:
    """A pool of blocks, pinned if the device is a GPU, with the threads that write from them.

    Files are packed one after another into the current block. A block is reused once all of its
    files are written.
    """

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self._device = device
        block = min(max(size // (2 * WRITERS), MIN_BLOCK_BYTES), MAX_BLOCK_BYTES)
        self._block_bytes = block - block % ALIGNMENT
        count = max(size // block, 1)
        self._writers = ThreadPoolExecutor(WRITERS, "checkpoint")
        # Pinning takes several times as long as a copy from the GPU, so it is done at start-up.
        self._unused = deque(self._writers.submit(self._new_block) for _ in range(count))
        # The blocks in use, oldest first, each with the writes of its files.
        self._busy: deque[tuple[HostMemory, list[Future[Any]]]] = deque()
        self._remaining = torch.empty(0, dtype=torch.uint8)  # the free end of the current block

    def wait_until_made(self) -> None:
        """Wait until the blocks have been allocated and pinned."""
        for block in self._unused:
            block.result()

    def reserve(self, least: int) -> int:
        """Return how large the next file may be, taking another block if that is below `least`.

        This waits for writes to finish while every block is in use.
        """
        if len(self._remaining) < least:
            oldest_is_free = self._busy and all(write.done() for write in self._busy[0][1])
            if oldest_is_free or not self._unused:
                block, writes = self._busy.popleft()
                wait(writes)
            else:
                block = self._unused.popleft().result()
            self._busy.append((block, []))
            self._remaining = block.records.view(torch.uint8).flatten()
        return len(self._remaining)

    def add(
        self, size: int, fill: Callable[[Tensor], None], write: Callable[[memoryview], T]
    ) -> Future[T]:
        """Call `fill` on `size` bytes now, and `write` on them in the background.

        A file larger than a block gets memory of its own, outside the buffer's bound.
        """
        oversize = size > self._block_bytes
        if oversize:
            memory = torch.empty(size, dtype=torch.uint8)
        else:
            self.reserve(size)
            memory = self._remaining[:size]
            self._remaining = self._remaining[round_up(size, ALIGNMENT) :]
        fill(memory)
        written = self._writers.submit(write, memory.numpy().data)
        if not oversize:
            self._busy[-1][1].append(written)
        return written

    def _new_block(self) -> HostMemory:
        block = HostMemory(self._block_bytes // ALIGNMENT - 1, ALIGNMENT // 4, self._device)
        if not block.is_pinned:
            # Touch each page first, as page faults inside the CUDA driver would block other calls.
            block.records.numpy()[::64] = 0
            block.pin(block.capacity)
        return block
