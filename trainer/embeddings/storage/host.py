"""The rows of host tables that are not in their cache."""

import torch
from torch import Tensor

from trainer.embeddings.storage.keys import Keys
from trainer.embeddings.tables.dirty import DirtyTracker, Stamp
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.ops.hash_table import zeros
from trainer.ops.initializer import row_blocks
from trainer.ops.jagged import index_type
from trainer.runtime.host_memory import HostMemory


class HostStore:
    """A GPU reaches this memory directly, so it is its own scratch pad.

    A row that leaves the cache takes the place of the one that comes in. Both then cross the bus
    at once, through one address translation. Only a row's first touch adds a place.
    """

    def __init__(self, keys: Keys, record: RowLayout, device: torch.device) -> None:
        self._keys = keys
        self._record = record
        self.memory = HostMemory(keys.count, record.floats, device)
        self._places = zeros(keys.count + 1, index_type(keys.count), device)  # of each key
        self.stamps = DirtyTracker(keys.count + 1, device)  # of each key too, be it cached or not
        self._used = torch.zeros((), dtype=torch.int64, device=device)
        # To pin ahead of `_used`, the host counts as if every move added a place. The device
        # tells it by how much that is too high; however old that news, the bound holds.
        self._moves = 0
        self._excess = torch.zeros((), dtype=torch.int64, pin_memory=device.type != "cpu")

    def preallocate(self) -> None:
        """Make every row now, each at the place of its key."""
        device = self._places.device
        self.memory.pin(self._keys.count)
        self._used.fill_(self._keys.count)
        for block in row_blocks(self._keys.count, self._record.floats, device):
            keys = torch.arange(block.start + 1, block.stop + 1, device=device)
            records = torch.zeros(len(keys), self._record.floats, device=device)
            self._record.views(records)["weights"].copy_(self._keys.initial(keys))
            self.memory.records[1:][block] = records
            self._places[1:][block] = keys

    def make_room(self, moves: int) -> None:
        """Pin all that so many more moves might need."""
        if not self.memory.is_pinned:
            self._excess.copy_(self._moves - self._used, non_blocking=True)
            self._moves += moves
            self.memory.pin(self._moves - int(self._excess))

    def locate(self, incoming: Tensor, outgoing: Tensor) -> tuple[Tensor, Tensor]:
        """Return the place that each incoming row has, and the one that each outgoing row gets."""
        sources = self._places[incoming].long()
        leaves = outgoing != 0
        adds = leaves & (sources == 0)
        targets = torch.where(adds, adds.cumsum(0) + self._used, sources * leaves)
        self._used += adds.sum()
        self._places.index_fill_(0, incoming, 0)
        self._places.index_copy_(0, outgoing, targets.to(self._places.dtype))
        return sources, targets

    def places_of(self, keys: Tensor) -> Tensor:
        """Return them on the host."""
        return self._places[keys.to(self._places.device)].long().cpu()

    def get(self, keys: Tensor) -> Tensor:
        return self.memory.records[self.places_of(keys)]

    def put(self, keys: Tensor, records: Tensor, stamp: Stamp) -> None:
        """Store distinct rows that are not in the cache."""
        places = self.places_of(keys)
        added = int((new := places == 0).count_nonzero())
        places[new] = torch.arange(1, added + 1) + int(self._used)
        self.make_room(added)
        self._used += added
        self.memory.records.index_copy_(0, places, records)
        keys = keys.to(self._places.device)
        self._places[keys] = places.to(self._places)
        self.stamps.set(keys, stamp)
