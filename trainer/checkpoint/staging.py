"""The bounded host memory in which a snapshot's files wait to be written."""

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
    """Files lie end to end in blocks. A block is used again once all of its files are written."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.size = size
        self._device = device
        block = min(max(size // (2 * WRITERS), MIN_BLOCK_BYTES), MAX_BLOCK_BYTES)
        self._block_bytes = block - block % ALIGNMENT
        count = max(size // block, 1)
        self._writers = ThreadPoolExecutor(WRITERS, "checkpoint")
        # Pinning takes several times as long as a copy from the GPU, so it is done at start-up.
        self._unused = deque(self._writers.submit(self._new_block) for _ in range(count))
        self._busy: deque[tuple[HostMemory, list[Future[Any]]]] = deque()
        self._left = torch.empty(0, dtype=torch.uint8)  # of the newest busy block

    def wait_until_made(self) -> None:
        for block in self._unused:
            block.result()

    def room(self, least: int) -> int:
        """Return how large the next file may be. This waits while the buffer is full."""
        if len(self._left) < least:
            oldest_is_free = self._busy and all(write.done() for write in self._busy[0][1])
            if oldest_is_free or not self._unused:
                block, writes = self._busy.popleft()
                wait(writes)
            else:
                block = self._unused.popleft().result()
            self._busy.append((block, []))
            self._left = block.records.view(torch.uint8).flatten()
        return len(self._left)

    def add(
        self, size: int, fill: Callable[[Tensor], None], write: Callable[[memoryview], T]
    ) -> Future[T]:
        """Fill a file now, and write it later. One larger than a block gets memory of its own."""
        if oversize := size > self._block_bytes:
            memory = torch.empty(size, dtype=torch.uint8)
        else:
            self.room(size)
            memory = self._left[:size]
            self._left = self._left[round_up(size, ALIGNMENT) :]
        fill(memory)
        written = self._writers.submit(write, memory.numpy().data)
        if not oversize:
            self._busy[-1][1].append(written)
        return written

    def _new_block(self) -> HostMemory:
        block = HostMemory(self._block_bytes // ALIGNMENT - 1, ALIGNMENT // 4, self._device)
        if not block.is_pinned:
            block.records.numpy()[::64] = 0  # page faults within the driver would hold up others
            block.pin(block.places)
        return block
