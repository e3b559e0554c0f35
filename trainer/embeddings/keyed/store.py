"""`KeyedStore`: the rows of some keyed shards, which share one growing table of any tier.

A backend then serves them all in one call, and a row that one shard frees may go to another.
"""

from collections.abc import Callable, Mapping, Sequence

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer.core.errors import RunError
from trainer.embeddings.keyed.supply import RowSupply
from trainer.embeddings.keyed.texts import RowTexts
from trainer.embeddings.keyed.vocabulary import CPU, Entries, Horizon, Vocabulary
from trainer.embeddings.plan import Shard
from trainer.embeddings.storage.store import RowStore
from trainer.embeddings.tables.dirty import DirtyLevel

MAX_ROWS = 2**31 - 1
FREE = 0  # as the owner of a row


class KeyedStore:
    """Gives out the rows of `table`, which is the only shard of `store`, to the ids of `shards`.

    Its first rows are reserved for the unknown ids: `unknown_rows` has each table's. Only a table's
    first shard uses that. `reserve(n)` must make the store hold at least n rows.
    `Vocabulary` explains the last two arguments.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        store: RowStore,
        table: Shard,
        unknown_rows: Mapping[str, int],
        reserve: Callable[[int], None] = lambda _: None,
        device: torch.device = CPU,
        in_ram: bool = False,
    ) -> None:
        self.shards = list(shards)
        self.vocabularies = {shard: Vocabulary(device, in_ram) for shard in shards}
        self.supply = RowSupply(len(unknown_rows), device)
        self.texts = RowTexts()
        self.unknown_rows = unknown_rows
        self._store = store
        self._table = table
        self._reserve = reserve
        # For each kind of save, the last step whose counts it may leave out.
        self.counts_saved = dict.fromkeys(DirtyLevel, -1)
        reserve(len(unknown_rows))

    def grow_to(self, end: int) -> None:
        """Make the store hold the rows before `end`."""
        if end > MAX_ROWS:
            raise RunError(
                f"tables.{self._table.table}: one worker's keyed tables of one width may have "
                f"{MAX_ROWS:,} rows. Give them a max_rows, or add workers."
            )
        self._reserve(end)

    def evict(self, shard: Shard, horizon: Horizon, step: int) -> int:
        """Forget the ids beyond the horizon, and return how many had rows."""
        rows = self.vocabularies[shard].forget(horizon)
        self.texts.remove(rows.cpu().numpy())
        self.supply.give_back(rows, step)
        return len(rows)

    def ids_by_row(self) -> Tensor:
        """Return each row's entry [rows, 2], with its shard's number or `FREE` as the value."""
        home = self.vocabularies[self.shards[0]].home
        by_row = torch.zeros(self.supply.end, 2, dtype=torch.int64, device=home)
        for number, vocabulary in enumerate(self.vocabularies.values(), FREE + 1):
            for entries in vocabulary.with_rows():
                values = Entries.of(entries).values
                rows = values.long()
                values.fill_(number)
                by_row.index_copy_(0, rows, entries)
        return by_row

    def held(self) -> tuple[Tensor, Entries]:
        """Return the rows that ids have, in rising order, and those ids' entries."""
        by_row = self.ids_by_row().cpu()
        (rows,) = (Entries.of(by_row).values != FREE).nonzero(as_tuple=True)
        return rows, Entries.of(by_row[rows])

    def rows_and_keys(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the rows that ids have, in rising order, and those ids' keys."""
        rows, entries = self.held()
        return rows.numpy(), entries.keys.contiguous().numpy()

    def shard_of(self, number: int) -> Shard:
        """Return the shard that a number from `ids_by_row` stands for."""
        return self.shards[number - 1]

    # A restore calls the rest before the first batch, with distinct keys that are the shard's.

    def put_rows(
        self,
        shard: Shard,
        keys: np.ndarray,
        last_seen: np.ndarray,
        tensors: Mapping[str, Tensor],
        level: DirtyLevel,
    ) -> None:
        rows = self.vocabularies[shard].find(keys)
        is_new = rows == 0
        rows[is_new] = self.supply.take(int(is_new.sum()))
        self.grow_to(self.supply.end)
        self.vocabularies[shard].put(keys, rows, last_seen)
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
        self.vocabularies[shard].put(keys, -counts, last_seen)
        for since in DirtyLevel:
            if since > level:
                self.counts_saved[since] = int(last_seen.max(initial=self.counts_saved[since]))

    def put_texts(
        self, shard: Shard, keys: np.ndarray, texts: pa.LargeStringArray, level: DirtyLevel
    ) -> None:
        """Set the texts of those keys that have rows. Training calls this too."""
        rows = self.vocabularies[shard].find(keys)
        self.texts.put(rows[rows > 0], texts.filter(rows > 0), level)

    def _put(self, rows: np.ndarray, tensors: Mapping[str, Tensor], level: DirtyLevel) -> None:
        if len(rows):
            ids = torch.from_numpy(rows + self._table.rows.start)
            self._store.put(self._table, ids, tensors, level)
