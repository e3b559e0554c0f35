"""One table that serves sequences or weighted bags, on the side of the worker with the samples.

`route` deduplicates a batch's ids, `merge` expands the fetched rows into features, and `split` is
its backward pass. All features of the table share one lookup of single rows, so a row still gets
one update a step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import TablePlan, padded
from trainer.ops.gather import PADDING, add_rows, length_mask, take_rows
from trainer.ops.jagged import index_type
from trainer.runtime.replay import PaddedGraph


class UniqueIds(NamedTuple):
    """The distinct ids that a batch has for one table."""

    ids: Tensor  # in rising order; only the first `counts.sum()` are valid
    counts: Tensor  # [row shards]: how many of them fall in each


class InverseIndices(NamedTuple):
    """Where one feature's ids are among the rows that were looked up, as in `torch.unique`."""

    rows: Tensor  # [ids] for bags; [batch, max_length] for a sequence, with `PADDING`
    weights: Tensor | None  # in the same shape
    # Only for bags:
    samples: Tensor | None = None  # [ids]: the sample that each id belongs to
    offsets: Tensor | None = None  # [batch + 1]


class UnpooledTable:
    """The local work for one unpooled table. It holds no rows and does not communicate.

    `features` has the table's features, by their index in the config.
    """

    def __init__(
        self, spec: EmbeddingSpec, name: str, plan: TablePlan, device: torch.device
    ) -> None:
        table = spec.tables[name]
        self._dim = table.dim
        self._rows = table.rows
        self._all_features = len(spec.features)
        self.features = {n: f for n, f in enumerate(spec.features.values()) if f.table == name}
        self._is_sharded = plan.sharding != "data_parallel"
        self._replay = PaddedGraph()
        edges = sorted({shard.rows.start for shard in plan.shards} | {table.rows})
        self._edges = torch.tensor(edges, dtype=index_type(table.rows), device=device)

    def route(
        self, lengths: Tensor, ids: Sequence[Tensor], weights: dict[int, Tensor]
    ) -> tuple[UniqueIds | None, list[InverseIndices]]:
        """Return the distinct ids to fetch, and the inverse indices of the table's features.

        `lengths` [features, batch] and `ids` cover all the config's features, and `weights` the
        weighted ones. A replicated table looks up every id, repeats too, so it has none to fetch.
        """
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
        """Expand `rows` [looked up, padded width] into each of the table's features.

        A sequence is [batch, max_length, dim] in `dtype`, and a bag's sums are fp32 [batch, dim].
        """
        rows = rows[:, : self._dim]
        return [
            take_rows(rows, at.rows, at.weights, dtype)
            if at.offsets is None
            else _sum_bags(rows, at)
            for at in places
        ]

    def split(self, gradients: list[Tensor], places: list[InverseIndices], rows: int) -> Tensor:
        """Given each feature's gradient, return the rows' [rows, padded width], summed in fp32."""
        total = torch.zeros(rows, padded(self._dim), device=gradients[0].device)
        for gradient, at in zip(gradients, places, strict=True):
            add_rows(total, at.rows, at.weights, gradient.flatten(end_dim=-2), at.samples)
        return total

    def _deduplicate(self, lengths: Tensor, *ids: Tensor) -> list[Tensor]:
        """Return the fields of a `UniqueIds`, and then what `_lay_out` returns.

        No shape depends on the data, so this never waits for the device and can be a CUDA graph.
        """
        lengths = lengths.view(self._all_features, -1)
        # `PaddedGraph`'s padding becomes an id past the table's end, which counts for no shard.
        real = [
            length_mask(lengths[n].sum()[None], len(x))[0]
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
        """Given each id's row, return the features' `InverseIndices` fields, flat, less weights."""
        tensors = []
        for (n, feature), found in zip(self.features.items(), rows, strict=True):
            if feature.is_sequence:
                real = length_mask(lengths[n], feature.max_length or 0)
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
