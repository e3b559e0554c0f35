"""One worker's cut of every global batch."""

import itertools
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa
import torch

from trainer.core.ranges import local_batch_size
from trainer.data.batch import Batch, pack
from trainer.data.dataset import Dataset
from trainer.data.loader.arrow_ops import recut, take
from trainer.data.loader.prefetch import in_order
from trainer.data.loader.sampler import Order, cut, permutation
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.normalize import Scaling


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
        self._dataset = dataset
        self._encoder = encoder
        self._scaling = scaling
        self._places = cut(order.batch_size, workers, rank)
        self._size = local_batch_size(order.batch_size, workers)
        self._pinned = pinned
        # Long pieces take memory, and pay only where a thread for each stream leaves cores idle.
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
        return in_order(self._packers(epoch, first_batch), "pack")

    def _packers(self, epoch: int, first_batch: int) -> Iterator[Callable[[], Batch]]:
        mine = self._places
        streams = []
        for stream in range(self.order.streams):
            share = self.order.share(stream)
            start = max(share.start, mine.start)
            stop = min(share.stop, mine.stop)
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
            yield partial(self._pack, pieces)

    def _windows(self, epoch: int, stream: int, skip: int) -> Iterator[pa.RecordBatch]:
        """Return a stream's samples after the first `skip`, decoded one window ahead."""
        order = self.order
        first_window, offset = divmod(skip, order.window)

        def decode() -> Iterator[pa.RecordBatch]:
            ranges = order.ranges(epoch, stream, first_window * order.window)
            read = partial(self._dataset.read, self._encoder, threaded=self._threaded)
            pieces = (piece for at in ranges for piece in read(*at))
            for index, window in enumerate(recut(pieces, order.window), first_window):
                if order.seed is not None:
                    window = take(
                        window, permutation(len(window), order.seed, epoch, stream, index)
                    )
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
        pieces = pieces or [pa.RecordBatch.from_pylist([], self._encoder.schema)]
        return pack(pa.concat_batches(pieces), self._size, self._scaling, self._pinned)
