"""Decodes a data set's streams into shuffled records, for whichever workers ask for them."""

import threading
from dataclasses import dataclass, field
from itertools import chain

import torch

from trainer.data.dataset import Dataset
from trainer.data.loader.balance import balance
from trainer.data.loader.prefetch import cores, prefetch_chain, samples_of
from trainer.data.loader.sampler import Part, Sampler
from trainer.data.loader.windows import MAX_FETCHES, WINDOWS_AHEAD
from trainer.data.records.records import RecordReader, Records
from trainer.data.transforms.encoder import Encoder
from trainer.io.paths import local_path

# In an object store, a stream opens the next few files ahead if its blocks are smaller than this
# on average. It would otherwise spend its time waiting for answers.
SMALL_BLOCK_BYTES = 2**23
# Workers stay within a few windows of each other. A part that lies further back was given up.
FORGOTTEN_AFTER = 16


@dataclass
class _Held:
    """A stream's part of a window, until the workers have taken all of it."""

    records: Records
    untaken: int


@dataclass
class _Stream:
    """How far a stream has been decoded in one epoch."""

    window: int  # that `reader` has come to
    reader: RecordReader | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)
    held: dict[int, _Held] = field(default_factory=dict)  # by window


class Decoder:
    """Serves the parts of a sampler's windows, in any order and on any thread.

    It decodes only what is asked for. A stream is read once if its parts are asked for about in
    turn, and is otherwise opened again, so a new decoder can take over from a lost one.
    """

    def __init__(
        self,
        dataset: Dataset,
        sampler: Sampler,
        encoder: Encoder,
        record_bytes: float,
        decoders: int = 1,
    ) -> None:
        """`decoders` is the number of processes that share the streams out."""
        self._dataset = dataset
        self._sampler = sampler
        self._encoder = encoder.packing()
        self._streams: dict[tuple[int, int], _Stream] = {}  # by epoch and stream
        self._lock = threading.Lock()
        # A stream has one thread, unless that would leave cores idle.
        self._threaded = 2 * -(-sampler.streams // decoders) <= torch.get_num_threads()
        block_bytes = record_bytes * dataset.rows / (len(dataset.blocks()) - 1)
        is_remote = not all(local_path(source.path) for source in dataset.sources)
        self._opens_ahead = self._threaded or (is_remote and block_bytes < SMALL_BLOCK_BYTES)
        # Threads beyond the cores would only crowd the CPU's caches, unless they wait for a store.
        self.threads = MAX_FETCHES if is_remote else cores(MAX_FETCHES)
        self._turns = threading.Semaphore(self.threads)

    def part(self, part: Part, first_window: int) -> Records:
        """Return a part's records. Its asker has begun at `first_window`, and needs none before."""
        stream = self._stream_of(part)
        with stream.lock:
            if part.window not in stream.held:
                with self._turns:
                    self._advance(stream, part, first_window)
            held = stream.held[part.window]
            held.untaken -= part.stop - part.start
            if held.untaken <= 0:
                del stream.held[part.window]
        return held.records[part.start : part.stop]

    def _stream_of(self, part: Part) -> _Stream:
        """Return the state of the part's stream in its epoch, and forget those of long ago."""
        key = part.window // self._sampler.windows, part.stream
        with self._lock:
            self._streams = {
                other: stream
                for other, stream in self._streams.items()
                if other[0] == key[0] or abs(stream.window - part.window) <= FORGOTTEN_AFTER
            }
            return self._streams.setdefault(key, _Stream(part.window))

    def _advance(self, stream: _Stream, part: Part, first_window: int) -> None:
        """Decode a stream up to the part's window. Earlier ones may yet be asked for."""
        first_window = max(first_window, part.window - part.window % self._sampler.windows)
        is_on_the_way = max(first_window, part.window - FORGOTTEN_AFTER) <= stream.window
        if not (stream.reader and is_on_the_way and stream.window <= part.window):
            stream.window = max(first_window, part.window - WINDOWS_AHEAD)
            stream.reader = self._read(part.stream, stream.window)
        recent = range(part.window - FORGOTTEN_AFTER, part.window + FORGOTTEN_AFTER)
        stream.held = {window: held for window, held in stream.held.items() if window in recent}
        reader = stream.reader
        stream.reader = None  # after an error it is opened again, and raises the same
        while stream.window <= part.window:
            records = reader.read(int(self._sampler.part_rows(stream.window)[part.stream]))
            if (stream.window + 1) % self._sampler.windows == 0:
                reader.read(1)  # there is none, but a file is checked for changes as it ends
            self._arrange(records, part.stream, stream.window)
            stream.held.setdefault(stream.window, _Held(records, len(records)))
            stream.window += 1
        if stream.window % self._sampler.windows:
            stream.reader = reader

    def _read(self, stream: int, window: int) -> RecordReader:
        files = (
            source.pieces(self._encoder, self._threaded)
            for start, stop in self._sampler.ranges(window, stream)
            for source in self._dataset.between(start, stop)
        )
        pieces = prefetch_chain(files) if self._opens_ahead else chain.from_iterable(files)
        return RecordReader(samples_of(pieces, self._threaded))

    def _arrange(self, records: Records, stream: int, window: int) -> None:
        """Put a stream's part of a window in the order in which it is dealt out, in place."""
        sampler = self._sampler
        if sampler.seed is not None:
            key = sampler.seed, window, stream
            records.shuffle(key)
            if sampler.balanced:
                bags = self._encoder.layout.of_kind("bags")
                lists = [bags[n].offset for n in sampler.balanced]
                balance(records, lists, sampler.runs(window, stream), key)
        elif sampler.streams == 1:  # so that dealing them out gives the rows' own order
            dealt, _ = sampler.dealt(window, range(sampler.batch_size))
            records.spans[dealt] = records.spans.copy()
