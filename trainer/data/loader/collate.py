"""Collates records into `Batch` tensors, on threads that work ahead of the consumer.

Training, evaluation and scoring all get their batches from `collate_ahead`.
"""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import chain
from typing import NamedTuple

from trainer.data.batch import Batch
from trainer.data.loader.negatives import Negatives
from trainer.data.loader.prefetch import Call, cores, prefetch
from trainer.data.loader.windows import COLLATED_BYTES, MAX_COLLATED_BATCHES, MAX_COLLATING_THREADS
from trainer.data.records.collation import Collator
from trainer.data.records.records import Records


class Uncollated(NamedTuple):
    """The samples of some batches, one batch after another."""

    records: Records
    counts: list[int]  # of each batch's samples
    first_step: int = 0  # that of the first batch, counted from 0 over all epochs

    def merged(self, batches: int) -> "Uncollated":
        """Return the same samples, with so many batches in each."""
        starts = range(0, len(self.counts), batches)
        return self._replace(counts=[sum(self.counts[n : n + batches]) for n in starts])


def collate_ahead(
    samples: Iterable[Uncollated],
    collator: Collator,
    min_size: int,
    negatives: Negatives | None = None,
) -> Iterator[Batch]:
    """Yield each batch in order, padded if it has fewer samples than `min_size`."""

    def calls() -> Iterator[Call[list[Batch]]]:
        for records, counts, step in samples:
            fitting = COLLATED_BYTES * len(counts) // max(records.bytes(), 1)
            at_once = min(max(fitting, 1), MAX_COLLATED_BATCHES)
            for first in range(0, len(counts), at_once):
                some = counts[first : first + at_once]
                if negatives:
                    yield partial(negatives.collate, records[: sum(some)], some, step + first)
                else:
                    yield partial(collator, records[: sum(some)], some, min_size)
                records = records[sum(some) :]

    return chain.from_iterable(prefetch(calls(), "collate", cores(MAX_COLLATING_THREADS)))
