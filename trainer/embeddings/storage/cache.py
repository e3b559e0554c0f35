"""A software cache on the device, in which the rows of host and disk tables are trained.

The backend sees a plain table whose rows are the cache's slots. For each batch, `assign` turns ids
into slots, and `swap` brings the missing rows in and the evicted ones out, with their optimizer
state. A row that no tier has yet is initialised in its slot.
"""

from collections import Counter
from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.core.errors import RunError
from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import CachePlan, Shard
from trainer.embeddings.storage.disk import DiskStore, Fetched
from trainer.embeddings.storage.host import HostStore
from trainer.embeddings.storage.keys import Keys
from trainer.embeddings.storage.slots import Moves, Slots
from trainer.embeddings.tables.backend import backend_for
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.io.paths import absolute
from trainer.ops.jagged import Bags
from trainer.ops.swap import operators_for
from trainer.runtime.host_memory import HostMemory
from trainer.runtime.replay import PaddedGraph


class Cache:
    """The cache of one `CachePlan`: its slots, their backend `kernel`, and the `store` behind."""

    def __init__(
        self,
        spec: EmbeddingSpec,
        plan: CachePlan,
        used: Sequence[Shard],
        hold: int,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """`used` has the shard of each lookup, and `hold` is the number of batches in flight."""
        optimizer = spec.optimizer
        self._device = device
        self._operators = operators_for(device)
        self._replay = PaddedGraph()
        self.keys = keys = Keys(spec, used, device)
        self.record = record = RowLayout.of(spec, used[0])
        self._table = used[0].table
        self.on_disk = plan.storage == "disk"
        self.slots = Slots(plan.slots, keys.count, hold, self.on_disk, device)
        shape = (plan.slots + 1, record)
        self.kernel = backend_for([record], device)(
            [shape], [0] * len(used), optimizer, device, dtype
        )
        self._parts = self.kernel.parts(0)
        self.store: HostStore | DiskStore
        if self.on_disk:
            folder = spec.storage_dir and absolute(spec.storage_dir)
            self.store = DiskStore(folder, record, plan.host_rows, device)
        else:
            self.store = HostStore(keys, record, device)
            if spec.preallocates:
                self.store.preallocate()

    def assign(self, bags: Bags, training: bool) -> tuple[Bags, Moves]:
        """Return the bags with slots for ids, and the moves that `swap` must make before lookup."""
        if (needed := self.slots.needed(len(bags.ids))) > self.slots.count:
            self._grow(min(needed * 5 // 4, self.keys.count))
        if training and isinstance(self.store, HostStore):
            self.store.stamps.touch(bags, self.keys.first_of_lookup)
        slots, moves = self.slots.assign(self.keys.of(bags), training)
        if isinstance(self.store, HostStore):
            # Done here because PCIe limits the step, so the swap's lane should only move rows.
            self.store.make_room(len(moves.slots))
            located = self._replay(self._locate_on_host, moves.incoming, moves.outgoing)
            moves = moves._replace(located=located)
        return Bags(slots, bags.offsets), moves

    def swap(self, moves: Moves, fetched: Fetched | None) -> Tensor:
        """Make the moves. A disk cache also takes the rows that were `fetched` for them.

        Return four counts, in an asynchronous copy to the host: the batch's distinct rows, its
        misses, the rows loaded from the store, and the rows evicted to it.
        """
        if isinstance(self.store, HostStore):
            memory = self.store.memory
            located = moves.located
            slots = moves.slots
        else:
            assert fetched
            sources = fetched.sources.to(self._device, non_blocking=True)
            targets = fetched.targets.to(self._device, non_blocking=True)
            slots = moves.slots[: len(sources)]
            incoming = moves.incoming[: len(sources)]
            memory = self.store.scratch_pad[int(fetched.half)]
            located = self._located(memory, incoming, sources, targets)
        new, counts, *route = located
        self._operators.swap(memory.records, list(self._parts.values()), slots, route)
        typed = list(self.record.typed(self._parts).values())
        self._operators.make_rows(typed, slots, new, self.keys)
        return torch.cat([moves.distinct[None], counts]).to("cpu", non_blocking=True)

    def levels(self) -> Counter[str]:
        """Return the current sizes, for the `tiers/` metrics."""
        levels = Counter(slots=self.slots.count)
        if isinstance(self.store, DiskStore):
            levels.update(stored_rows=self.store.entries.count, file_bytes=self.store.log.bytes)
        return levels

    def _locate_on_host(self, incoming: Tensor, outgoing: Tensor) -> list[Tensor]:
        assert isinstance(self.store, HostStore)
        return self._located(self.store.memory, incoming, *self.store.locate(incoming, outgoing))

    def _located(
        self, memory: HostMemory, incoming: Tensor, sources: Tensor, targets: Tensor
    ) -> list[Tensor]:
        """Return the new keys, the counts of misses, loads and evictions, and the swap's route."""
        counts = torch.stack([incoming, sources, targets]).count_nonzero(1)
        route = self._operators.route(len(memory.records), sources, targets)
        return [incoming * (sources == 0), counts, *route]

    def _grow(self, slots: int) -> None:
        """Make room for more ids than were planned. The device must be idle while rows move."""
        self._synchronize()
        try:
            self.slots.grow(slots)
            self.kernel.grow(slots + 1)
        except torch.OutOfMemoryError:
            raise RunError(
                f"tables.{self._table}: the batches in flight need a cache of {slots:,} rows, more "
                "than planned, and the device has no room for it. Set its cache_rows to that, give "
                "its features a max_length, or lower train.batch_size."
            ) from None
        self._parts = self.kernel.parts(0)
        self._synchronize()

    def _synchronize(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.synchronize(self._device)
