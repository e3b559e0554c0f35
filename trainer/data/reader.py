"""One worker's cut of every global batch."""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer.data.dataset import Dataset
from trainer.data.encoder import Encoder
from trainer.data.order import Order, cut, permutation
from trainer.data.recut import recut
from trainer.data.scaling import Scaling


class Batch(NamedTuple):
    """The same shapes on every worker and step: real samples first, then masked, empty ones."""

    dense: Tensor  # [batch, dense width]
    labels: Tensor  # [batch]
    mask: Tensor  # [batch], 1 for a real sample
    lengths: Tensor  # [features, batch], the size of each bag
    ids: Tensor  # table rows, by feature and then by sample
    counts: Tensor  # [features], the sum of each feature's lengths


def local_batch_size(batch_size: int, workers: int) -> int:
    return -(-batch_size // workers)


class Reader:
    def __init__(
        self,
        dataset: Dataset,
        order: Order,
        encoder: Encoder,
        scaling: Scaling | None,
        *,
        rank: int = 0,
        workers: int = 1,
        pinned: bool = False,
    ) -> None:
        self.order = order
        self._dataset, self._encoder, self._scaling = dataset, encoder, scaling
        self._places = cut(order.batch_size, workers, rank)
        self._size = local_batch_size(order.batch_size, workers)
        self._pinned = pinned
        self._decoders = ThreadPoolExecutor(torch.get_num_threads(), "decode")

    def batches(self, step: int = 0) -> Iterator[Batch]:
        """Yield batches from a global step on, epoch after epoch, without reading earlier ones."""
        first_epoch, first_batch = divmod(step, self.order.batches)
        yield from self.epoch(first_epoch, first_batch)
        for epoch in itertools.count(first_epoch + 1):
            yield from self.epoch(epoch)

    def repeated(self, step: int = 0) -> Iterator[Batch]:
        """Yield the first epoch's batches from a global step on, over and over, from memory."""
        first = step % self.order.batches
        return itertools.cycle(
            itertools.chain(self.epoch(0, first), itertools.islice(self.epoch(0), first))
        )

    def epoch(self, epoch: int, first_batch: int = 0) -> Iterator[Batch]:
        mine = self._places
        streams = []
        for stream in range(self.order.streams):
            share = self.order.share(stream)
            start, stop = max(share.start, mine.start), min(share.stop, mine.stop)
            if start < stop:
                shares = recut(self._windows(epoch, stream, first_batch * len(share)), len(share))
                streams.append((shares, start - share.start, stop - start))
        for _ in range(first_batch, self.order.batches):
            # In an epoch's last batch, a stream's share may be short or missing.
            pieces = [
                piece.slice(min(offset, len(piece)), length)
                for shares, offset, length in streams
                if (piece := next(shares, None)) is not None
            ]
            yield self._pack(pieces)

    def _windows(self, epoch: int, stream: int, skip: int) -> Iterator[pa.RecordBatch]:
        """Return a stream's samples after the first `skip`, decoded one window ahead."""
        order = self.order
        first_window, offset = divmod(skip, order.window)

        def decode() -> Iterator[pa.RecordBatch]:
            ranges = order.ranges(epoch, stream, first_window * order.window)
            pieces = (piece for at in ranges for piece in self._dataset.read(self._encoder, *at))
            for index, window in enumerate(recut(pieces, order.window), first_window):
                if order.seed is not None:
                    window = window.take(permutation(len(window), order.seed, epoch, stream, index))
                yield window.slice(offset if index == first_window else 0)

        windows = decode()
        ahead = self._decoders.submit(next, windows, None)

        def collect() -> Iterator[pa.RecordBatch]:
            nonlocal ahead
            while (window := ahead.result()) is not None:
                ahead = self._decoders.submit(next, windows, None)
                yield window

        return collect()

    def _pack(self, pieces: list[pa.RecordBatch]) -> Batch:
        encoder = self._encoder
        samples = pa.concat_batches(pieces or [pa.RecordBatch.from_pylist([], encoder.schema)])
        count, columns = len(samples), samples.columns
        dense_columns, bags = columns[1 : 1 + len(encoder.dense)], columns[1 + len(encoder.dense) :]

        raw = np.array([column.to_numpy() for column in dense_columns])
        raw = raw.reshape(len(dense_columns), count).T
        dense = self._scaling.apply(raw) if self._scaling else np.where(np.isnan(raw), 0, raw)
        lengths = torch.zeros(len(bags), self._size, dtype=torch.int32, pin_memory=self._pinned)
        lengths.numpy()[:, :count] = [np.diff(column.offsets.to_numpy()) for column in bags]
        counts = lengths.numpy().sum(axis=1)
        ids = torch.empty(int(counts.sum()), dtype=torch.int64, pin_memory=self._pinned)
        np.concatenate([column.flatten().to_numpy() for column in bags], out=ids.numpy())

        return Batch(
            dense=self._padded(dense),
            labels=self._padded(columns[0].to_numpy()),
            mask=self._padded(np.ones(count)),
            lengths=lengths,
            ids=ids,
            counts=torch.from_numpy(counts),
        )

    def _padded(self, values: np.ndarray) -> Tensor:
        padded = torch.zeros(self._size, *values.shape[1:], pin_memory=self._pinned)
        padded.numpy()[: len(values)] = values
        return padded
