"""The bounded memory in which a snapshot's files wait for background threads to write them.

Rows wait in their device's spare memory while that lasts, and all else waits in RAM. Training
pauses only for those copies, and for longer only if both are full.

No stream waits for another here. A file is whole before a writer learns of it, and its device
memory is freed only once the writer's copy has ended.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from queue import SimpleQueue
from typing import Any, TypeVar

import torch
from torch import Tensor

from trainer.checkpoint.spare_memory import SpareMemory
from trainer.checkpoint.tensor_file import ALIGNMENT
from trainer.core import stalls
from trainer.runtime.host_memory import HostMemory, round_up
from trainer.runtime.memory_stats import synchronize

MAX_BLOCK_BYTES = 2**27
MIN_BLOCK_BYTES = 2**16  # holds the widest row
WRITERS = 4
# A writer copies so much from the device at a time, as a step's own copies may queue behind it.
PIECE_BYTES = 2**23

T = TypeVar("T")


class StagingBuffer:
    """A pool of blocks of RAM, pinned if the device is a GPU, with the threads that write files.

    Files are packed one after another into the current block. A block is reused once all of its
    files are written. A file that waits on the device has its own tensor there, and passes through
    one of the `WRITERS` blocks that are set aside for that.
    """

    def __init__(self, size: int, device: torch.device, spare: SpareMemory) -> None:
        """`size` is the RAM of all blocks."""
        self.size = size
        self._device = device
        self._spare = spare
        block = min(max(size // (2 * WRITERS), MIN_BLOCK_BYTES), MAX_BLOCK_BYTES)
        self._block_bytes = block - block % ALIGNMENT
        # Less spare memory would not make up for the blocks that its use sets aside.
        self._uses_device = spare.planned >= WRITERS * block
        set_aside = WRITERS if self._uses_device else 0
        count = max(size // block - set_aside, 1)
        self._writers = ThreadPoolExecutor(WRITERS, "checkpoint", _use_own_stream, (device,))
        # Pinning takes several times as long as a copy from the GPU, so it is done at start-up.
        self._transit = SimpleQueue[Future[HostMemory]]()
        for _ in range(set_aside):
            self._transit.put(self._writers.submit(self._new_block))
        self._unused = deque(self._writers.submit(self._new_block) for _ in range(count))
        # The blocks in use, oldest first, each with the writes of its files.
        self._busy: deque[tuple[HostMemory, list[Future[Any]]]] = deque()
        self._remaining = torch.empty(0, dtype=torch.uint8)  # the free end of the current block
        self._writes: deque[Future[Any]] = deque()  # all that may be unfinished, oldest first

    def wait_until_made(self) -> None:
        """Wait until the pool's blocks have been allocated and pinned."""
        for block in self._unused:
            block.result()

    def reserve(self, least: int, source: torch.device | None = None) -> int:
        """Return how large the next file may be: `least` or more, unless that exceeds a block.

        With a `source`, the file has rows from that device. This waits for writes to finish while
        there is no room for it.
        """
        while not self._has_room_on(source):
            if len(self._remaining) >= least or self._take_block():
                return len(self._remaining)
            wait([self._writes.popleft()])
        return self._block_bytes

    def add(
        self,
        size: int,
        fill: Callable[[Tensor], None],
        write: Callable[[Tensor], T],
        source: torch.device | None = None,
    ) -> Future[T]:
        """Call `fill` on `size` bytes now, and `write` on the same bytes in RAM, in the background.

        With a `source` as in `reserve`, `fill` may get memory on that device. A file larger than a
        block gets RAM of its own, outside the buffer's bound.
        """
        while self._writes and self._writes[0].done():
            self._writes.popleft()
        if size > self._block_bytes:
            memory = torch.empty(size, dtype=torch.uint8)
            fill(memory)
            return self._writers.submit(write, memory)
        self.reserve(size, source)
        if self._has_room_on(source):
            memory = torch.empty(size, dtype=torch.uint8, device=self._device)
            fill(memory)
            synchronize(self._device)
            written = self._writers.submit(self._write_from_device, memory, write)
            self._spare.lend(size, written)
        else:
            memory = self._remaining[:size]
            self._remaining = self._remaining[round_up(size, ALIGNMENT) :]
            fill(memory)
            written = self._writers.submit(write, memory)
            self._busy[-1][1].append(written)
        self._writes.append(written)
        return written

    def _has_room_on(self, source: torch.device | None) -> bool:
        """Return whether a block's worth of rows from `source` could wait on the device."""
        is_device = source is not None and source.type == self._device.type
        return self._uses_device and is_device and self._spare.has_room(self._block_bytes)

    def _take_block(self) -> bool:
        """Make a free block the current one. Return False if there is none."""
        if self._busy and all(write.done() for write in self._busy[0][1]):
            block, _ = self._busy.popleft()
        elif self._unused:
            block = self._unused.popleft().result()
        else:
            return False
        self._busy.append((block, []))
        self._remaining = _bytes_of(block)
        return True

    def _write_from_device(self, file: Tensor, write: Callable[[Tensor], T]) -> T:
        block = self._transit.get()
        try:
            memory = _bytes_of(block.result())[: len(file)]
            pieces = zip(memory.split(PIECE_BYTES), file.split(PIECE_BYTES), strict=True)
            with stalls.timed("a wait for the GPU"):
                for target, piece in pieces:
                    target.copy_(piece)
            return write(memory)
        finally:
            self._transit.put(block)

    def _new_block(self) -> HostMemory:
        block = HostMemory(self._block_bytes // ALIGNMENT - 1, ALIGNMENT // 4, self._device)
        if not block.is_pinned:
            # Touch each page first, as page faults inside the CUDA driver would block other calls.
            block.records.numpy()[::64] = 0
            block.pin(block.capacity)
        return block


def _bytes_of(block: HostMemory) -> Tensor:
    return block.records.view(torch.uint8).flatten()


def _use_own_stream(device: torch.device) -> None:
    """Put a writer's thread on the worker's device, and on a stream that no graph is captured on.

    torch hands out the streams of one priority in rotation, so one of the lanes' priority could be
    a lane's. A writer must wait only for this stream: waiting for the device would end a capture.
    """
    if device.type != "cpu":
        torch.accelerator.set_stream(torch.Stream(device, priority=-1))
