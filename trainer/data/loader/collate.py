"""Collates encoded samples into `Batch` tensors, on threads that work ahead of the consumer.

Training, evaluation and scoring all get their batches from `collate_ahead`.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial

import pyarrow as pa

from trainer.data.batch import Batch, pack
from trainer.data.loader.prefetch import prefetch
from trainer.data.transforms.normalize import Scaling


def collate_ahead(
    batches: Iterable[Sequence[pa.RecordBatch]],
    min_size: int,
    scaling: Scaling | None,
    pinned: bool,
) -> Iterator[Batch]:
    """Yield a `Batch` for each of `batches` in order, while threads collate the next few.

    A batch's samples come in one or more parts, and are padded if they are fewer than `min_size`.
    With `pinned`, the tensors are in page-locked memory, ready for an asynchronous copy to the GPU.
    """

    def collate_parts(parts: Sequence[pa.RecordBatch]) -> Batch:
        samples = parts[0] if len(parts) == 1 else pa.concat_batches(parts)
        return pack(samples, max(len(samples), min_size), scaling, pinned)

    return prefetch((partial(collate_parts, parts) for parts in batches), "collate")
