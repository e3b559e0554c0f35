"""`Vocabulary`: the ids that one shard of a keyed table knows, with their rows, counts and ages.

A batch reaches it through `ops/keys`. The methods here are for the times in between, and wait for
the current stream. Steps count on through warm starts.
"""

import mmap
import secrets
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.core.errors import RunError
from trainer.ops.initializer import row_blocks
from trainer.ops.keys.interface import (
    ENTRY_BYTES,
    HEADER,
    LAST_SEEN,
    ROWS,
    USED,
    VALUE,
    operators_for,
)
from trainer.runtime.host_memory import HostMemory

CPU = torch.device("cpu")
MAX_KEY = 2**63 - 1
MAX_LOAD = 0.7  # the share of the buckets that may be in use
MIN_BUCKETS = 1024
# Getting fresh pages of RAM can take ten times as long as moving the entries. So once a table of
# many ids is nearly full, a thread gets those of the next.
NEARLY_FULL = 0.6
MANY_IDS = 10**6


class Horizon(NamedTuple):
    """What a table has forgotten. It only moves on, so it stands for all evictions so far."""

    # Every id whose (last step, key) is at most this pair has lost its row or its count.
    step: int = -1
    key: int = MAX_KEY
    count_step: int = -1  # so has every id without a row that was last seen by this step

    def keeps(self, keys: np.ndarray, last_seen: np.ndarray, have_rows: bool) -> np.ndarray:
        """Return a mask [keys] of the ids that are still known."""
        is_later = (last_seen > self.step) | ((last_seen == self.step) & (keys > self.key))
        return is_later if have_rows else is_later & (last_seen > self.count_step)


class Entries(NamedTuple):
    """Views of some entries of a hash table. All are [entries]."""

    keys: Tensor
    values: Tensor  # int32: a row if positive, minus a count if negative, and 0 for no id
    last_seen: Tensor  # int32

    @classmethod
    def of(cls, entries: Tensor) -> "Entries":
        halves = entries.view(torch.int32)
        return cls(entries[:, 0], halves[:, VALUE], halves[:, LAST_SEEN])


class _Table(NamedTuple):
    entries: Tensor  # [buckets, 2]
    pinned: HostMemory | None = None  # what keeps them within a GPU's reach, if they are in RAM


class Vocabulary:
    """A hash table of keys, for the kernels of a `device`. Its rows are positive.

    It lies in that device's memory or, with `in_ram`, where a GPU reaches it over the bus.

    Attributes:
        header: Tells the kernels where the table is, and holds their counts of its entries.
        limit: Once it may have more entries than this, `reserve` must be called.
    """

    limit: int

    def __init__(self, device: torch.device = CPU, in_ram: bool = False) -> None:
        self._device = device
        self.home = CPU if in_ram else device
        self._operators = operators_for(self.home)
        self._spare = 0  # the most entries that were reserved at once
        self._next: Future[_Table] | None = None  # the larger table, while it is made ready
        # Keys that came in another table's order would pile up, if both had the same hash.
        self._salt = secrets.randbits(63)
        self.header = torch.zeros(HEADER, dtype=torch.int64, device=device)
        self._adopt(self._empty_table(MIN_BUCKETS), used=0, rows=0)

    @property
    def rows(self) -> int:
        return int(self.header[ROWS])

    @property
    def has_counts(self) -> bool:
        return int(self.header[USED]) > self.rows

    @property
    def growth_bytes(self) -> int:
        """What its next growth takes on the device: a table of twice the size, and its rows."""
        return 3 * self._entries.nbytes if self.home == self._device else 0

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Return each key's row, or 0 if it has none."""
        _, values = self._operators.locate(self._entries, self._salt, self._at_home(keys), False)
        return np.maximum(values.cpu().numpy(), 0)

    def put(self, keys: np.ndarray, values: np.ndarray, last_seen: np.ndarray) -> None:
        """Set the entries of distinct keys. Their `values` are rows, or minus their counts."""
        self._make_room(len(keys))
        given = Entries(*map(self._at_home, (keys, values, last_seen)))
        buckets, before = self._operators.locate(self._entries, self._salt, given.keys, True)
        for column, new in zip(Entries.of(self._entries), given, strict=True):
            column[buckets] = new.to(column.dtype)
        self.header[USED] += int((before == 0).sum())
        self.header[ROWS] += int((given.values > 0).sum() - (before > 0).sum())

    def reserve(self, more: int) -> None:
        """Make room for so many more entries, and keep that much spare after evictions too."""
        self._spare = max(self._spare, more)
        needed = self._make_room(more)
        if needed > self.limit:
            buckets = len(self._entries)
            self._next = ThreadPoolExecutor(1, "vocabulary").submit(self._empty_table, 2 * buckets)
            self.limit = int(MAX_LOAD * buckets)

    def forget(self, horizon: Horizon) -> Tensor:
        """Drop the ids beyond the horizon, and return their rows in rising order."""
        return self._rebuild(int(self.header[USED]) + self._spare, horizon).sort().values

    def refresh(self, step: int) -> None:
        """Have every id with a row count as seen in this step."""
        for block in self.blocks():
            block.last_seen.masked_fill_(block.values > 0, step)

    def counts(self, after: int) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        """Yield the keys, counts and last steps of ids without rows that came `after` a step."""
        for block in self.blocks() if self.has_counts else ():
            (found,) = ((block.values < 0) & (block.last_seen > after)).nonzero(as_tuple=True)
            if len(found):
                yield block.keys[found], -block.values[found], block.last_seen[found]

    def blocks(self) -> Iterator[Entries]:
        """Yield all buckets, in pieces that bound a scan's temporaries."""
        return map(Entries.of, self._entries.split(self._block_size()))

    def with_rows(self) -> Iterator[Tensor]:
        """Yield copies [some, 2] of the entries that have rows, in no order."""
        for block in self._entries.split(self._block_size()):
            yield block.index_select(0, (Entries.of(block).values > 0).nonzero().flatten())

    def _at_home(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(np.require(array, requirements=["C", "W"])).to(self.home)

    def _make_room(self, more: int) -> int:
        """Return the entries that there is now room for."""
        needed = int(self.header[USED]) + more
        if needed > MAX_LOAD * len(self._entries):
            self._rebuild(needed, Horizon())
        return needed

    def _rebuild(self, entries: int, horizon: Horizon) -> Tensor:
        """Move into a table with room for so many entries. Return the rows that this frees."""
        buckets = max(2 ** int(entries / MAX_LOAD).bit_length(), MIN_BUCKETS)
        # Waiting has this thread free a table of the wrong size. Another might do so in a capture.
        new = self._next.result() if self._next else None
        self._next = None
        if not new or len(new.entries) != buckets:
            new = self._empty_table(buckets)
        rows = self.rows
        freed = torch.empty(rows, dtype=torch.int64, device=self.home)
        used, count = self._operators.move(self._entries, new.entries, self._salt, horizon, freed)
        # A table that evicts may never need to double.
        self._adopt(new, used, rows - count, is_growing=horizon == Horizon())
        return freed[:count]

    def _adopt(self, table: _Table, used: int, rows: int, is_growing: bool = True) -> None:
        self._entries, self._pinned = table
        buckets = len(self._entries)
        header = self._entries.data_ptr(), buckets, self._salt, used, rows
        self.header.copy_(torch.tensor(header))
        prepares = is_growing and self.home == CPU and NEARLY_FULL * buckets > MANY_IDS
        self.limit = int((NEARLY_FULL if prepares else MAX_LOAD) * buckets)

    def _empty_table(self, buckets: int) -> _Table:
        if self.home != CPU:
            try:
                return _Table(torch.zeros(buckets, 2, dtype=torch.int64, device=self.home))
            except torch.OutOfMemoryError:
                raise RunError(
                    "The device has no room for a keyed table's index of "
                    f"{buckets * ENTRY_BYTES / 1e9:,.1f} GB. Lower its ttl_steps, give it a "
                    "max_rows, or set its storage to host."
                ) from None
        if self._device == CPU:
            entries = np.zeros((buckets, 2), np.int64)
            entries[:: mmap.PAGESIZE // ENTRY_BYTES] = 0  # which gets the pages
            return _Table(torch.from_numpy(entries))
        memory = HostMemory(buckets - 1, ENTRY_BYTES // 4, self._device)
        memory.pin(buckets)
        return _Table(memory.records.view(torch.int64), memory)

    def _block_size(self) -> int:
        return next(row_blocks(len(self._entries), 1, self.home)).stop
