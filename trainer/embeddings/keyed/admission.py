"""`Admission`: turns a batch's keys into rows. In training it also admits and evicts ids.

Each key goes to the worker of its shard, which sees all keys of the global batch before it answers.
So an id is admitted in the same step under any plan, and its whole batch reads its new row. An id
without a row gets its table's unknown row.

A training batch goes through these methods:

    reserve     on the host: room in the vocabularies, as if all its keys were new
    translate   on the device
    evict       on the host, which waits for the device only in a step that evicts
    grow        on the host, once it has learnt how many rows were given out
    places_of   on the device, once any caches have given the rows their slots
    initialize  on the device, right before the lookup

Growth changes no address that a kernel is given, so a CUDA graph can replay the device's part.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.keyed.eviction import eviction_interval, next_horizon
from trainer.embeddings.keyed.key_exchange import KeyExchange, KeyRoute
from trainer.embeddings.keyed.stats import KeyCounts
from trainer.embeddings.keyed.store import KeyedStore
from trainer.embeddings.keyed.supply import end_of
from trainer.embeddings.keyed.text_exchange import TextExchange
from trainer.embeddings.keyed.vocabulary import Horizon
from trainer.embeddings.plan import Plan, Shard
from trainer.embeddings.storage.table_group import GROWTH, TableGroup
from trainer.embeddings.tables.dirty import DirtyLevel
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.ops.initializer import table_key
from trainer.ops.keys.interface import (
    FIELDS,
    GIVEN,
    HEADER,
    USED,
    Answers,
    Keys,
    NewRows,
    operators_for,
)
from trainer.runtime.comm import Communicator
from trainer.runtime.cuda_graph import to_host


class Admission:
    """One worker's part in all keyed tables. `plan` comes from `with_hash_ranges`.

    Attributes:
        step: The last step that was admitted, counted on through warm starts.
        horizons: What each table has forgotten by then.
        stores: The store of each of this worker's groups of keyed shards.
        held: For each keyed table of which this worker has a shard, that shard's store and itself.
        texts: Those of new ids, until `deliver_texts`.
    """

    def __init__(
        self, spec: EmbeddingSpec, plan: Plan, groups: Sequence[TableGroup], comm: Communicator
    ) -> None:
        self._spec = spec
        self._comm = comm
        self._operators = operators_for(comm.device)
        self.exchange = KeyExchange(spec, plan, comm)
        self.texts = TextExchange(self.exchange, comm)
        self.step = 0
        self._step_on_device = torch.zeros((), dtype=torch.int32, device=comm.device)
        self.horizons = dict.fromkeys(spec.keyed, Horizon())
        self._unknown_rows = {name: row for row, name in enumerate(spec.keyed)}
        self.stores = {x: self._new_store(x) for x in groups if x.keyed_shards}
        store_of = {shard: store for store in self.stores.values() for shard in store.shards}
        self.held = {shard.table: (store_of[shard], shard) for shard in self.exchange.own}
        self._vocabularies = [store.vocabularies[shard] for store, shard in self.held.values()]
        self._shards = self._describe_shards()
        self._intervals = {
            name: eviction_interval(spec.tables[name], spec.batch_size)
            for name in spec.keyed
            if not spec.tables[name].frozen
        }
        self._next_eviction = 0
        # By shard: whether it counts, its entries when the host last heard, and the most that each
        # batch since then can have added.
        self._is_counting = np.array([name in self._intervals for name in self.held], np.int64)
        self._used = np.zeros(len(self.held), np.int64)
        self._unheard = deque[np.ndarray]()
        self._limits = np.full(len(self.held), -1)

    def start_at(self, step: int) -> None:
        self.step = step
        self._step_on_device.fill_(step)

    def reserve(self, needs: Tensor) -> None:
        """Prepare for a step's `translate`. `KeyExchange.most_keys` explains `needs`."""
        if not self._unheard:
            self._used = self._shards[:-1, USED].cpu().numpy().copy()
        self.step += 1
        self._unheard.append(self._is_counting * self.exchange.most_keys(needs.numpy()))
        more = np.sum(self._unheard, axis=0)
        for n in np.flatnonzero(self._used + more > self._limits):
            self._vocabularies[n].reserve(int(more[n]))
            self._limits[n] = self._vocabularies[n].limit
        for store in self.stores.values():
            store.supply.prepare(self.step)

    def translate(
        self, route: KeyRoute, ids: Tensor, sizes: Tensor, training: bool
    ) -> tuple[NewRows | None, KeyCounts]:
        """Overwrite the keys among a batch's `ids` with rows. `KeyExchange` explains the rest.

        Return the rows that `initialize` must get, and counts that are on their way to the host.
        """
        keys, slots = self.exchange.send_keys(route, ids, sizes)
        step = self._step_on_device.add_(1) if training else None
        answers = self._operators.count(self._shards, keys, step)
        new_rows = self._give_rows(keys, answers) if training else None
        is_new = self.exchange.send_answers(route, ids, sizes, slots, answers.ids, answers.is_new)
        unknown = (ids < len(self._unknown_rows)).cumsum(0, dtype=torch.int32)
        unknown = unknown.index_select(0, (route.ends - 1).clamp_(min=0)) * (route.ends > 0)
        states = [store.supply.state for store in self.stores.values()]
        supplies = torch.stack(states) if states else unknown[:0]
        headers = self._shards[:-1, :HEADER].contiguous()
        return new_rows, KeyCounts(*map(to_host, (headers, supplies, unknown, is_new)))

    def evict(self) -> list[int]:
        """End a step. Return how many rows each shard here has lost, or nothing if none was due."""
        if self.step < self._next_eviction:
            return []
        evicted = dict.fromkeys(self.held, 0)
        for name, interval in self._intervals.items():
            if self.step % interval == 0 and (count := self._evict(name)):
                evicted[name] = count
        waits = (interval - self.step % interval for interval in self._intervals.values())
        self._next_eviction = self.step + min(waits, default=1)
        self._limits[:] = [vocabulary.limit for vocabulary in self._vocabularies]
        return [*evicted.values()]

    def grow(self, counts: KeyCounts) -> None:
        """Make the stores hold the rows that a step has given out."""
        self._used = counts.headers.numpy()[:, USED].copy()
        self._unheard.popleft()
        for store, state in zip(self.stores.values(), counts.supplies.tolist(), strict=True):
            store.grow_to(end_of(state))

    def places_of(self, new: NewRows) -> list[Tensor]:
        """Return where each store's backend will have the new rows, for `initialize`."""
        return [group.places_of(new.rows) for group in self.stores]

    def initialize(self, new: NewRows, places: list[Tensor]) -> None:
        """Give new rows their initial weights, which depend on their keys, and no state."""
        for number, (group, slots) in enumerate(zip(self.stores, places, strict=True)):
            layout = RowLayout.of(self._spec, group.keyed_shards[0])
            parts = list(layout.typed(group.backend.buffers.parts(0)).values())
            self._operators.reset(self._shards, new, number, slots, parts, layout.width)

    def deliver_texts(self) -> None:
        """Give the shards all texts that were collected. All workers call this at the same step."""
        for shard, keys, texts in self.texts.deliver():
            store, _ = self.held[shard.table]
            store.put_texts(shard, keys, texts, DirtyLevel.UNSAVED)

    def arrival_step(self, table: str) -> int:
        """Return the age to give ids that come from outside: the present, and past the horizon."""
        return max(self.step, self.horizons[table].step + 1)

    def thaw(self, table: str) -> None:
        """Make a table's ids young again, as their ages were not kept up while it was frozen."""
        if table in self.held:
            store, shard = self.held[table]
            store.vocabularies[shard].refresh(self.arrival_step(table))

    def rows(self) -> dict[str, int]:
        """Return how many ids have a row here, in each table of which this worker has a shard."""
        return {name: store.vocabularies[x].rows for name, (store, x) in self.held.items()}

    def growth_bytes(self) -> int:
        """Return about what the device would need if each table and vocabulary grew once more."""
        resident = (x.backend.buffers.parts(0) for x in self.stores if x.resident)
        rows = sum(part.nbytes for parts in resident for part in parts.values())
        return int((GROWTH - 1) * rows) + sum(x.growth_bytes for x in self._vocabularies)

    def _new_store(self, group: TableGroup) -> KeyedStore:
        (table,) = group.store.shards
        in_ram = not group.resident  # such a table may have more ids than a GPU could index
        arguments = self._unknown_rows, group.reserve, self._comm.device, in_ram
        store = KeyedStore(group.keyed_shards, group.store, table, *arguments)
        layout = RowLayout.of(self._spec, table)
        for shard in store.shards:
            if not shard.rows.start:
                zeros = layout.views(torch.zeros(1, layout.floats))
                store.put_unknown(shard, zeros, DirtyLevel.UNSAVED)
        return store

    def _describe_shards(self) -> Tensor:
        """Return the operators' `shards`, and have the vocabularies keep their headers in it."""
        rows = [[0] * HEADER + self._rules(*held) for held in self.held.values()]
        shards = torch.tensor([*rows, [0] * FIELDS], device=self._comm.device)
        for vocabulary, row in zip(self._vocabularies, shards, strict=False):
            vocabulary.header = row[:HEADER].copy_(vocabulary.header)
        return shards

    def _rules(self, store: KeyedStore, shard: Shard) -> list[int]:
        """Return a shard's fields from MIN_COUNT on."""
        table = self._spec.tables[shard.table]
        return [
            0 if table.frozen else table.admission_count,
            shard.rows.start,
            self._unknown_rows[shard.table],
            list(self.stores.values()).index(store),
            table_key(self._spec.seed, shard.table),
            int(np.float64(table.init_scale).view(np.int64)),
        ]

    def _give_rows(self, keys: Keys, answers: Answers) -> NewRows:
        new = NewRows(
            rows=torch.zeros_like(keys.keys),
            keys=torch.empty_like(keys.keys),
            shards=torch.empty_like(keys.shards),
            bounds=keys.keys.new_zeros(len(self.stores) + 1),
        )
        for n, store in enumerate(self.stores.values()):
            self._operators.give_rows(self._shards, keys, answers, n, store.supply.state, new)
        for store, given in zip(self.stores.values(), new.bounds.diff(), strict=True):
            store.supply.state[GIVEN].add_(given)
        self._operators.answer_waiting(self._shards, keys, answers)
        return new

    def _evict(self, name: str) -> int:
        store, shard = self.held.get(name, (None, None))
        vocabulary = store.vocabularies[shard] if store and shard else None
        before = self.horizons[name]
        horizon = next_horizon(self._spec.tables[name], before, self.step, vocabulary, self._comm)
        self.horizons[name] = horizon
        if not (store and shard and vocabulary) or horizon == before:
            return 0
        if horizon[:2] == before[:2] and not vocabulary.has_counts:
            return 0
        return store.evict(shard, horizon, self.step)
