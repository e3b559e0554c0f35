"""The host tier: the rows of a cache's shards that are not in the cache, in pinned RAM."""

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
    """Records in `memory`, and an index on the device from each key to its record's place.

    A GPU reads and writes the memory directly (UVA), so no separate scratch pad is needed. An
    evicted row takes the place of the row that replaces it, so both cross the bus at once, through
    one address translation. Memory grows only when a row is first touched.
    """

    def __init__(self, keys: Keys, record: RowLayout, device: torch.device) -> None:
        self._keys = keys
        self._record = record
        self.memory = HostMemory(keys.count, record.floats, device)
        self._places = zeros(keys.count + 1, index_type(keys.count), device)  # of each key
        self.stamps = DirtyTracker(keys.count + 1, device)  # of each key, cached or not
        self._used = torch.zeros((), dtype=torch.int64, device=device)
        # Memory must be pinned up to `_used`, which the host cannot read without waiting. So it
        # counts as if every move added a place, and the device reports the excess asynchronously.
        # The excess only grows, so a stale value still gives an upper bound.
        self._moves = 0
        self._excess = torch.zeros((), dtype=torch.int64, pin_memory=device.type != "cpu")

    def preallocate(self) -> None:
        """Initialise and pin every row now, each at the place that equals its key."""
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
        """Pin enough memory for this many more moves."""
        if not self.memory.is_pinned:
            self._excess.copy_(self._moves - self._used, non_blocking=True)
            self._moves += moves
            self.memory.pin(self._moves - int(self._excess))

    def locate(self, incoming: Tensor, outgoing: Tensor) -> tuple[Tensor, Tensor]:
        """Return each incoming row's place and each outgoing row's new one, and update the index.

        All four are [moves]. An incoming row that was never stored has place 0.
        """
        sources = self._places[incoming].long()
        leaves = outgoing != 0
        adds = leaves & (sources == 0)
        targets = torch.where(adds, adds.cumsum(0) + self._used, sources * leaves)
        self._used += adds.sum()
        self._places.index_fill_(0, incoming, 0)
        self._places.index_copy_(0, outgoing, targets.to(self._places.dtype))
        return sources, targets

    def places_of(self, keys: Tensor) -> Tensor:
        """Return the keys' places, as a CPU tensor."""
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
