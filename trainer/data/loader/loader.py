"""The data loader of training and evaluation: one worker's slice of every global batch.

`sampler.Sampler` says which samples those are. For each stream that overlaps the worker's slice, a
thread decodes and shuffles one window ahead. Other threads collate the samples into tensors.
"""

import itertools
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple, Protocol, TypedDict

import pyarrow as pa
import torch

from trainer.core.sections.train import local_batch_size
from trainer.data.batch import Batch
from trainer.data.config import DataSpec
from trainer.data.dataset import Dataset
from trainer.data.loader.arrow_ops import rebatch, take
from trainer.data.loader.collate import collate_ahead
from trainer.data.loader.sampler import Sampler, cut, permutation
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.normalize import Scaling
from trainer.runtime.comm import Communicator


class LoaderState(TypedDict):
    """A loader's position. It is the same on every worker, and valid for any number of them."""

    step: int  # how many batches have been handed out, over all epochs


class _Stream(NamedTuple):
    """A stream's share of each global batch, and the part of a share that this worker takes."""

    shares: Iterator[pa.RecordBatch]
    offset: int
    length: int


class DataLoader:
    """Yields one worker's local batches, from any position on.

    The global batches are the same for any number of `workers`. With `pinned`, the tensors are in
    page-locked memory, ready for an asynchronous copy to the GPU. With `in_memory`, the first
    epoch's batches are kept, and every later epoch repeats them.
    """

    def __init__(
        self,
        dataset: Dataset,
        sampler: Sampler,
        encoder: Encoder,
        scaling: Scaling | None,
        *,
        rank: int = 0,
        workers: int = 1,
        pinned: bool = False,
        in_memory: bool = False,
    ) -> None:
        self._dataset = dataset
        self._sampler = sampler
        self._encoder = encoder
        self._scaling = scaling
        self._positions = cut(sampler.batch_size, workers, rank)  # its slice of a global batch
        self._local_batch_size = local_batch_size(sampler.batch_size, workers)
        self._pinned = pinned
        self._in_memory = in_memory
        self._step = 0
        # Decoding with several threads needs long pieces, which take memory. It pays only if one
        # thread for each stream would leave cores idle.
        self._threaded = torch.get_num_threads() * workers > sampler.streams
        self._decoders = ThreadPoolExecutor(torch.get_num_threads(), "decode")

    @property
    def epoch_steps(self) -> int:
        """The number of batches in an epoch, which is the same on every worker."""
        return self._sampler.batches

    def state_dict(self) -> LoaderState:
        """Return the position after the last batch that `batches` has yielded.

        What threads have only prefetched does not count.
        """
        return {"step": self._step}

    def load_state_dict(self, state: LoaderState) -> None:
        """Set the position that the next call of `batches` starts from."""
        self._step = state["step"]

    def batches(self) -> Iterator[Batch]:
        """Yield batches from the position on, epoch after epoch, and advance the position.

        It gets there without reading the earlier batches.
        """
        first_epoch, first_batch = divmod(self._step, self.epoch_steps)
        batches: Iterator[Batch]
        if self._in_memory:
            skipped = itertools.islice(self.epoch(0), first_batch)
            batches = itertools.cycle(itertools.chain(self.epoch(0, first_batch), skipped))
        else:
            later = itertools.chain.from_iterable(map(self.epoch, itertools.count(first_epoch + 1)))
            batches = itertools.chain(self.epoch(first_epoch, first_batch), later)
        for batch in batches:
            self._step += 1
            yield batch

    def epoch(self, epoch: int, first_batch: int = 0) -> Iterator[Batch]:
        """Return one epoch's batches from `first_batch` on, and leave the position as it is.

        The last batch may be padded.
        """
        samples = self._samples(epoch, first_batch)
        return collate_ahead(samples, self._local_batch_size, self._scaling, self._pinned)

    def _samples(self, epoch: int, first_batch: int) -> Iterator[list[pa.RecordBatch]]:
        """Yield each local batch's samples, with a part from each stream that has any."""
        streams = []
        for index in range(self._sampler.streams):
            share = self._sampler.share(index)
            start = max(share.start, self._positions.start)
            stop = min(share.stop, self._positions.stop)
            if start < stop:
                windows = self._windows(epoch, index, skip=first_batch * len(share))
                shares = rebatch(windows, len(share))
                streams.append(_Stream(shares, offset=start - share.start, length=stop - start))
        for _ in range(first_batch, self.epoch_steps):
            parts = []
            for stream in streams:
                # In an epoch's last batch, a stream's share may be short or missing.
                samples = next(stream.shares, None)
                if samples is not None:
                    parts.append(samples.slice(min(stream.offset, len(samples)), stream.length))
            yield parts or [pa.RecordBatch.from_pylist([], self._encoder.schema)]

    def _windows(self, epoch: int, stream: int, skip: int) -> Iterator[pa.RecordBatch]:
        """Return a stream's samples after the first `skip`, decoded one window ahead."""
        sampler = self._sampler
        first_window, offset = divmod(skip, sampler.window)

        def decode() -> Iterator[pa.RecordBatch]:
            ranges = sampler.ranges(epoch, stream, first_window * sampler.window)
            read = partial(self._dataset.read, self._encoder, threaded=self._threaded)
            pieces = (piece for start, stop in ranges for piece in read(start, stop))
            for index, window in enumerate(rebatch(pieces, sampler.window), first_window):
                if sampler.seed is not None:
                    shuffle = permutation(len(window), sampler.seed, epoch, stream, index)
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


class LoaderFactory(Protocol):
    """Makes a worker's loaders, for the rank and device of `comm`. A run's `Splits` is one."""

    def training_loader(self, spec: DataSpec, comm: Communicator) -> DataLoader: ...

    def evaluation_loader(self, spec: DataSpec, split: str, comm: Communicator) -> DataLoader: ...
