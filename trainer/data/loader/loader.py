"""The data loader of training and evaluation: one worker's slice of every global batch.

`sampler.Sampler` says which parts of which streams those are, and a `Decoder` makes each part: in
this process, or in another one. Threads fetch the parts of the next windows, and others collate.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from math import ceil
from typing import Protocol, TypedDict

from trainer.core.sections.train import local_batch_size
from trainer.data.batch import Batch
from trainer.data.loader.collate import Uncollated, collate_ahead
from trainer.data.loader.negatives import Negatives
from trainer.data.loader.prefetch import prefetch
from trainer.data.loader.sampler import Part, Sampler, cut
from trainer.data.loader.windows import MAX_FETCHES, WINDOWS_AHEAD
from trainer.data.records.collation import Collator
from trainer.data.records.records import Records
from trainer.runtime.comm import Communicator

# Returns a part's records, as `Decoder.part` does.
Fetch = Callable[[Part, int], Records]


class LoaderState(TypedDict):
    """A loader's position. It is the same on every worker, and valid for any number of them."""

    step: int  # how many batches have been handed out, over all epochs


class DataLoader:
    """Yields one worker's local batches, from any position on.

    The global batches are the same for any number of `workers`. With `in_memory`, the first epoch's
    batches are kept, and every later epoch repeats them. At most `fetches` parts are on their way.
    """

    def __init__(
        self,
        sampler: Sampler,
        fetch: Fetch,
        collator: Collator,
        *,
        rank: int = 0,
        workers: int = 1,
        in_memory: bool = False,
        fetches: int = MAX_FETCHES,
        negatives: Negatives | None = None,
        first_step: int = 0,
    ) -> None:
        self.first_step = first_step  # the run's steps before its data, if that is a `Group`
        self.negatives = negatives  # of a retrieval task
        self._sampler = sampler
        self._fetch = fetch
        self._collator = collator
        self._positions = cut(sampler.batch_size, workers, rank)  # its slice of a global batch
        self._local_batch_size = local_batch_size(sampler.batch_size, workers)
        self._in_memory = in_memory
        self._step = 0
        self._fetches = ThreadPoolExecutor(fetches, "fetch")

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

        It gets there without reading the earlier windows.
        """
        epoch, first_batch = divmod(self._step, self.epoch_steps)
        batches: Iterator[Batch]
        if self._in_memory:
            skipped = itertools.islice(self.epoch(0), first_batch)
            batches = itertools.cycle(itertools.chain(self.epoch(0, first_batch), skipped))
        else:
            batches = self._from(epoch, first_batch, last_epoch=None)
        for batch in batches:
            self._step += 1
            yield batch

    def epoch(self, epoch: int, first_batch: int = 0) -> Iterator[Batch]:
        """Return one epoch's batches from `first_batch` on, and leave the position as it is.

        The last batch may be padded.
        """
        return self._from(epoch, first_batch, last_epoch=epoch)

    def merged_epoch(self, batches: int) -> tuple[int, Iterator[Batch]]:
        """Return the first epoch with up to so many `batches` in each, after their number."""
        full_windows, rest = divmod(self.epoch_steps, self._sampler.steps)
        count = full_windows * ceil(self._sampler.steps / batches) + ceil(rest / batches)
        return count, self._from(0, 0, last_epoch=0, merged=batches)

    def _from(
        self, epoch: int, first_batch: int, last_epoch: int | None, merged: int = 1
    ) -> Iterator[Batch]:
        sampler = self._sampler
        index, skipped = divmod(first_batch, sampler.steps)
        first = epoch * sampler.windows + index
        windows: Iterable[int] = itertools.count(first)
        if last_epoch is not None:
            windows = range(first, (last_epoch + 1) * sampler.windows)
        calls = (
            partial(self._window, window, first, skipped if window == first else 0)
            for window in windows
        )
        samples = prefetch(calls, "window", WINDOWS_AHEAD)
        if merged > 1:
            samples = (window.merged(merged) for window in samples)
        return collate_ahead(samples, self._collator, self._local_batch_size, self.negatives)

    def _window(self, window: int, first_window: int, skipped: int) -> Uncollated:
        """Return this worker's samples of a window, without its `skipped` first batches."""
        parts = self._sampler.parts(window, self._positions)
        fetched = self._fetches.map(self._fetch, parts, itertools.repeat(first_window))
        indices, counts = self._sampler.dealt(window, self._positions)
        records = Records.joined(fetched).take(indices[sum(counts[:skipped]) :])
        epoch, index = divmod(window, self._sampler.windows)
        step = self.first_step + epoch * self.epoch_steps + index * self._sampler.steps + skipped
        return Uncollated(records, counts[skipped:], step)


class LoaderFactory(Protocol):
    """Makes a worker's loaders, for the rank and device of `comm`."""

    def loader(self, split: str, comm: Communicator) -> DataLoader: ...
