"""An evaluation's metrics for each value of some columns, and for known against unknown ids.

Each slice has a `Report` of its own, so slices add up over batches and scorers as the whole does.
Their memory does not grow with the rows: they are few, they share a budget for AUC's histograms,
and they have no metric by groups and no coverage.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any
from unicodedata import normalize

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.checkpoint.reader import CheckpointReader
from trainer.core.errors import UserError
from trainer.core.sections.tasks import POPULARITY, class_name
from trainer.data.batch import Batch
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.values import fold
from trainer.inference.scorer import Scorer
from trainer.monitoring.meter import Report
from trainer.tasks.binary import BinaryMetricState
from trainer.tasks.head import MetricState, Scored, joined

MAX_SLICES = 1000  # of one column
# The bins of AUC's histograms that a column's slices share, as do all slices by ids.
SHARED_BINS = 2**23
# The logits, and the numbers and words of slices, that collect before they are measured.
MAX_PENDING_VALUES = 2**22

MISSING = ""  # the value of a row that has none
# A row's ids of one feature: the model has a trained row for all, lacks one, or there are none.
ID_SLICES = ("known", "unknown", "missing")

# Retrieval's metrics that need a group's other rows, or the lists themselves.
_NOT_OF_SLICES = ("recall@", "coverage@")

Reports = dict[str, Report]  # by the slice's name


@dataclass(frozen=True)
class Slicing:
    """What an evaluation is sliced by: each feature's ids, and its encoder's columns `by`."""

    key: str  # the flag or argument that has named the columns, for messages
    ids: frozenset[str]  # the columns of features, which may have too many values to list
    boundaries: dict[str, list[float]]  # of each feature that is sliced by its buckets

    def name(self, column: str, value: str) -> str:
        """Return a slice's name: its value or, for a bucket's index, the interval of numbers."""
        if column not in self.boundaries or value == MISSING:
            return value
        ends = ["-inf", *map(class_name, self.boundaries[column]), "inf"]
        return f"({ends[int(value)]}, {ends[int(value) + 1]}]"


@dataclass(frozen=True)
class Slices:
    """The reports on some samples' slices. They add up with `+`."""

    slicing: Slicing
    columns: dict[str, Reports | None]  # None for a column of ids with too many values
    ids: dict[str, Reports]  # by feature

    def __add__(self, other: "Slices") -> "Slices":
        columns: dict[str, Reports | None] = {}
        for name, mine in self.columns.items():
            theirs = other.columns[name]
            if mine is None or theirs is None or _is_too_many(mine | theirs, name, self.slicing):
                columns[name] = None
            else:
                columns[name] = _added(mine, theirs, len(mine | theirs))
        count = len(ID_SLICES) * len(self.ids)
        ids = {name: _added(mine, other.ids[name], count) for name, mine in self.ids.items()}
        return Slices(self.slicing, columns, ids)

    def metrics(self, labels: Sequence[str]) -> dict[str, Any]:
        """Return `slices`, by column and value, and `ids`, by feature and one of `ID_SLICES`."""

        def measured(reports: Reports, names: Iterable[str]) -> dict[str, Any]:
            return {x: _of_slice(reports[x].metrics(labels)) for x in names if x in reports}

        def by_value(column: str, reports: Reports) -> dict[str, Any]:
            found = measured(reports, _in_order(reports))
            return {self.slicing.name(column, value): of for value, of in found.items()}

        return {
            "slices": {
                column: None if reports is None else by_value(column, reports)
                for column, reports in self.columns.items()
            },
            "ids": {name: measured(reports, ID_SLICES) for name, reports in self.ids.items()},
        }


def slicing_by(
    names: Sequence[str], key: str, saved: CheckpointReader, encoder: Encoder
) -> tuple[Slicing | None, Encoder]:
    """Return the slicing by these columns or features, and the encoder that also reads them.

    A feature stands for its column or, if it has buckets, for those.
    """
    if not names:
        return None, encoder
    features = saved.config.features
    boundaries = {name: x.boundaries for name, x in features.items() if x.boundaries}
    column_of = {fold(n): n if n in boundaries else x.column_or(n) for n, x in features.items()}
    columns = dict.fromkeys(column_of.get(fold(name), name) for name in names)
    ids = frozenset(name for name in columns if fold(name) in map(fold, column_of.values()))
    slicing = Slicing(key, ids, boundaries)
    return slicing, replace(encoder, by=tuple((name, key) for name in columns))


class SliceMeter:
    """Collects a scorer's finished batches, and has `measure` report on each slice of them."""

    def __init__(
        self,
        slicing: Slicing,
        columns: Sequence[str],
        scorer: Scorer,
        measure: Callable[[Scored], Report],
    ) -> None:
        self._scorer = scorer
        self._measure = measure
        self._features = scorer.saved.config.features
        self._slices = Slices(slicing, {x: {} for x in columns}, {x: {} for x in self._features})
        self._pending: list[tuple[Scored, np.ndarray, Sequence[pa.Array]]] = []
        self._pending_values = 0

    def add(self, batch: Batch, scored: Scored, columns: Sequence[pa.Array]) -> None:
        """Take a batch whose keys have become rows, its samples, and their columns to slice by."""
        ids = np.stack(list(self._id_slices(batch)))[:, : batch.real]
        self._pending.append((scored._replace(groups=None), ids, columns))
        self._pending_values += scored.logits.size + ids.size + sum(x.nbytes // 8 for x in columns)
        if self._pending_values >= MAX_PENDING_VALUES:
            self._flush()

    def slices(self) -> Slices:
        self._flush()
        return self._slices

    def _id_slices(self, batch: Batch) -> Iterator[np.ndarray]:
        """Yield for each feature its samples' indices into `ID_SLICES`: [batch]."""
        config = self._scorer.saved.config
        by_feature = np.split(batch.array("ids"), batch.counts.numpy().cumsum())
        bags = zip(self._features.values(), by_feature, batch.array("lengths"), strict=False)
        for feature, rows, lengths in bags:
            if config.tables[feature.table].is_keyed:
                is_unknown = rows == 0
            else:
                trained = self._scorer.trained_rows(feature.table)
                is_unknown = trained.searchsorted(rows) == trained.searchsorted(rows, "right")
            slices = np.where(lengths, np.int8(0), np.int8(2))
            slices[np.arange(len(lengths)).repeat(lengths)[is_unknown]] = 1
            yield slices

    def _flush(self) -> None:
        if not self._pending:
            return
        parts, ids, kept = zip(*self._pending, strict=True)
        self._pending = []
        self._pending_values = 0
        scored = joined(parts)
        slicing = self._slices.slicing
        columns: dict[str, Reports | None] = dict.fromkeys(self._slices.columns)
        for name, chunks in zip(columns, zip(*kept, strict=True), strict=True):
            if self._slices.columns[name] is not None:
                values, numbers, samples = _members(pa.concat_arrays(chunks))
                if not _is_too_many(values, name, slicing):
                    members = np.split(samples, np.bincount(numbers).cumsum())
                    columns[name] = self._reports(scored, zip(values, members, strict=False))
        by_ids = {
            name: self._reports(
                scored, ((x, np.flatnonzero(of == n)) for n, x in enumerate(ID_SLICES))
            )
            for name, of in zip(self._features, np.concatenate(ids, axis=1), strict=True)
        }
        self._slices += Slices(slicing, columns, by_ids)

    def _reports(self, scored: Scored, members: Iterable[tuple[str, np.ndarray]]) -> Reports:
        """Return the report on each slice that has samples, given its name and their indices."""
        return {name: self._measure(scored.rows(rows)) for name, rows in members if len(rows)}


def _of_slice(metrics: dict[str, Any]) -> dict[str, Any]:
    own = {key: value for key, value in metrics.items() if not key.startswith(_NOT_OF_SLICES)}
    return own | ({POPULARITY: _of_slice(own[POPULARITY])} if POPULARITY in own else {})


def _members(lists: pa.LargeListArray) -> tuple[dict[str, int], np.ndarray, np.ndarray]:
    """Number the lists' distinct values. Return them, and each pair of a number and a sample.

    A value has one spelling, be it stored as text or as a number. An empty list has `MISSING`.
    """
    lists = pc.if_else(pc.equal(lists.value_lengths(), 0), pa.scalar([MISSING], lists.type), lists)
    encoded = lists.flatten().dictionary_encode()
    spellings = (class_name(normalize("NFC", x)) for x in encoded.dictionary.to_pylist())
    values: dict[str, int] = {}
    numbers = [values.setdefault(x, len(values)) for x in spellings]
    samples = lists.value_parent_indices().to_numpy()
    # A list may have a value twice.
    pairs = np.unique(np.array(numbers)[encoded.indices.to_numpy()] * len(lists) + samples)
    return values, *np.divmod(pairs, len(lists))


def _is_too_many(values: Mapping[str, object], column: str, slicing: Slicing) -> bool:
    """Return whether a column of ids has too many values to list, and refuse any other that has."""
    if len(values) > MAX_SLICES and column not in slicing.ids:
        raise UserError(
            f"{slicing.key}: {column!r} has more than {MAX_SLICES:,} values. Slice by a coarser "
            "column."
        )
    return len(values) > MAX_SLICES


def _added(first: Reports, second: Reports, sharing: int) -> Reports:
    """Add up the slices' reports, each with the bins that it gets as one of `sharing`.

    More slices only ever lower that, so the outcome does not depend on the order of the sums.
    """
    total = first | {name: first[name] + x if name in first else x for name, x in second.items()}
    bins = SHARED_BINS // max(sharing, 1)

    def bounded(state: MetricState) -> MetricState:
        if isinstance(state, BinaryMetricState):
            return replace(state, auc=state.auc.within(bins))
        return state

    return {
        name: replace(report, metric_states=list(map(bounded, report.metric_states)))
        for name, report in total.items()
    }


def _in_order(values: Iterable[str]) -> list[str]:
    """Sort the values as numbers if all are, and else as text. `MISSING` comes last."""
    texts = sorted(set(values) - {MISSING})
    try:
        return [*sorted(texts, key=float), MISSING]
    except ValueError:
        return [*texts, MISSING]
