"""Statistical tests of whether, and how, a data set's rows are ordered.

Each asks for an effect that is both beyond chance and large enough to matter. Every array is
[probes, rows of each], as in `Probes`.
"""

from collections.abc import Iterator

import numpy as np

from trainer.data.preparation.probes import Probes

SIGMAS = 6
RUN_ROWS = 512  # the rows whose mean is compared with that of others
# The share of a column's variance that may lie between runs. For a label, half of it is about what
# a model can lose in log loss by following the runs.
MAX_CORRELATION = 0.002
MAX_EXTRA_REPEATS = 0.02  # of a probe's distinct ids


def ordered_by(probes: Probes) -> str | None:
    """Return a column that shows the rows not to be mixed, or None if they seem to be."""
    return next(_ordered_columns(probes), None)


def _ordered_columns(probes: Probes) -> Iterator[str]:
    for name, labels in probes.labels.items():
        # If the probes have one class, the other must lie somewhere by itself.
        if is_constant(labels) or _varies_between_runs(labels):
            yield name
    for name, ids in probes.ids.items():
        if is_clustered(ids):
            yield name
    for name, values in probes.dense.items():
        missing = np.isnan(values)
        middle = 0 if missing.all() else np.quantile(values[~missing], 0.5, method="lower")
        if any(map(_varies_between_runs, (missing, values > middle, values < middle))):
            yield name


def is_constant(values: np.ndarray) -> bool:
    return bool((values == values.flat[0]).all())


def is_clustered(ids: np.ndarray) -> bool:
    """Return whether the rows of an id lie nearer to each other than they would by chance."""
    return _repeats_nearby(ids) or _varies_between_runs(ids % 2)


def is_sorted_by_class(labels: np.ndarray) -> bool:
    """Return whether the label changes from row to row far less often than if they were mixed."""
    if_mixed = 2 * float(labels.sum()) * (1 - float(labels.mean()))
    return 0 < _changes(labels) < if_mixed / 10


def _varies_between_runs(values: np.ndarray) -> bool:
    """An analysis of variance, of values that are 0 or 1."""
    runs = values.ravel()[: values.size // RUN_ROWS * RUN_ROWS].reshape(-1, RUN_ROWS)
    if len(runs) < 2 or is_constant(runs):
        return False
    ratio = RUN_ROWS * runs.mean(axis=1).var(ddof=1) / runs.var()
    rare = runs.size * min(runs.mean(), 1 - runs.mean())
    deviation = np.sqrt(2 / (len(runs) - 1) + 1 / rare)
    return bool(ratio - 1 > max(RUN_ROWS * MAX_CORRELATION, SIGMAS * deviation))


def _repeats_nearby(ids: np.ndarray) -> bool:
    """Return whether the probes have fewer distinct ids than their rows dealt out anew would."""
    dealt = ids.reshape(ids.shape[::-1]).T
    found, expected = (_changes(np.sort(x, axis=1)) for x in (ids, dealt))
    deviation = np.sqrt(min(expected, ids.size - found) + 1)
    return bool(expected - found > max(MAX_EXTRA_REPEATS * expected, SIGMAS * deviation))


def _changes(values: np.ndarray) -> int:
    """Count the rows that differ from the one before."""
    return int(np.count_nonzero(np.diff(values.ravel())))
