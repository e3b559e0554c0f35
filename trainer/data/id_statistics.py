"""What the planner knows of the data: how many ids a sample has, and how often they repeat."""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from trainer.data.preparation.probes import mean_lengths
from trainer.data.transforms.encoder import Encoder


class Repeats(NamedTuple):
    """How one table's ids repeat in some samples."""

    ids: int
    distinct: int  # the rows that they look up
    once: int  # those of the rows that are looked up only once
    hottest_row: int = 0  # the row, or a keyed table's key, that is looked up most often
    hottest_ids: int = 0  # how often that is


@dataclass(frozen=True)
class IdStatistics:
    """Measured on the first training rows. A table without `repeats` has uniformly random ids."""

    bag_lengths: dict[str, float]  # each feature's mean number of ids
    repeats: dict[str, Repeats] = field(default_factory=dict)  # by table
    text_bytes: float = 0  # that keyed text ids and `Carried` lists add to a mean record
    held: dict[str, int] = field(default_factory=dict)  # the rows that each keyed table has by now
    counted: dict[str, int] = field(default_factory=dict)  # and its ids without a row

    @classmethod
    def measure(cls, encoder: Encoder, samples: pa.RecordBatch) -> Self:
        """`samples` come from the `encoder`."""
        by_table = defaultdict(list)
        for n, (_, feature, _) in enumerate(encoder.features):
            by_table[feature.table].append(samples[f"bags{n}"].flatten().to_numpy())
        repeats = {}
        for table, ids in by_table.items():
            rows, counts = np.unique(np.concatenate(ids), return_counts=True)
            if len(counts):
                repeats[table] = Repeats(
                    ids=int(counts.sum()),
                    distinct=len(counts),
                    once=int(np.sum(counts == 1)),
                    hottest_row=int(rows[counts.argmax()]),
                    hottest_ids=int(counts.max()),
                )
        return cls(mean_lengths(encoder, samples), repeats)

    def distinct(self, table: str, rows: int, ids: float) -> float:
        """Estimate how many of a table's `rows` are looked up by so many `ids`.

        Distinct values grow as a power of the number of ids (Heaps' law), and fall on the rows at
        random. The power makes the curve's slope at the sample equal to the share of ids that were
        seen once, which is the chance that the next id is new (Good and Turing).
        """
        values = ids
        if seen := self.repeats.get(table):
            if seen.distinct >= rows:
                return min(ids, rows)
            filled = seen.distinct / rows
            seen_values = -rows * math.log1p(-filled)  # as many as fill that share of the rows
            power = min(seen.once / (seen_values * (1 - filled)), 1)
            values = min(seen_values * (ids / seen.ids) ** power, ids)
        return -rows * math.expm1(-values / rows)
