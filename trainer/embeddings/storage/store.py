"""Rows by their number in the table, wherever they lie: what a checkpoint saves and restores."""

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
    """Row `ids[n]` of the shard's table is at `at[n]` in each of the tensors, for now."""

    shard: Shard
    ids: Tensor
    tensors: Mapping[str, Tensor]  # the weights, and each kind of optimizer state
    at: Tensor


class RowStore(Protocol):
    """Some of a worker's shards. Use it only while the pipeline is drained."""

    shards: list[Shard]

    def sizes(self) -> Counter[Stamp]:
        """Return the bytes that `take` would give, from each stamp on."""

    def take(self, since: Stamp) -> Iterator[Rows]:
        """Yield each row from that stamp on, once, and then count them as saved."""

    def get(self, shard: Shard, ids: Tensor) -> dict[str, Tensor]:
        """Return copies, on the host, of rows that were `put`. Others may have any value."""

    def put(self, shard: Shard, ids: Tensor, tensors: Mapping[str, Tensor], stamp: Stamp) -> None:
        """Set distinct rows from tensors on the host, before the first batch."""


def row_bytes(tensors: Mapping[str, Tensor]) -> int:
    """Return what one row of these tensors takes in a checkpoint."""
    return ID_BYTES + sum(t.shape[1:].numel() * t.element_size() for t in tensors.values())


class Resident:
    """Holds shards that are whole on the device. Their stamps lie end to end, and then a spare."""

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
