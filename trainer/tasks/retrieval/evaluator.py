"""`RetrievalEvaluator`, which turns queries into metrics, for both trainers and scorers."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from trainer.core.hashing import NO_INDEX, find_keys
from trainer.tasks.retrieval.index import ItemIndex
from trainer.tasks.retrieval.metrics import Ranked, RetrievalMetricState

Bags = tuple[np.ndarray, np.ndarray]  # lengths [batch] and keys, as `Batch.bags` gives them


class EvaluationQueries(NamedTuple):
    """Some rows to evaluate. All but the vectors are on the host."""

    vectors: Tensor  # [rows, width]
    targets: np.ndarray  # [rows], keys
    seen_lengths: np.ndarray  # [rows]
    seen: np.ndarray  # [the sum of those], keys
    weights: np.ndarray  # [rows]
    groups: np.ndarray | None  # [rows]

    @classmethod
    def of(
        cls,
        vectors: Tensor,
        targets: Bags,
        seen: Bags | None,
        weights: np.ndarray,
        groups: np.ndarray | Tensor | None = None,
    ) -> Self:
        """Copy a batch's first `len(vectors)` rows, so that its buffers may be used again."""
        rows = len(vectors)
        assert (targets[0][:rows] == 1).all(), "each row has one target"
        lengths, keys = seen or (np.zeros(rows, np.int64), np.zeros(0))
        return cls(
            vectors=vectors.detach().clone(),
            targets=targets[1][:rows].astype(np.int64),
            seen_lengths=lengths[:rows].astype(np.int64),
            seen=keys[: lengths[:rows].sum()].astype(np.int64),
            weights=weights[:rows].copy(),
            groups=None if groups is None else np.asarray(groups)[:rows].copy(),
        )


class RetrievalEvaluator:
    """Ranks each row's target among all items that the row has not seen.

    It does so twice: by the model's scores, and by the items' popularity in training.
    """

    def __init__(
        self,
        keys: np.ndarray,
        popularity: np.ndarray,
        index: ItemIndex,
        cutoffs: Sequence[int],
        *,
        grouped: bool = False,
    ) -> None:
        """`keys` and `popularity` [items] are the catalogue's. `grouped` rows have groups."""
        self._keys = keys
        self._index = index
        self._grouped = grouped
        self._cutoffs = tuple(cutoffs)
        self._by_popularity = np.argsort(-popularity, kind="stable")
        self._popularity_ranks = np.empty_like(self._by_popularity)
        self._popularity_ranks[self._by_popularity] = np.arange(len(keys))
        vectors = index.vectors
        # Unlike `isfinite` on all vectors, this takes no memory.
        self._is_finite = not len(vectors) or bool(torch.stack(vectors.aminmax()).isfinite().all())
        none = np.zeros(0, np.int64)
        self._no_queries = EvaluationQueries(
            vectors[:0], none, none, none, none, none if grouped else None
        )

    def measure(self, chunks: Sequence[EvaluationQueries]) -> RetrievalMetricState:
        """Return the state of this worker's rows, which adds up with that of any others.

        All workers call it together, each with any number of chunks. A call makes at least one
        pass over the items, so it should have thousands of rows if there are that many.
        """
        return sum(
            map(self.state_of, self.rank(chunks)), self.state_of(Ranked.empty(self._grouped))
        )

    def state_of(self, ranked: Ranked) -> RetrievalMetricState:
        """Return the state of any of the rows that `rank` has yielded."""
        state = RetrievalMetricState.of(ranked, self._cutoffs, len(self._keys))
        return state if self._is_finite else replace(state, is_finite=False)

    def rank(self, chunks: Sequence[EvaluationQueries]) -> Iterator[Ranked]:
        """Yield the rows in their order, a bounded number at a time. It is collective too."""
        queries = _joined(chunks or [self._no_queries])
        assert (queries.groups is not None) == self._grouped
        targets = find_keys(self._keys, queries.targets)
        seen = find_keys(self._keys, queries.seen)
        offsets = np.r_[0, queries.seen_lengths.cumsum()]
        k = max(self._cutoffs)
        for found in self._index.search(queries.vectors, (offsets, seen), k, targets):
            assert found.ranks is not None
            rows = found.rows
            own_seen = seen[offsets[rows.start] : offsets[rows.stop]]
            ranks, lists = self._most_popular(targets[rows], queries.seen_lengths[rows], own_seen)
            ranks[found.ranks.numpy() == NO_INDEX] = NO_INDEX
            yield Ranked(
                ranks=np.stack([found.ranks.numpy(), ranks], axis=1),
                lists=np.stack([found.indices.numpy(), lists], axis=1),
                targets=queries.targets[rows],
                is_known=targets[rows] != NO_INDEX,
                is_finite=queries.vectors[rows].isfinite().all(dim=1).cpu().numpy(),
                weights=queries.weights[rows],
                groups=None if queries.groups is None else queries.groups[rows],
            )

    def _most_popular(
        self, targets: np.ndarray, lengths: np.ndarray, seen: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the baseline's ranks [rows] of the targets that have one, and its lists."""
        rows = len(targets)
        items = len(self._keys)
        k = max(self._cutoffs)
        pairs = np.repeat(np.arange(rows), lengths) * items + self._popularity_ranks[seen]
        pairs = np.sort(pairs[seen != NO_INDEX])  # `np.unique` hashes, which takes 40 times as long
        owners, skipped = np.divmod(pairs[np.diff(pairs, prepend=NO_INDEX) > 0], items)
        ranks = self._popularity_ranks[targets]
        ranks -= np.bincount(owners[skipped < ranks[owners]], minlength=rows)
        # A seen item with n unseen ones before it moves the list on by one from place n.
        places = skipped - (np.arange(len(owners)) - owners.searchsorted(owners))
        moves = np.bincount((owners * k + places)[places < k], minlength=rows * k)
        listed = np.arange(k) + moves.reshape(rows, k).cumsum(axis=1)
        return ranks, np.where(
            listed < items, self._by_popularity.take(listed, mode="clip"), NO_INDEX
        )


def _joined(chunks: Sequence[EvaluationQueries]) -> EvaluationQueries:
    vectors, *arrays = zip(*chunks, strict=True)
    joined = (None if x[0] is None else np.concatenate(x) for x in arrays)
    return EvaluationQueries._make([torch.cat(vectors), *joined])
