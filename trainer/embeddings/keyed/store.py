"""`KeyedStore`: the rows of some keyed shards, which share one growing table of any tier.

A backend then serves them all in one call, and a row that one shard frees may go to another.
"""

from collections import deque
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer.core.errors import RunError
from trainer.embeddings.keyed.texts import RowTexts
from trainer.embeddings.keyed.vocabulary import Horizon, Vocabulary
from trainer.embeddings.plan import Shard
from trainer.embeddings.storage.store import RowStore
from trainer.embeddings.tables.dirty import DirtyLevel
from trainer.ops.hash_table import grown

MAX_ROWS = 2**31 - 1
# A row that is freed in one step may be given out so many steps later. Under `semi_sync`, the next
# step is looked up before the row's last update.
REUSE_STEPS = 2
FREE = 0  # as the owner of a row


class KeyedStore:
    """Gives out the rows of `table`, which is the only shard of `store`, to the ids of `shards`.

    Its first rows are reserved for the unknown ids: `unknown_rows` has each table's. Only a table's
    first shard uses that. `reserve(n)` must make the store hold at least n rows.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        store: RowStore,
        table: Shard,
        unknown_rows: Mapping[str, int],
        reserve: Callable[[int], None] = lambda _: None,
    ) -> None:
        self.shards = list(shards)
        self.vocabularies = {shard: Vocabulary() for shard in shards}
        self.texts = RowTexts()
        self.unknown_rows = unknown_rows
        self._store = store
        self._table = table
        self._reserve = reserve
        self._end = len(unknown_rows)  # of the rows that were ever given out
        self._free = np.zeros(0, np.int64)
        self._resting = deque[tuple[int, np.ndarray]]()  # freed rows, each with its step
        # By row: its id, and the number of its shard from 1.
        self.keys = np.zeros(self._end, np.int64)
        self.owners = np.zeros(self._end, np.int32)
        self._numbers = {shard: n for n, shard in enumerate(shards, FREE + 1)}
        # For each kind of save, the last step whose counts it may leave out.
        self.counts_saved = dict.fromkeys(DirtyLevel, -1)
        reserve(self._end)

    def admit(
        self, shard: Shard, keys: np.ndarray, step: int, min_count: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Count a global batch's keys. Return the index and the row of each that gets one now."""
        while self._resting and self._resting[0][0] + REUSE_STEPS <= step:
            self._free = np.concatenate([self._free, self._resting.popleft()[1]])
        vocabulary = self.vocabularies[shard]
        indices = vocabulary.count(keys, step, min_count)
        if not len(indices):
            return indices, indices
        admitted = keys[indices]
        rows = self._allocate(shard, admitted)
        vocabulary.put_rows(admitted, rows, np.full(len(rows), step, np.int32), new=len(rows))
        return indices, rows

    def evict(self, shard: Shard, horizon: Horizon, step: int) -> int:
        """Forget the ids beyond the horizon, and return how many had rows."""
        rows = self.vocabularies[shard].forget(horizon)
        self.owners[rows] = FREE
        self.texts.remove(rows)
        self._resting.append((step, rows))
        return len(rows)

    def rows_of(self, shard: Shard) -> np.ndarray:
        """Return the rows that a shard's ids have."""
        return np.flatnonzero(self.owners == self._numbers[shard])

    def shard_of(self, number: int) -> Shard:
        """Return the shard that an item of `owners` stands for."""
        return self.shards[number - 1]

    # A restore calls the rest, before the first batch. Their keys are distinct, and the shard's.

    def put_rows(
        self,
        shard: Shard,
        keys: np.ndarray,
        last_seen: np.ndarray,
        tensors: Mapping[str, Tensor],
        level: DirtyLevel,
    ) -> None:
        rows = self._find(shard, keys)
        is_new = rows == 0
        rows[is_new] = self._allocate(shard, keys[is_new])
        self.vocabularies[shard].put_rows(keys, rows, last_seen, new=int(is_new.sum()))
        self._put(rows, tensors, level)

    def put_unknown(self, shard: Shard, tensors: Mapping[str, Tensor], level: DirtyLevel) -> None:
        self._put(np.array([self.unknown_rows[shard.table]]), tensors, level)

    def put_counts(
        self,
        shard: Shard,
        keys: np.ndarray,
        counts: np.ndarray,
        last_seen: np.ndarray,
        level: DirtyLevel,
    ) -> None:
        self.vocabularies[shard].put_counts(keys, counts, last_seen)
        for since in DirtyLevel:
            if since > level:
                self.counts_saved[since] = int(last_seen.max(initial=self.counts_saved[since]))

    def put_texts(
        self, shard: Shard, keys: np.ndarray, texts: pa.LargeStringArray, level: DirtyLevel
    ) -> None:
        """Set the texts of those keys that have rows."""
        rows = self._find(shard, keys)
        self.texts.put(rows[rows > 0], texts.filter(rows > 0), level)

    def _find(self, shard: Shard, keys: np.ndarray) -> np.ndarray:
        rows = np.empty(len(keys), np.int64)
        self.vocabularies[shard].find(keys, 0, rows)
        return rows

    def _put(self, rows: np.ndarray, tensors: Mapping[str, Tensor], level: DirtyLevel) -> None:
        if len(rows):
            ids = torch.from_numpy(rows + self._table.rows.start)
            self._store.put(self._table, ids, tensors, level)

    def _allocate(self, shard: Shard, keys: np.ndarray) -> np.ndarray:
        """Return a row for each key: a free one or, once those run out, a new one."""
        reused = self._free[: len(keys)]
        self._free = self._free[len(keys) :]
        first = self._end
        self._end += len(keys) - len(reused)
        if self._end > MAX_ROWS:
            raise RunError(
                f"tables.{shard.table}: one worker's keyed tables of one width may have "
                f"{MAX_ROWS:,} rows. Give them a max_rows, or add workers."
            )
        self._reserve(self._end)
        self.keys = grown(self.keys, self._end)
        self.owners = grown(self.owners, self._end)
        rows = np.concatenate([reused, np.arange(first, self._end)])
        self.keys[rows] = keys
        self.owners[rows] = self._numbers[shard]
        return rows
