"""A table for scoring and export, of which only the trained rows are kept.

A checkpoint has no others, as they follow from the seed. A large table that is mostly untouched
then needs little memory, and an untrained row is computed when it is asked for.
"""

import mmap
import os
import tempfile
import weakref
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainer.core.errors import UserError
from trainer.embeddings.plan import Shard
from trainer.embeddings.storage.disk.index import DiskIndex
from trainer.embeddings.tables.dirty import DirtyLevel
from trainer.embeddings.tables.id_index import IdIndex
from trainer.io.folder import reason
from trainer.ops.hash_table import zeros
from trainer.ops.initializer import row_blocks

CPU = torch.device("cpu")


class SparseStore:
    """The `RowStore` of one shard's weights, behind a hash table: in RAM, or in a mapped file."""

    def __init__(
        self,
        shard: Shard,
        dtype: torch.dtype,
        capacity: int,
        initial: Callable[[Tensor], Tensor],
        folder: str | None = None,
    ) -> None:
        """At most `capacity` rows may be put. `initial` maps other ids to their rows [ids, width].

        With a `folder`, the rows lie in a file there.
        """
        self.shards = [shard]
        self._shard = shard
        self._initial = initial
        self._keys = IdIndex([shard], CPU, first_key=1)
        self._index = DiskIndex(capacity)  # whose locations are rows of `_weights`
        # Row 0 stands for no row. Pages that no row fills take neither RAM nor disk.
        size = (capacity + 1) * len(shard.columns)
        self._file = _File(folder, size * dtype.itemsize) if folder else None
        memory = self._file.memory.view(dtype) if self._file else zeros(size, dtype, CPU)
        self._weights = memory.view(-1, len(shard.columns))

    def get(self, shard: Shard, ids: Tensor) -> dict[str, Tensor]:
        return {"weights": self.rows(ids)}

    def put(
        self, shard: Shard, ids: Tensor, tensors: Mapping[str, Tensor], level: DirtyLevel
    ) -> None:
        before = self._index.count
        entries = self._index.add(self._keys.keys_of(shard, ids).numpy())
        new = entries[self._index.locations(entries) == 0]
        self._index.set_locations(new, np.arange(before, self._index.count) + 1)
        if self._file:
            self._file.reserve(self._weights[: self._index.count + 1].nbytes)
        rows = torch.from_numpy(self._index.locations(entries))
        self._weights.index_copy_(0, rows, tensors["weights"])

    def gather(self, shard: Shard, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the distinct rows [rows, width] in fp32, and each id's index [ids] among them."""
        distinct, inverse = ids.unique(return_inverse=True)
        return self.rows(distinct).float(), inverse

    def rows(self, ids: Tensor) -> Tensor:
        """Return any rows [ids, width], trained or not, in the table's precision."""
        found = self._find(ids)
        rows = self._weights.index_select(0, found)
        (untrained,) = (found == 0).nonzero(as_tuple=True)
        for block in row_blocks(len(untrained), rows.shape[1], CPU):
            rows[untrained[block]] = self._initial(ids[untrained[block]]).to(rows.dtype)
        return rows

    def has(self, ids: Tensor) -> Tensor:
        """Return whether each id's row was trained."""
        return self._find(ids) != 0

    def ids(self) -> Tensor:
        """Return the ids of the trained rows, in rising order."""
        keys = torch.empty(self._index.count, dtype=torch.int64)
        for entries in self._index.entries():
            keys.numpy()[self._index.locations(entries) - 1] = self._index.keys(entries)
        keys.numpy().sort()
        return keys.add_(self._shard.rows.start - 1)

    def _find(self, ids: Tensor) -> Tensor:
        entries = self._index.find(self._keys.keys_of(self._shard, ids).numpy())
        return torch.from_numpy(self._index.locations(entries))


class _File:
    """A mapped, sparse file with no name. The page cache keeps its hot rows in free RAM."""

    def __init__(self, folder: str, size: int) -> None:
        self._folder = folder
        self._reserved = 0
        try:
            Path(folder).mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115
            weakref.finalize(self, self._file.close)
            self._file.truncate(size)
            mapping = mmap.mmap(self._file.fileno(), size)
        except OSError as error:
            raise self._unusable(error) from None
        mapping.madvise(mmap.MADV_RANDOM)
        self.memory = torch.frombuffer(mapping, dtype=torch.uint8)

    def reserve(self, size: int) -> None:
        """Allocate the first `size` bytes. A mapped write to a full disk would kill the process."""
        if size > self._reserved:
            try:
                os.posix_fallocate(self._file.fileno(), self._reserved, size - self._reserved)
            except OSError as error:
                raise self._unusable(error) from None
            self._reserved = size

    def _unusable(self, error: OSError) -> UserError:
        return UserError(
            f"Cannot keep a table in {self._folder}: {reason(error)}. Choose another folder."
        )
