"""One table that serves sequences or weighted bags, on the side of the worker with the samples.

All features of the table share one lookup of single rows, so a row still gets one update a step.
`deduplicate` finds the rows to fetch, `expand` turns them into features, and `row_gradient` is the
backward pass of that.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import TablePlan, padded
from trainer.embeddings.sharding.layout import ColumnBlock, ColumnSlice
from trainer.embeddings.sharding.sharding import Embeddings
from trainer.ops.gather import PADDING, add_rows, length_mask, pad_sequences, take_rows
from trainer.ops.jagged import Bags, SparseFeatures, index_type
from trainer.ops.pooling import sum_bags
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

    `blocks` and `sequences` describe what `expand` returns, as those of a `Sharding` do.
    """

    def __init__(
        self, spec: EmbeddingSpec, name: str, plan: TablePlan, device: torch.device
    ) -> None:
        table = spec.tables[name]
        features = dict(enumerate(spec.features.values()))  # by their index in the config
        self._dim = table.dim
        self._rows = plan.shards[-1].rows.stop
        self._feature_count = len(features)
        self._weighted = [n for n, feature in features.items() if feature.is_weighted]
        self._features = {n: feature for n, feature in features.items() if feature.table == name}
        self.sequences = [n for n, feature in self._features.items() if feature.is_sequence]
        self.blocks = [
            ColumnBlock(table.dim, [ColumnSlice(n, range(table.dim), 0)])
            for n in self._features
            if n not in self.sequences
        ]
        self._dtype = torch.bfloat16 if device.type in spec.bf16_devices else torch.float32
        self._graph = PaddedGraph()
        bounds = sorted({shard.rows.start for shard in plan.shards} | {self._rows})
        self._shard_bounds = torch.tensor(bounds, dtype=index_type(self._rows), device=device)

    def deduplicate(
        self, features: SparseFeatures, counts: list[int]
    ) -> tuple[UniqueIds, list[InverseIndices]]:
        """Return the distinct ids to fetch, and the inverse indices of the table's features.

        `counts` has the number of ids of each of the config's features.
        """
        ids = features.ids.split_with_sizes(counts)
        own_ids = [ids[n] for n in self._features]
        distinct, shard_counts, *fields = self._graph(
            self._deduplicate, features.lengths.flatten(), *own_ids
        )
        return UniqueIds(distinct, shard_counts), self._inverse(iter(fields), features, counts)

    def in_order(self, features: SparseFeatures, counts: list[int]) -> list[InverseIndices]:
        """Return the inverse indices for rows that are looked up once for each id, repeats too."""
        own_counts = [counts[n] for n in self._features]
        rows = torch.arange(sum(own_counts), device=features.ids.device)
        fields = self._lay_out(features.lengths, rows.split(own_counts))
        return self._inverse(iter(fields), features, counts)

    def expand(self, rows: Tensor, inverse: list[InverseIndices]) -> Embeddings:
        """Expand `rows` [looked up, padded width] into each of the table's features.

        A bag's sums are in fp32, and a sequence is in the dtype that the model computes in.
        """
        rows = rows[:, : self._dim]
        blocks = []
        sequences = []
        for indices in inverse:
            if indices.offsets is None:
                sequences.append(take_rows(rows, indices.rows, indices.weights, self._dtype))
            else:
                blocks.append(sum_bags(rows, Bags(indices.rows, indices.offsets), indices.weights))
        return Embeddings(blocks, sequences)

    def row_gradient(
        self, gradients: Embeddings, inverse: list[InverseIndices], rows: int
    ) -> Tensor:
        """Given the gradients of `expand`'s results, return that of its `rows`, summed in fp32."""
        total = torch.zeros(rows, padded(self._dim), device=self._shard_bounds.device)
        blocks = iter(gradients.blocks)
        sequences = iter(gradients.sequences)
        for indices in inverse:
            gradient = next(sequences if indices.offsets is None else blocks).flatten(end_dim=-2)
            add_rows(total, indices.rows, indices.weights, gradient, indices.samples)
        return total

    def _deduplicate(self, lengths: Tensor, *ids: Tensor) -> list[Tensor]:
        """Return the fields of a `UniqueIds`, and then what `_lay_out` returns.

        No shape depends on the data, so this never waits for the device and can be a CUDA graph.
        """
        lengths = lengths.view(self._feature_count, -1)
        # `PaddedGraph`'s padding becomes an id past the table's end, which counts for no shard.
        is_real = [
            length_mask(lengths[n].sum()[None], len(its_ids))[0]
            for n, its_ids in zip(self._features, ids, strict=True)
        ]
        all_ids = torch.cat(ids).masked_fill_(~torch.cat(is_real), self._rows)
        ordered, order = all_ids.to(self._shard_bounds.dtype).sort()
        # The number of distinct ids up to and including each sorted one.
        seen = (ordered != F.pad(ordered, (1, 0), value=-1)[:-1]).cumsum(0)
        distinct = torch.zeros_like(all_ids).scatter_(0, seen - 1, ordered.long())
        counts = F.pad(seen, (1, 0))[torch.searchsorted(ordered, self._shard_bounds)].diff()
        rows = torch.empty_like(seen).scatter_(0, order, seen - 1)
        return [distinct, counts, *self._lay_out(lengths, rows.split(list(map(len, ids))))]

    def _lay_out(self, lengths: Tensor, rows: Sequence[Tensor]) -> list[Tensor]:
        """Given each id's row, return the features' `InverseIndices` fields, flat, less weights."""
        fields = []
        for (n, feature), its_rows in zip(self._features.items(), rows, strict=True):
            if feature.is_sequence:
                is_real = length_mask(lengths[n], feature.max_length or 0)
                fields.append(pad_sequences(its_rows, is_real, PADDING))
            else:
                ends = lengths[n].cumsum(0)
                positions = torch.arange(len(its_rows), device=its_rows.device)
                samples = torch.bucketize(positions, ends, right=True)
                fields += [its_rows, samples, F.pad(ends, (1, 0))]
        return fields

    def _inverse(
        self, fields: Iterator[Tensor], features: SparseFeatures, counts: list[int]
    ) -> list[InverseIndices]:
        """Add the weights to what `_lay_out` returned, and cut off a graph's padding."""
        weights_of = {}
        if features.weights is not None:
            parts = features.weights.split([counts[n] for n in self._weighted])
            weights_of = dict(zip(self._weighted, parts, strict=True))
        inverse = []
        for n, feature in self._features.items():
            rows = next(fields)
            weights = weights_of.get(n)
            if feature.is_sequence:
                if weights is not None:
                    weights = pad_sequences(weights, rows != PADDING, 0)
                inverse.append(InverseIndices(rows, weights))
            else:
                samples = next(fields)[: counts[n]]
                inverse.append(InverseIndices(rows[: counts[n]], weights, samples, next(fields)))
        return inverse
