"""Takes all tables that serve sequences or weighted bags through the stages of a step.

`UnpooledTable` does each table's local work, and one `RowExchange` communicates for them all.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import Plan
from trainer.embeddings.sharding.layout import Layout
from trainer.embeddings.sharding.row_exchange import RowExchange
from trainer.embeddings.sharding.unpooled_table import InverseIndices, UniqueIds, UnpooledTable
from trainer.runtime.comm import Communicator


class UnpooledTables:
    """A run's unpooled tables, if any. Lists have the sharded ones first, and then the replicated.

    `counts` is the result of `exchange_counts`, which is None if no table is sharded.
    """

    def __init__(
        self, spec: EmbeddingSpec, plan: Plan, layout: Layout, peers: Communicator
    ) -> None:
        sharded = [name for name in spec.unpooled if name not in layout.unpooled_replicas]
        self._tables = [
            UnpooledTable(spec, name, plan.tables[name], peers.device)
            for name in (*sharded, *layout.unpooled_replicas)
        ]
        self._exchange = RowExchange(sharded, plan, layout, peers, spec.exchanges_bf16)
        bf16 = peers.device.type in spec.bf16_devices
        self._dtype = torch.bfloat16 if bf16 else torch.float32
        features = list(spec.features.values())
        self._weighted = [n for n, feature in enumerate(features) if feature.is_weighted]
        # Indices in the config. `merge` gives the features in this order.
        self._sequences = [n for n, feature in enumerate(features) if feature.is_sequence]
        self.pooled = [n for t in self._tables for n, f in t.features.items() if not f.is_sequence]

    def route(
        self, lengths: Tensor, ids: Tensor, id_weights: Tensor | None, counts: Tensor
    ) -> tuple[list[UniqueIds], list[list[InverseIndices]], list[Tensor]]:
        """Return the sharded tables' distinct ids, all inverse indices, and sequences' lengths.

        Here `counts` [features] is the number of each feature's ids, on the host.
        """
        if not self._tables:
            return [], [], []
        weights = {}
        sizes = counts.tolist()
        if id_weights is not None:
            parts = id_weights.split([sizes[n] for n in self._weighted])
            weights = dict(zip(self._weighted, parts, strict=True))
        routed = [table.route(lengths, ids.split(sizes), weights) for table in self._tables]
        distinct = [found for found, _ in routed if found]
        return distinct, [at for _, at in routed], [lengths[n].long() for n in self._sequences]

    def exchange_counts(self, distinct: list[UniqueIds]) -> Tensor | None:
        return self._exchange.counts(distinct) if distinct else None

    def exchange_ids(self, distinct: list[UniqueIds], counts: Tensor | None) -> Sequence[Tensor]:
        return [] if counts is None else self._exchange.ids(distinct, counts)

    def exchange_rows(self, rows: list[Tensor], counts: Tensor | None) -> Tensor | None:
        return None if counts is None else self._exchange.rows(rows, counts)

    def merge(
        self,
        received: Tensor | None,
        replicated: list[Tensor],
        places: list[list[InverseIndices]],
        counts: Tensor | None,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return `pooled` features' sums [batch, dim], and sequences [batch, max_length, dim]."""
        rows = (
            [] if received is None or counts is None else self._exchange.by_table(received, counts)
        )
        features: dict[int, Tensor] = {}
        for table, found, at in zip(self._tables, rows + replicated, places, strict=True):
            features.update(zip(table.features, table.merge(found, at, self._dtype), strict=True))
        return [features[n] for n in self.pooled], [features[n] for n in self._sequences]

    def exchange_gradients(
        self,
        of_sums: Sequence[Tensor],
        of_sequences: Sequence[Tensor],
        places: list[list[InverseIndices]],
        replica_rows: list[int],
        counts: Tensor | None,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """Return the gradients of the rows that each local backend and each replica looked up.

        `of_sums` and `of_sequences` are the gradients of `merge`'s results. `replica_rows` is the
        number of rows that each replica looked up.
        """
        features = dict(zip(self.pooled + self._sequences, [*of_sums, *of_sequences], strict=True))
        distinct = [] if counts is None else self._exchange.distinct(counts)
        totals = [
            table.split([features[n] for n in table.features], at, rows)
            for table, at, rows in zip(self._tables, places, distinct + replica_rows, strict=True)
        ]
        sharded = totals[: len(distinct)]
        replicated = totals[len(distinct) :]
        return [] if counts is None else self._exchange.gradients(sharded, counts), replicated
