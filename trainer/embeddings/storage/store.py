"""`RowStore`, through which checkpoints restore and save rows, whatever holds them.

Here `ids` are always row numbers in the whole table, and `tensors` are some rows' `weights` and
optimizer state, by name.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Protocol

from torch import Tensor

from trainer.embeddings.plan import Shard
from trainer.embeddings.tables.dirty import DirtyLevel, Since

ID_BYTES = 8


class Rows(NamedTuple):
    """Rows to save: `ids[n]` is at `indices[n]` in each tensor.

    The tensors are live memory, so copy the rows before asking the store for more.
    """

    shard: Shard
    ids: Tensor
    tensors: Mapping[str, Tensor]
    indices: Tensor


class RowStore(Protocol):
    """Access to the rows of some shards, while no batch is in flight."""

    shards: list[Shard]

    def get(self, shard: Shard, ids: Tensor) -> dict[str, Tensor]:
        """Return copies, on the host, of rows that were `put`. Others may have any value."""

    def put(
        self, shard: Shard, ids: Tensor, tensors: Mapping[str, Tensor], level: DirtyLevel
    ) -> None:
        """Set distinct rows from tensors on the host, before the first batch."""


class TrainedRowStore(RowStore, Protocol):
    """A store whose rows are being trained, and which knows those that changed since each save."""

    def dirty_bytes(self) -> Counter[DirtyLevel]:
        """Return the bytes that `take_dirty` would yield, for each kind of save."""

    def trained_rows(self) -> Counter[Shard]:
        """Return how many rows of each shard a full save would hold."""

    def take_dirty(self, since: Since) -> Iterator[Rows]:
        """Yield once each row that this kind of snapshot takes, and then mark them as taken."""


def row_bytes(tensors: Mapping[str, Tensor]) -> int:
    """Return what one row of these tensors takes in a checkpoint."""
    return ID_BYTES + sum(t.shape[1:].numel() * t.element_size() for t in tensors.values())
