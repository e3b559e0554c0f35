"""`Admission`: turns a batch's keys into rows. In training it also admits and evicts ids.

Each key goes to the worker of its shard, which sees all keys of the global batch before it answers.
So an id is admitted in the same step under any plan, and its whole batch reads its new row. An id
without a row gets its table's unknown row. All of this runs on the host.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.keyed.eviction import eviction_interval, next_horizon
from trainer.embeddings.keyed.key_exchange import FindTexts, KeyExchange, KeyRoute
from trainer.embeddings.keyed.stats import IdCounts
from trainer.embeddings.keyed.store import KeyedStore
from trainer.embeddings.keyed.vocabulary import Horizon
from trainer.embeddings.plan import Plan, Shard
from trainer.embeddings.storage.table_group import TableGroup
from trainer.embeddings.tables.dirty import DirtyLevel
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.ops.initializer import initial_values, row_seeds
from trainer.runtime.comm import Communicator

UNKNOWN = -1  # a shard's answer for a key without a row
NEW = 2**62  # added to its answer for one occurrence of each key that it admits


class NewRows(NamedTuple):
    """The rows of one store that a batch has admitted, on the host. All fields are [rows]."""

    rows: Tensor
    seeds: Tensor  # from `row_seeds`
    scales: Tensor  # their tables' `init_scale`


class _Admitted(NamedTuple):
    shard: Shard
    keys: np.ndarray
    rows: np.ndarray


class Admission:
    """One worker's part in all keyed tables. `plan` comes from `with_hash_ranges`.

    Attributes:
        step: The last step that was admitted, counted on through warm starts.
        moves: Rises on all workers once any has moved a table on its GPU, to make it larger.
        horizons: What each table has forgotten by then.
        stores: The store of each of this worker's groups of keyed shards.
        held: For each keyed table of which this worker has a shard, that shard's store and itself.
    """

    def __init__(
        self, spec: EmbeddingSpec, plan: Plan, groups: Sequence[TableGroup], comm: Communicator
    ) -> None:
        self._spec = spec
        self._comm = comm
        self._exchange = KeyExchange(spec, plan, comm)
        self.step = 0
        self.moves = 0
        self._own_moves = 0
        self.horizons = dict.fromkeys(spec.keyed, Horizon())
        self._unknown_rows = {name: row for row, name in enumerate(spec.keyed)}
        self.stores = {group: self._new_store(group) for group in groups if group.keyed_shards}
        self.held = {x.table: (store, x) for store in self.stores.values() for x in store.shards}
        self._intervals = {
            name: eviction_interval(spec.tables[name], spec.batch_size)
            for name in spec.keyed
            if not spec.tables[name].frozen
        }

    def translate(
        self, ids: np.ndarray, counts: np.ndarray, texts: FindTexts | None, training: bool
    ) -> tuple[list[NewRows], IdCounts]:
        """Replace the keys among a batch's `ids` by rows. `counts` has each feature's ids.

        Return each store's new rows, which `initialize` must get before the batch's lookup.
        """
        self.step += training
        stats = IdCounts()
        route, keys_by_shard = self._exchange.send_keys(ids, counts)
        admitted = list[_Admitted]()
        answers = {
            shard: self._answer(shard, keys, training, admitted)
            for shard, keys in keys_by_shard.items()
        }
        rows = self._exchange.send_answers(route, answers)
        if training:
            self._keep_texts(route, rows >= NEW, texts, admitted)
            self._evict(stats)
            self._count_moves()
            stats.admitted.update({shard.table: len(keys) for shard, keys, _ in admitted})
        stats.rows.update(self.rows())

        ids[route.indices] = np.where(rows >= NEW, rows - NEW, rows)
        pairs = zip(self._spec.features.items(), np.split(ids, counts.cumsum()), strict=False)
        for (name, feature), own in pairs:
            if feature.table in self._unknown_rows:
                is_unknown = own == UNKNOWN
                own[is_unknown] = self._unknown_rows[feature.table]
                stats.ids[name] = len(own)
                stats.unknown[name] = int(np.count_nonzero(is_unknown))
        return [self._new_rows(store, admitted) for store in self.stores.values()], stats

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

    def initialize(self, new_rows: list[NewRows]) -> None:
        """Give new rows their initial weights, which depend on their keys, and no state."""
        for group, new in zip(self.stores, new_rows, strict=True):
            if len(new.rows):
                rows, seeds, scales = (x.to(self._comm.device, non_blocking=True) for x in new)
                columns = group.keyed_shards[0].columns
                group.reset(rows, initial_values(seeds, scales[:, None], columns))

    def _new_store(self, group: TableGroup) -> KeyedStore:
        (table,) = group.store.shards
        store = KeyedStore(
            group.keyed_shards, group.store, table, self._unknown_rows, group.reserve
        )
        layout = RowLayout.of(self._spec, table)
        for shard in store.shards:
            if not shard.rows.start:
                zeros = layout.views(torch.zeros(1, layout.floats))
                store.put_unknown(shard, zeros, DirtyLevel.UNSAVED)
        return store

    def _answer(
        self, shard: Shard, keys: np.ndarray, training: bool, admitted: list[_Admitted]
    ) -> np.ndarray:
        """Return each key's id in the whole table, or `UNKNOWN`, and add to `admitted`."""
        store, _ = self.held[shard.table]
        table = self._spec.tables[shard.table]
        new = np.zeros(0, np.int64)
        if training and not table.frozen:
            new, rows = store.admit(shard, keys, self.step, table.admission_count)
            if len(new):
                admitted.append(_Admitted(shard, keys[new], rows))
        answers = np.empty_like(keys)
        store.vocabularies[shard].find(keys, UNKNOWN - shard.rows.start, answers)
        answers += shard.rows.start
        answers[new] += NEW
        return answers

    def _keep_texts(
        self,
        route: KeyRoute,
        is_new: np.ndarray,
        texts: FindTexts | None,
        admitted: list[_Admitted],
    ) -> None:
        """Have the workers whose samples have the new ids send their texts."""
        by_shard = self._exchange.send_texts(route, is_new, texts)
        for shard, _, rows in admitted:
            if shard in by_shard:
                store, _ = self.held[shard.table]
                store.texts.put(rows, by_shard[shard], DirtyLevel.UNSAVED)

    def _evict(self, stats: IdCounts) -> None:
        for name, interval in self._intervals.items():
            if self.step % interval:
                continue
            store, shard = self.held.get(name, (None, None))
            vocabulary = store.vocabularies[shard] if store and shard else None
            table = self._spec.tables[name]
            horizon = next_horizon(table, self.horizons[name], self.step, vocabulary, self._comm)
            has_moved = horizon[:2] != self.horizons[name][:2]
            counts_expire = vocabulary and vocabulary.has_counts and horizon != self.horizons[name]
            if store and shard and (has_moved or counts_expire):
                stats.evicted[name] = store.evict(shard, horizon, self.step)
            self.horizons[name] = horizon

    def _count_moves(self) -> None:
        before = self._own_moves
        self._own_moves = sum(group.moves for group in self.stores)
        has_moved = np.full(self._comm.size, self._own_moves > before, np.int64)
        if self._comm.device.type != "cpu":
            ones = np.ones_like(has_moved)
            self.moves += int(self._comm.all_to_all_on_host(has_moved, ones, ones).any())

    def _new_rows(self, store: KeyedStore, admitted: list[_Admitted]) -> NewRows:
        rows = [np.zeros(0, np.int64)]
        seeds = [np.zeros(0, np.int64)]
        scales = [np.zeros(0)]
        for shard, keys, its_rows in admitted:
            if shard in store.vocabularies:
                rows.append(its_rows)
                seeds.append(row_seeds(self._spec.seed, shard.table, keys))
                scales.append(np.full(len(keys), self._spec.tables[shard.table].init_scale))
        return NewRows(*(torch.from_numpy(np.concatenate(x)) for x in (rows, seeds, scales)))
