"""The metrics of retrieval, for the model and for the popularity baseline, from exact ranks."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import numpy as np

from trainer.core.hashing import NO_GROUP, NO_INDEX
from trainer.core.sections.tasks import POPULARITY
from trainer.runtime.comm import Communicator
from trainer.tasks.calibration import Curve
from trainer.tasks.grouped import whole_groups
from trainer.tasks.head import COIN_FLIP, Scored, joined

RANKERS = 2  # the model, and then the popularity baseline


class Ranked(NamedTuple):
    """What each of the `RANKERS` made of some rows."""

    ranks: np.ndarray  # [rows, rankers], the target's place from 0, or `NO_INDEX`
    lists: np.ndarray  # [rows, rankers, largest cutoff], catalogue indices or `NO_INDEX`
    targets: np.ndarray  # [rows], keys
    is_known: np.ndarray  # [rows], whether the catalogue has the target
    is_finite: np.ndarray  # [rows], whether the query's vector is
    weights: np.ndarray  # [rows]
    groups: np.ndarray | None  # [rows]

    @classmethod
    def empty(cls, grouped: bool) -> Self:
        ranks = np.zeros((0, RANKERS), np.int64)
        keys = ranks[:, 0]
        flags = np.zeros(0, bool)
        groups = keys if grouped else None
        return cls(ranks, ranks[:, :, None], keys, flags, flags, np.zeros(0), groups)

    def rows(self, index: np.ndarray | slice) -> "Ranked":
        """Return the rows that an index, a mask or a slice picks."""
        return Ranked._make(None if x is None else x[index] for x in self)


@dataclass(frozen=True)
class RetrievalMetricState:
    """The `MetricState` of a retrieval task in an evaluation. Rows of weight 0 count in no metric.

    A group's rows may be anywhere, so their ranks are kept until the state is `settled`.
    """

    cutoffs: tuple[int, ...]
    items: int
    rows: int
    is_finite: bool
    # These are weighted sums.
    weight: float
    unknown: float  # of the targets that the catalogue lacks
    seen: float  # of those that are among their row's seen items
    hits: np.ndarray  # [rankers, cutoffs]
    gains: np.ndarray  # [rankers, cutoffs], discounted
    reciprocals: np.ndarray  # [rankers]
    recalls: np.ndarray  # [rankers, cutoffs], over the settled groups
    group_weight: float  # of those groups
    listed: np.ndarray  # [rankers, cutoffs, items / 8], a bit for each item that is in some list
    parts: tuple[Scored, ...]  # with the ranks as logits and the targets as labels

    loss = 0.0  # an evaluation draws no negatives

    @classmethod
    def of(cls, ranked: Ranked, cutoffs: tuple[int, ...], items: int) -> Self:
        counted = ranked.rows(ranked.weights > 0)
        ranks = counted.ranks
        weights = counted.weights.astype(np.float64)
        found = _found(ranks, cutoffs)
        places = np.where(ranks == NO_INDEX, np.inf, ranks + 1)
        hits = np.einsum("n,nrk->rk", weights, found)
        listed = np.zeros((RANKERS, len(cutoffs), -(-items // 8)), np.uint8)
        for ranker, n in np.ndindex(RANKERS, len(cutoffs)):
            indices = counted.lists[:, ranker, : cutoffs[n]]
            is_listed = np.zeros(items + 1, bool)  # `NO_INDEX` is the last
            is_listed[indices] = True
            listed[ranker, n] = np.packbits(is_listed[:-1])
        by_row = ranked.groups is None  # each row is then a group, with one target
        return cls(
            cutoffs=cutoffs,
            items=items,
            rows=len(ranked.ranks),
            is_finite=bool(ranked.is_finite.all()),
            weight=float(weights.sum()),
            unknown=float(weights[~counted.is_known].sum()),
            seen=float(weights[counted.is_known & (ranks[:, 0] == NO_INDEX)].sum()),
            hits=hits,
            gains=np.einsum("nr,nrk->rk", weights[:, None] / np.log2(places + 1), found),
            reciprocals=(weights[:, None] / places).sum(axis=0),
            recalls=hits * by_row,
            group_weight=float(weights.sum()) * by_row,
            listed=listed,
            parts=() if by_row else (Scored(ranks, counted.targets, weights, counted.groups),),
        )

    @property
    def watched_loss(self) -> float:
        return self.weight * COIN_FLIP

    def __add__(self, other: "RetrievalMetricState") -> "RetrievalMetricState":
        return RetrievalMetricState(
            cutoffs=self.cutoffs,
            items=self.items,
            rows=self.rows + other.rows,
            is_finite=self.is_finite and other.is_finite,
            weight=self.weight + other.weight,
            unknown=self.unknown + other.unknown,
            seen=self.seen + other.seen,
            hits=self.hits + other.hits,
            gains=self.gains + other.gains,
            reciprocals=self.reciprocals + other.reciprocals,
            recalls=self.recalls + other.recalls,
            group_weight=self.group_weight + other.group_weight,
            listed=self.listed | other.listed,
            parts=self.parts + other.parts,
        )

    def settled(self, comm: Communicator) -> "RetrievalMetricState":
        return self._summed(whole_groups(joined(self.parts), comm)) if self.parts else self

    def metrics(self) -> dict[str, Any]:
        """Return the model's metrics, with the baseline's under `popularity`."""
        total = self._summed(joined(self.parts)) if self.parts else self
        return total._metrics_of(0) | {
            "target_seen_share": _mean(self.seen, self.weight),
            "target_unknown_share": _mean(self.unknown, self.weight),
            "rows": self.rows,
            POPULARITY: total._metrics_of(1),
        }

    def calibration_curve(self) -> Curve:
        return []

    def _metrics_of(self, ranker: int) -> dict[str, Any]:
        metrics: dict[str, Any] = {}
        for n, k in enumerate(self.cutoffs):
            covered = np.bitwise_count(self.listed[ranker, n]).sum()
            metrics |= {
                f"hr@{k}": _mean(self.hits[ranker, n], self.weight),
                f"ndcg@{k}": _mean(self.gains[ranker, n], self.weight),
                f"recall@{k}": _mean(self.recalls[ranker, n], self.group_weight),
                f"coverage@{k}": _mean(covered, self.items if self.weight else 0),
            }
        return metrics | {"mrr": _mean(self.reciprocals[ranker], self.weight)}

    def _summed(self, rows: Scored) -> "RetrievalMetricState":
        """Return the settled state, with these rows for `parts`. Their groups must be whole.

        A target is found if it is in the list of any of the group's rows that have it. A group
        weighs the mean of its rows' weights.
        """
        assert rows.groups is not None
        order = np.lexsort((rows.labels, rows.groups))
        ranks, targets, weights, groups = rows.rows(order[rows.groups[order] != NO_GROUP])
        assert weights is not None and groups is not None
        if not len(groups):
            return replace(self, parts=())
        is_new_group = np.r_[True, groups[1:] != groups[:-1]]
        target_starts = np.flatnonzero(is_new_group | np.r_[True, targets[1:] != targets[:-1]])
        found = np.logical_or.reduceat(_found(ranks, self.cutoffs), target_starts)
        group_of = is_new_group.cumsum() - 1
        group_weights = np.bincount(group_of, weights) / np.bincount(group_of)
        owners = group_of[target_starts]
        shares = (group_weights / np.bincount(owners))[owners]
        return replace(
            self,
            recalls=self.recalls + np.einsum("n,nrk->rk", shares, found),
            group_weight=self.group_weight + float(group_weights.sum()),
            parts=(),
        )


def _found(ranks: np.ndarray, cutoffs: tuple[int, ...]) -> np.ndarray:
    """Return [rows, rankers, cutoffs]: whether the target is in a list of that length."""
    return np.asarray((ranks != NO_INDEX)[:, :, None] & (ranks[:, :, None] < np.array(cutoffs)))


def _mean(total: Any, weight: float) -> float | None:
    return float(total / weight) if weight else None
