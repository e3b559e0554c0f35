"""Adds a retrieval task's negatives to each batch, as further rows that have only an item.

    a worker's batch   its samples | blank rows | its share of the negatives | blank rows

So the tables look them up, and train them, as they do any row, in every tier and sharding. Which
items a step draws depends only on the seed and the step, and the workers split them up.

Every row's item may serve as a negative for all samples of the global batch. In place of a label,
a row has its **log q**: the logarithm of how often a step is expected to offer that item, or
infinity if the row offers none.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from trainer.core.hashing import NO_INDEX
from trainer.core.sections.train import local_batch_size
from trainer.data.batch import Batch
from trainer.data.catalogue import Catalogue
from trainer.data.config import DataSpec
from trainer.data.loader.sampler import cut, random_words
from trainer.data.records.collation import Collator
from trainer.data.records.records import Records
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.towers import blank_sample, item_encoder

_STREAM = 0x6E6567  # keeps these random numbers apart from the sampler's
ENCODED_ITEMS = 2**16  # at once. A catalogue of no more is encoded only once.


def drawn(items: int, count: int, seed: int, step: int, wanted: range) -> np.ndarray:
    """Return some of a step's `count` negatives, as indices into a catalogue of so many `items`.

    The catalogue is turned by a random offset and cut into `count` stretches, of which each gives
    one item. So none comes twice, and all are equally likely. With `count` at `items`, all come.
    """
    strata = np.arange(wanted.start, wanted.stop)
    starts = strata * items // count
    sizes = (strata + 1) * items // count - starts
    words = (random_words(np.append(strata, count), _STREAM, seed, step) >> 1).astype(np.int64)
    return np.asarray((starts + words[:-1] % sizes + words[-1] % items) % items)


class Negatives:
    """Collates a worker's batches with their negatives. In an evaluation, those rows are blank."""

    def __init__(
        self,
        spec: DataSpec,
        catalogue: Catalogue,
        collator: Collator,
        rank: int,
        workers: int,
        training_rows: int | None,
    ) -> None:
        """`training_rows` is None for an evaluation."""
        assert spec.retrieval
        task = spec.retrieval.task
        self.catalogue = catalogue
        self._collator = collator
        self._encoder = encoder = item_encoder(Encoder.of(spec), spec.retrieval)
        self._target = encoder.index_of("target") or 0
        self._seed = spec.seed
        self._has_log_q = task.logq
        self._samples = local_batch_size(spec.batch_size, workers)
        self._rows = self._samples + local_batch_size(task.negatives, workers)
        self.room = self._rows // self._samples  # for so many batches' samples, if none are drawn
        self._count = min(task.negatives, len(catalogue)) if training_rows else 0
        self._share = cut(self._count, workers, rank)
        self.own_items = cut(len(catalogue), workers, rank)
        self._item_batches = -(-local_batch_size(len(catalogue), workers) // self._rows)
        # How often a step offers an item for each time that it is a label. The full softmax has
        # every item already.
        self._label_share = 0.0
        if training_rows and task.in_batch and self._count < len(catalogue):
            self._label_share = min(spec.batch_size / training_rows, 1)
        self._blank = Records.of(blank_sample(encoder).column(0))
        self._all = None
        if len(catalogue) <= ENCODED_ITEMS:
            self._all = catalogue.records(encoder, np.arange(len(catalogue)))

    def collate(self, records: Records, counts: Sequence[int], first_step: int) -> list[Batch]:
        """Cut the records into batches of so many samples. Steps are counted from 0."""
        arguments = len(self.catalogue), max(self._count, 1), self._seed
        steps = range(first_step, first_step + len(counts))
        items = np.stack([drawn(*arguments, step, self._share) for step in steps])
        everything = Records.joined([records, self._blank, self._records(items.ravel())])
        rows = np.full((len(counts), self._rows), len(records))
        rows[np.arange(self._rows) < np.array(counts)[:, None]] = np.arange(len(records))
        negatives = slice(self._samples, self._samples + len(self._share))
        rows[:, negatives] = len(records) + 1 + np.arange(items.size).reshape(items.shape)

        batches = self._collator(everything.take(rows.ravel()), [self._rows] * len(counts), 0)
        for n, (batch, real) in enumerate(zip(batches, counts, strict=True)):
            batch.array("sample_weights")[real:] = 0
            log_q = batch.array("labels")[:, 0]
            log_q[:] = np.inf
            log_q[negatives] = self._log_q(items[n])
            if self._label_share:
                labels = self.catalogue.find(batch.bags(self._target)[1][:real])
                log_q[:real] = self._log_q(labels)
            groups = None if batch.groups is None else batch.groups[:real]
            batches[n] = batch._replace(real=real, groups=groups)
        return batches

    def catalogue_batches(self) -> tuple[int, Iterator[Batch]]:
        """Return batches whose rows are this worker's slice of the catalogue, after their number.

        All workers have as many.
        """

        def batches() -> Iterator[Batch]:
            at_once = max(ENCODED_ITEMS // self._rows, 1)
            for first in range(0, self._item_batches, at_once):
                numbers = range(first, min(first + at_once, self._item_batches))
                slices = [self.own_items[n * self._rows :][: self._rows] for n in numbers]
                start = slices[0].start
                records = self._records(np.arange(start, start + sum(map(len, slices))))
                yield from self._collator(records, [*map(len, slices)], self._rows)

        return self._item_batches, batches()

    def _records(self, items: np.ndarray) -> Records:
        if self._all is not None:
            return self._all.take(items)
        return self.catalogue.records(self._encoder, items) if len(items) else Records.joined([])

    def _log_q(self, items: np.ndarray) -> np.ndarray:
        """A label that is not in the catalogue is no negative."""
        catalogue = self.catalogue
        expected = self._count / len(catalogue) + self._label_share * catalogue.as_label[items]
        is_offered = items != NO_INDEX
        return np.where(
            is_offered, self._has_log_q * np.log(np.where(is_offered, expected, 1)), np.inf
        )
