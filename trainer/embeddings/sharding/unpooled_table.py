"""A table that serves sequences or weighted bags: from ids to distinct rows, and on to features.

All of its features share one lookup of single rows, so a row still gets one update a step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import TablePlan, padded
from trainer.ops.gather import PADDING, add_rows, is_real, take_rows
from trainer.ops.jagged import index_type
from trainer.runtime.replay import Replay


class UniqueIds(NamedTuple):
    ids: Tensor  # in rising order; what follows the last has no meaning
    counts: Tensor  # of those in each block of rows


class InverseIndices(NamedTuple):
    """Where a feature finds its rows, among those that were looked up."""

    rows: Tensor  # for each id, or for each place of a sequence: [batch, max_length]
    weights: Tensor | None  # in the same shape
    # Only of bags:
    samples: Tensor | None = None  # for each id
    offsets: Tensor | None = None


class UnpooledTable:
    def __init__(
        self, spec: EmbeddingSpec, name: str, plan: TablePlan, device: torch.device
    ) -> None:
        table = spec.tables[name]
        self._dim = table.dim
        self._rows = table.rows
        self._all_features = len(spec.features)
        self.features = {n: f for n, f in enumerate(spec.features.values()) if f.table == name}
        self._is_sharded = plan.sharding != "data_parallel"
        self._replay = Replay()
        edges = sorted({shard.rows.start for shard in plan.shards} | {table.rows})
        self._edges = torch.tensor(edges, dtype=index_type(table.rows), device=device)

    def route(
        self, lengths: Tensor, ids: Sequence[Tensor], weights: dict[int, Tensor]
    ) -> tuple[UniqueIds | None, list[InverseIndices]]:
        """Given every feature's ids, return those to fetch. A replica looks up each as it comes."""
        mine = [ids[feature] for feature in self.features]
        distinct = None
        if self._is_sharded:
            found = iter(self._replay(self._deduplicate, lengths.flatten(), *mine))
            distinct = UniqueIds(next(found), next(found))
        else:
            numbers = torch.arange(sum(map(len, mine)), device=lengths.device)
            found = iter(self._lay_out(lengths, numbers.split(list(map(len, mine)))))
        places = []
        for n, feature in self.features.items():
            rows = next(found)
            scales = weights.get(n)
            count = len(ids[n])
            if not feature.is_sequence:
                places.append(
                    InverseIndices(rows[:count], scales, next(found)[:count], next(found))
                )
                continue
            if scales is not None:
                scales = scales.new_zeros(rows.shape).masked_scatter_(rows != PADDING, scales)
            places.append(InverseIndices(rows, scales))
        return distinct, places

    def merge(self, rows: Tensor, places: list[InverseIndices], dtype: torch.dtype) -> list[Tensor]:
        """Return each feature: a sequence [batch, max_length, dim] in `dtype`, or fp32 sums."""
        rows = rows[:, : self._dim]
        return [
            take_rows(rows, at.rows, at.weights, dtype)
            if at.offsets is None
            else _sum_bags(rows, at)
            for at in places
        ]

    def split(self, gradients: list[Tensor], places: list[InverseIndices], rows: int) -> Tensor:
        """The way back of `merge`. Repeats are added up in fp32."""
        total = torch.zeros(rows, padded(self._dim), device=gradients[0].device)
        for gradient, at in zip(gradients, places, strict=True):
            add_rows(total, at.rows, at.weights, gradient.flatten(end_dim=-2), at.samples)
        return total

    def _deduplicate(self, lengths: Tensor, *ids: Tensor) -> list[Tensor]:
        """Return a `UniqueIds`, and then as `_lay_out`. The host learns no count here."""
        lengths = lengths.view(self._all_features, -1)
        # A replay's padding becomes an id past the table's end, which no block counts.
        real = [
            is_real(lengths[n].sum()[None], len(x))[0]
            for n, x in zip(self.features, ids, strict=True)
        ]
        joined = torch.cat(ids).masked_fill_(~torch.cat(real), self._rows)
        ordered, order = joined.to(self._edges.dtype).sort()
        seen = (ordered != F.pad(ordered, (1, 0), value=-1)[:-1]).cumsum(0)
        distinct = torch.zeros_like(joined).scatter_(0, seen - 1, ordered.long())
        counts = F.pad(seen, (1, 0))[torch.searchsorted(ordered, self._edges)].diff()
        rows = torch.empty_like(seen).scatter_(0, order, seen - 1)
        return [distinct, counts, *self._lay_out(lengths, rows.split(list(map(len, ids))))]

    def _lay_out(self, lengths: Tensor, rows: Sequence[Tensor]) -> list[Tensor]:
        """Given the row of each id, return each feature's `InverseIndices` but for the weights."""
        tensors = []
        for (n, feature), found in zip(self.features.items(), rows, strict=True):
            if feature.is_sequence:
                real = is_real(lengths[n], feature.max_length or 0)
                tensors.append(found.new_full(real.shape, PADDING).masked_scatter_(real, found))
            else:
                ends = lengths[n].cumsum(0)
                positions = torch.arange(len(found), device=found.device)
                tensors += [
                    found,
                    torch.bucketize(positions, ends, right=True),
                    F.pad(ends, (1, 0)),
                ]
        return tensors


def _sum_bags(rows: Tensor, at: InverseIndices) -> Tensor:
    return F.embedding_bag(
        at.rows,
        rows,
        at.offsets,
        mode="sum",
        per_sample_weights=at.weights,
        include_last_offset=True,
    )
