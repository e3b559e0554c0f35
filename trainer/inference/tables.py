"""A checkpoint's tables as scoring and export hold them, with no optimizer state.

A checkpoint has only the rows that were trained, as the others follow from the seed. `FullTable`
fills those in beforehand, and `TrainedRows` computes them when asked.
"""

import mmap
import os
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from trainer.checkpoint.reader import CheckpointReader
from trainer.core.errors import UserError
from trainer.embeddings.storage.disk_index import CPU, DiskIndex
from trainer.embeddings.tables.row_layout import DTYPES
from trainer.io.folder import reason
from trainer.ops.hash_table import zeros
from trainer.ops.initializer import fill_initial, initial_rows, row_blocks


class FullTable:
    """Some columns of every row of a table, in a tensor [rows, columns] that it is given."""

    def __init__(self, saved: CheckpointReader, name: str, columns: range, weights: Tensor) -> None:
        table = saved.manifest.tables[name]
        self._columns = columns
        self._weights = weights
        fill_initial(
            weights, saved.manifest.seed, name, table.init_scale, range(table.rows), columns
        )

    def put(self, ids: Tensor, columns: range, weights: Tensor) -> None:
        """Store trained rows [ids, columns], as far as their columns are this shard's."""
        start = max(columns.start, self._columns.start)
        width = min(columns.stop, self._columns.stop) - start
        if width > 0:
            mine = self._weights.narrow(1, start - self._columns.start, width)
            given = weights.narrow(1, start - columns.start, width)
            mine.index_copy_(0, ids.to(mine.device), given.to(mine.device))

    def gather(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return some rows [rows, columns] in fp32, and each id's index [ids] among them."""
        if not self._weights.is_cpu and self._weights.dtype == torch.float32:
            return self._weights, ids
        return self._weights.index_select(0, ids).float(), torch.arange(len(ids), device=ids.device)


class TrainedRows:
    """Only a table's trained rows, behind an index: in RAM or, given a folder, in a file there."""

    def __init__(self, saved: CheckpointReader, name: str, folder: str | None = None) -> None:
        self._name = name
        self._table = saved.manifest.tables[name]
        self._seed = saved.manifest.seed
        self._entries = DiskIndex()  # its keys are the ids plus 1
        self._dtype = DTYPES[self._table.precision]
        # Entry 0 stands for no row. Pages that no row fills take neither RAM nor disk.
        size = (saved.stored_rows(name) + 1) * self._table.dim
        self._file = _File(folder, size * self._dtype.itemsize) if folder else None
        memory = (
            self._file.memory.view(self._dtype) if self._file else zeros(size, self._dtype, CPU)
        )
        self._weights = memory.view(-1, self._table.dim)

    def put(self, ids: Tensor, columns: range, weights: Tensor) -> None:
        """Store trained rows [ids, columns]."""
        entries = torch.from_numpy(self._entries.add(ids.numpy() + 1))
        if self._file:
            self._file.reserve(self._weights[: self._entries.count + 1].nbytes)
        self._weights[:, columns.start : columns.stop].index_copy_(0, entries, weights)

    def gather(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Return the distinct rows [rows, dim] in fp32, and each id's index [ids] among them."""
        distinct, inverse = ids.unique(return_inverse=True)
        return self.rows(distinct).float(), inverse

    def rows(self, ids: Tensor) -> Tensor:
        """Return any rows [ids, dim], trained or not, in the table's precision."""
        entries = self._find(ids)
        rows = self._weights.index_select(0, entries)
        (untrained,) = (entries == 0).nonzero(as_tuple=True)
        origin = (self._seed, self._name, self._table.init_scale)
        columns = range(self._table.dim)
        for block in row_blocks(len(untrained), len(columns), CPU):
            rows[untrained[block]] = initial_rows(*origin, ids[untrained[block]], columns).to(
                self._dtype
            )
        return rows

    def has(self, ids: Tensor) -> Tensor:
        """Return whether each id's row was trained."""
        return self._find(ids) != 0

    def ids(self) -> Tensor:
        """Return the ids of the trained rows, in rising order."""
        ids = self._entries.keys(np.arange(1, self._entries.count + 1)).sub_(1)
        ids.numpy().sort()
        return ids

    def _find(self, ids: Tensor) -> Tensor:
        return torch.from_numpy(self._entries.find(ids.numpy() + 1))


def load(saved: CheckpointReader, tables: Mapping[str, Sequence[FullTable | TrainedRows]]) -> None:
    """Fill each table's shards with its trained rows, reading every chunk only once."""
    for name, ids, columns, weights in saved.rows(tables):
        for table in tables[name]:
            table.put(ids, columns, weights)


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
