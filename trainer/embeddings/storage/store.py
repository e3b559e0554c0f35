"""`RowStore`, through which checkpoints save and restore rows in any tier.

`Resident` implements it for shards on the device, and `cached_store.py` for the other tiers. Here
`ids` are always row numbers in the whole table.
"""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate, product
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from trainer.embeddings.plan import Shard
from trainer.embeddings.tables.dirty import DirtyTracker, Stamp

ID_BYTES = 8


class Rows(NamedTuple):
    """Rows to save: `ids[n]` is at index `at[n]` of each tensor.

    The tensors are live memory, so copy the rows before asking the store for more.
    """

    shard: Shard
    ids: Tensor
    tensors: Mapping[str, Tensor]  # the weights, and each kind of optimizer state
    at: Tensor


class RowStore(Protocol):
    """Access to the rows of some of a worker's shards, only while the pipeline is drained."""

    shards: list[Shard]

    def sizes(self) -> Counter[Stamp]:
        """Return the bytes that `take` would yield, for each value of `since`."""

    def take(self, since: Stamp) -> Iterator[Rows]:
        """Yield once each row with a stamp of at least `since`, and then mark them as saved."""

    def get(self, shard: Shard, ids: Tensor) -> dict[str, Tensor]:
        """Return copies, on the host, of rows that were `put`. Others may have any value."""

    def put(self, shard: Shard, ids: Tensor, tensors: Mapping[str, Tensor], stamp: Stamp) -> None:
        """Set distinct rows from tensors on the host, before the first batch."""


def row_bytes(tensors: Mapping[str, Tensor]) -> int:
    """Return what one row of these tensors takes in a checkpoint."""
    return ID_BYTES + sum(t.shape[1:].numel() * t.element_size() for t in tensors.values())


class Resident:
    """The `RowStore` of shards that are wholly on the device, given views of their tensors.

    `stamps` covers the shards one after another, each from its `starts`, and then one spare row.
    """

    def __init__(self, tensors: dict[Shard, dict[str, Tensor]], device: torch.device) -> None:
        self.tensors = tensors
        self.shards = list(tensors)
        self._device = device
        *starts, rows = accumulate((len(shard.rows) for shard in tensors), initial=0)
        self.starts = dict(zip(tensors, starts, strict=True))
        self.stamps = DirtyTracker(rows + 1, device)

    def sizes(self) -> Counter[Stamp]:
        sizes = Counter[Stamp]()
        for (shard, tensors), since in product(self.tensors.items(), Stamp):
            sizes[since] += self.stamps.count(since, self._window(shard)) * row_bytes(tensors)
        return sizes

    def take(self, since: Stamp) -> Iterator[Rows]:
        for shard, tensors in self.tensors.items():
            for rows in self.stamps.find(since, self._window(shard)):
                yield Rows(shard, rows + shard.rows.start, tensors, rows)
        self.stamps.saved(since)

    def get(self, shard: Shard, ids: Tensor) -> dict[str, Tensor]:
        rows = ids.to(self._device) - shard.rows.start
        return {name: tensor[rows].cpu() for name, tensor in self.tensors[shard].items()}

    def put(self, shard: Shard, ids: Tensor, tensors: Mapping[str, Tensor], stamp: Stamp) -> None:
        rows = ids.to(self._device) - shard.rows.start
        for name, values in tensors.items():
            held = self.tensors[shard][name]
            held.index_copy_(0, rows, values.to(held))
        self.stamps.set(rows + self.starts[shard], stamp)

    def _window(self, shard: Shard) -> slice:
        return slice(self.starts[shard], self.starts[shard] + len(shard.rows))
