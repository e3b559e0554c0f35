"""The data loader of training and evaluation: one worker's slice of every global batch.

`sampler.Sampler` says which samples those are. For each stream that overlaps the worker's slice, a
thread decodes and shuffles one window ahead. Other threads pack the samples into `Batch` tensors.
"""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import torch

from trainer.core.ranges import local_batch_size
from trainer.data.batch import Batch, pack
from trainer.data.dataset import Dataset
from trainer.data.loader.arrow_ops import rebatch, take
from trainer.data.loader.prefetch import in_order
from trainer.data.loader.sampler import Sampler, cut, permutation
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.normalize import Scaling


class _Stream(NamedTuple):
    """A stream's share of each global batch, and the part of a share that this worker takes."""

    shares: Iterator[pa.RecordBatch]
    offset: int
    length: int


class DataLoader:
    """Yields one worker's local batches, starting at any step.

    The global batches are the same for any number of `workers`. With `pinned`, the tensors are in
    page-locked memory, ready for an asynchronous copy to the GPU.
    """

    def __init__(
        self,
        dataset: Dataset,
        order: Sampler,
        encoder: Encoder,
        scaling: Scaling | None,
        *,
        rank: int = 0,
        workers: int = 1,
        pinned: bool = False,
    ) -> None:
        self.order = order
        self._dataset = dataset
        self._encoder = encoder
        self._scaling = scaling
        self._positions = cut(order.batch_size, workers, rank)
        self._local_batch_size = local_batch_size(order.batch_size, workers)
        self._pinned = pinned
        # Decoding with several threads needs long pieces, which take memory. It pays only if one
        # thread for each stream would leave cores idle.
        self._threaded = torch.get_num_threads() * workers > order.streams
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
        """Return one epoch's batches from `first_batch` on. The last may be padded."""
        return in_order(self._packers(epoch, first_batch), "pack")

    def _packers(self, epoch: int, first_batch: int) -> Iterator[Callable[[], Batch]]:
        """Yield a call for each batch, which packs it on any thread."""
        streams = []
        for index in range(self.order.streams):
            share = self.order.share(index)
            start = max(share.start, self._positions.start)
            stop = min(share.stop, self._positions.stop)
            if start < stop:
                windows = self._windows(epoch, index, skip=first_batch * len(share))
                shares = rebatch(windows, len(share))
                streams.append(_Stream(shares, offset=start - share.start, length=stop - start))
        for _ in range(first_batch, self.order.batches):
            pieces = []
            for stream in streams:
                # In an epoch's last batch, a stream's share may be short or missing.
                samples = next(stream.shares, None)
                if samples is not None:
                    pieces.append(samples.slice(min(stream.offset, len(samples)), stream.length))
            yield partial(self._pack, pieces)

    def _windows(self, epoch: int, stream: int, skip: int) -> Iterator[pa.RecordBatch]:
        """Return a stream's samples after the first `skip`, decoded one window ahead."""
        order = self.order
        first_window, offset = divmod(skip, order.window)

        def decode() -> Iterator[pa.RecordBatch]:
            ranges = order.ranges(epoch, stream, first_window * order.window)
            read = partial(self._dataset.read, self._encoder, threaded=self._threaded)
            pieces = (piece for start, stop in ranges for piece in read(start, stop))
            for index, window in enumerate(rebatch(pieces, order.window), first_window):
                if order.seed is not None:
                    shuffle = permutation(len(window), order.seed, epoch, stream, index)
                    window = take(window, shuffle)
                yield window.slice(offset if index == first_window else 0)

        # Submitted outside the generator below, so that all streams start decoding at once.
        windows = decode()
        prefetched = self._decoders.submit(next, windows, None)

        def collect() -> Iterator[pa.RecordBatch]:
            nonlocal prefetched
            while (window := prefetched.result()) is not None:
                prefetched = self._decoders.submit(next, windows, None)
                yield window

        return collect()

    def _pack(self, pieces: list[pa.RecordBatch]) -> Batch:
        pieces = pieces or [pa.RecordBatch.from_pylist([], self._encoder.schema)]
        return pack(pa.concat_batches(pieces), self._local_batch_size, self._scaling, self._pinned)
