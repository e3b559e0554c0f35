"""Counts how often training predicts each item of a `Catalogue`, for log q and the baseline."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from trainer.core.errors import UserError
from trainer.core.hashing import find_keys
from trainer.data.catalogue import Catalogue
from trainer.data.config import DataSpec
from trainer.data.dataset import Dataset
from trainer.data.discovery.items import LEAST_MERGED
from trainer.data.jobs import Runner
from trainer.data.loader.sampler import cut
from trainer.data.transforms.encoder import Encoder

COUNTING_JOBS = 16
LEAST_JOB_ROWS = 2**20

# Distinct int64 values [n], and how often each has come [n].
Counts = tuple[np.ndarray, np.ndarray]


def counted(catalogue: Catalogue, spec: DataSpec, train: Dataset, run: Runner) -> Catalogue:
    """Return the catalogue with the counts of the rows that are trained on."""
    assert spec.retrieval
    labels, in_histories = item_counts(spec, train, run)
    as_label = counts_of(catalogue.keys, labels)
    if not as_label.any():
        raise UserError(
            f"tasks.{spec.retrieval.label}.items: no label of the training files is among them. "
            "Write the ids alike in both."
        )
    return catalogue.with_counts(as_label, as_label + counts_of(catalogue.keys, in_histories))


def item_counts(spec: DataSpec, train: Dataset, run: Runner) -> tuple[Counts, Counts]:
    """Count the keys of all labels, and those of the history."""
    parts = min(-(-train.rows // LEAST_JOB_ROWS), COUNTING_JOBS)
    jobs = [partial(_count, spec, train, cut(train.rows, parts, n)) for n in range(parts)]
    labels, in_histories = map(_added_up, zip(*run(jobs), strict=True))
    return labels, in_histories


def _count(spec: DataSpec, train: Dataset, rows: range, threaded: bool) -> tuple[Counts, Counts]:
    """Count the keys of the labels in some rows, and those of the history."""
    assert spec.retrieval
    whole = Encoder.of(spec)
    carried = tuple(x for x in whole.carried if x.role in ("target", "history"))
    history = spec.retrieval.history
    features = () if carried[1:] else tuple(x for x in whole.features if x[0] == history)
    encoder = Encoder((), (), features, derivation=whole.derivation, carried=carried)
    none = np.zeros(0, np.int64), np.zeros(0, np.int64)
    labels, in_histories = [none], [none]
    for samples in train.read(encoder, rows.start, rows.stop, threaded):
        _tally(labels, samples[f"bags{encoder.index_of('target')}"])
        if history:
            _tally(in_histories, samples[f"bags{encoder.index_of('history') or 0}"])
    return _added_up(labels), _added_up(in_histories)


def _tally(parts: list[Counts], bags: pa.LargeListArray) -> None:
    parts.append(np.unique(bags.flatten().to_numpy(), return_counts=True))
    if sum(len(values) for values, _ in parts[1:]) > max(LEAST_MERGED, len(parts[0][0])):
        parts[:] = [_added_up(parts)]


def _added_up(parts: Sequence[Counts]) -> Counts:
    values, counts = map(np.concatenate, zip(*parts, strict=True))
    distinct, inverse = np.unique(values, return_inverse=True)
    return distinct, np.bincount(inverse, counts, len(distinct)).astype(np.int64)


def counts_of(wanted: np.ndarray, found: Counts) -> np.ndarray:
    """Return how often each of the `wanted` keys was found."""
    values, counts = found
    return np.asarray(np.append(counts, 0)[find_keys(values, wanted)])  # an index of -1 gets the 0
