"""Collates records into `Batch` tensors, on threads that work ahead of the consumer.

Training, evaluation and scoring all get their batches from `collate_ahead`.
"""

from collections.abc import Iterable, Iterator
from functools import partial

from trainer.data.batch import Batch
from trainer.data.loader.prefetch import cores, prefetch
from trainer.data.records.collation import Collator
from trainer.data.records.records import Records

MAX_THREADS = 6


def collate_ahead(batches: Iterable[Records], collator: Collator, min_size: int) -> Iterator[Batch]:
    """Yield a `Batch` for each of `batches` in order, padded if it has fewer than `min_size`."""
    calls = (partial(collator, records, max(len(records), min_size)) for records in batches)
    return prefetch(calls, "collate", cores(MAX_THREADS))
