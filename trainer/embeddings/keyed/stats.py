"""What the ids of keyed tables have done in some batches, and the metrics that follow from it."""

from collections import Counter
from dataclasses import dataclass, field

from trainer.pipeline.work import Tensorless


@dataclass
class IdCounts(Tensorless):
    """The counts of several workers or scorers add up with `+`."""

    # By table:
    rows: Counter[str] = field(default_factory=Counter)  # after the last batch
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

    def extend(self, later: "IdCounts") -> None:
        """Add the same worker's next batch."""
        self.rows.clear()
        for name, counter in vars(self).items():
            counter.update(getattr(later, name))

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
