"""What the ids of keyed tables have done in some batches, and the metrics that follow from it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from torch import Tensor

from trainer.core.schema import Schema
from trainer.ops.keys.interface import HEADER, ROWS, USED


class KeyCounts(NamedTuple):
    """What the host learns of one batch's admission."""

    headers: Tensor  # [own shards, HEADER]: of their vocabularies, after it
    supplies: Tensor  # [stores, 4]: their states, likewise
    unknown: Tensor  # [features]: how many ids up to each one's last had no row
    is_new: Tensor  # [ids], uint8: 1 for one occurrence in the global batch of each admitted id


@dataclass
class IdCounts:
    """The counts of several workers or scorers add up with `+`."""

    # By table:
    rows: Counter[str] = field(default_factory=Counter)  # after the last batch
    counted: Counter[str] = field(default_factory=Counter)  # ids without a row, likewise
    admitted: Counter[str] = field(default_factory=Counter)
    evicted: Counter[str] = field(default_factory=Counter)
    # By feature:
    ids: Counter[str] = field(default_factory=Counter)
    unknown: Counter[str] = field(default_factory=Counter)

    def __add__(self, other: "IdCounts") -> "IdCounts":
        total = IdCounts()
        for name, counter in vars(total).items():
            counter.update(getattr(self, name))
            counter.update(getattr(other, name))
        return total

    def unknown_shares(self) -> dict[str, float | None]:
        """Return the share of each feature's ids that had no row, or None if it had no ids."""
        return {name: self.unknown[name] / ids if ids else None for name, ids in self.ids.items()}

    def table_metrics(self, table_of: dict[str, str]) -> dict[str, float | None]:
        """Return each table's metrics under `TABLE/`, given the table of each feature."""
        ids = Counter[str]()
        unknown = Counter[str]()
        for feature, count in self.ids.items():
            ids[table_of[feature]] += count
            unknown[table_of[feature]] += self.unknown[feature]
        metrics: dict[str, float | None] = {}
        for name, count in ids.items():
            metrics[f"{name}/rows"] = self.rows[name]
            metrics[f"{name}/admitted"] = self.admitted[name]
            metrics[f"{name}/evicted"] = self.evicted[name]
            metrics[f"{name}/unknown_share"] = unknown[name] / count if count else None
        return metrics


class IdTally:
    """Adds up one worker's batches as arrays, which is all that a fast step has time for."""

    def __init__(self, schema: Schema, rows: Mapping[str, int]) -> None:
        """`rows` has those of the worker's shards at the start, in their order and by table."""
        self._features = {
            name: n
            for n, (name, feature) in enumerate(schema.features.items())
            if schema.tables[feature.table].is_keyed
        }
        self._tables = list(rows)
        self._rows = self._rows_before = np.array([*rows.values()], np.int64)
        self._headers = np.zeros((len(rows), HEADER), np.int64)
        self._evicted = np.zeros_like(self._rows)
        self._ids = np.zeros(len(schema.features), np.int64)
        self._unknown = np.zeros_like(self._ids)

    def add(self, ids: Tensor, counts: KeyCounts, evicted: Sequence[int] = ()) -> None:
        """Take a batch's `ids` [features], and the rows that each shard then lost, if any did."""
        self._ids += ids.numpy()[: len(self._ids)]  # no table has those that are only carried
        self._unknown += counts.unknown.numpy()
        self._headers = counts.headers.numpy().copy()
        self._rows = self._headers[:, ROWS].copy()
        if evicted:
            self._rows -= evicted
            self._evicted += evicted

    def take(self) -> IdCounts:
        """Return the counts of the batches since the last call."""

        def by_table(values: np.ndarray) -> Counter[str]:
            return Counter(dict(zip(self._tables, values.tolist(), strict=True)))

        def by_feature(values: np.ndarray) -> Counter[str]:
            return Counter({name: int(values[n]) for name, n in self._features.items()})

        counts = IdCounts(
            rows=by_table(self._rows),
            counted=by_table(self._headers[:, USED] - self._headers[:, ROWS]),
            admitted=by_table(self._rows - self._rows_before + self._evicted),
            evicted=by_table(self._evicted),
            ids=by_feature(self._ids),
            unknown=by_feature(np.diff(self._unknown, prepend=0)),
        )
        self._rows_before = self._rows
        for total in (self._evicted, self._ids, self._unknown):
            total[:] = 0
        return counts
