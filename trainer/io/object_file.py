"""Opens data files for pyarrow's readers, on a disk or in an object store.

A local file is opened directly. An object is read through `ObjectFile`, which makes large ranged
requests, retries them during an outage, and detects an object that is replaced while it is read.
"""

import atexit
import io
import threading
import time
from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from typing import Literal, NamedTuple
from weakref import WeakSet

import pyarrow as pa
from pyarrow import fs

from trainer.io.paths import local_path, locate, on_store, reading
from trainer.io.version import Version, changed

TAIL_BYTES = 2**16  # where a footer is looked for
MIN_AHEAD_BYTES = 2**16
MAX_AHEAD_BYTES = 2**23
MIN_WINDOW_BYTES = 2**18  # of a range that is held in part
PLENTY_BYTES = 2**21  # a column's dictionary and a page, which are read in one go
CONNECTIONS = 16  # for one object

# A reader's access pattern:
#   forwards: read ahead, and drop the bytes that the reader has passed;
#   jumps: read ahead, and keep all bytes until `release`;
#   exact: no read-ahead, as the reader says what it needs, with `hold` or with long reads.
Access = Literal["forwards", "jumps", "exact"]


class _Block(NamedTuple):
    """Downloaded bytes, with their position in the object."""

    offset: int
    data: pa.Buffer

    @property
    def end(self) -> int:
        return self.offset + len(self.data)


@dataclass
class _Window:
    """The bytes that are held of a range, just ahead of where it is being read."""

    span: range
    size: int
    read_to: int
    held_to: int

    def refill(self, least: int) -> range:
        """Return the next bytes to download, at least so many, unless plenty are still unread."""
        if self.held_to - self.read_to >= max(self.size, PLENTY_BYTES):
            return range(0)
        return range(self.held_to, min(self.held_to + max(self.size, least), self.span.stop))


class ObjectFile:
    """One version of an object, as a file that pyarrow can read through `pa.PythonFile`.

    A request that fails is repeated for the same bytes, so a reader's position and the state of
    its decompression outlast an outage. pyarrow cannot ask for a certain version. So the object's
    ETag is checked after a repeated request, and before any of its bytes are handed out.
    """

    closed = False

    def __init__(self, path: str, access: Access) -> None:
        self._path = path
        self._access = access
        # Reads run on pyarrow's threads, which must stop retrying when the opening thread would.
        self._context = copy_context()
        self._handle = on_store(path, _open)
        self._version = Version.of_object(self._handle)
        self._checks_version = False
        self._position = 0
        self._furthest_read = 0  # the end of the furthest read since `release`
        self._read_ahead = 0 if access == "exact" else MIN_AHEAD_BYTES
        self._blocks: list[_Block] = []  # in the order of their offsets
        self._windows: list[_Window] = []  # likewise
        self._tail_start = max(self._version.bytes - TAIL_BYTES, 0)
        self._tail: pa.Buffer | None = None
        self.failure: Exception | None = None  # of a read, which pyarrow may report as another
        self.read_lock = threading.Lock()

    def watch(self, version: Version | None) -> None:
        """Refuse any version but this one, and from now on check it after every download."""
        if version and not version.is_same_object(self._version):
            raise changed(self._path)
        self._checks_version = bool(version)

    def hold(self, ranges: Iterable[range], share: float = 1) -> None:
        """Download these byte ranges in parallel, in place of all blocks that were held before.

        With a `share` below 1, each is to be read from its start, and only so much of it is held.
        When one runs out, all are refilled at once: a reader of many columns waits for the store
        once, and not once for each.
        """
        self._blocks = []
        tail_start = self._version.bytes if self._tail is None else self._tail_start
        wanted = [span for span in ranges if span.start < tail_start]
        wanted.sort(key=lambda span: span.start)
        self._windows = [
            _Window(span, max(round(share * len(span)), MIN_WINDOW_BYTES), span.start, span.start)
            for span in wanted
        ]
        self._refill()

    def release(self) -> None:
        """Drop the blocks that the reads since the last call have passed, and keep those ahead."""
        self._drop_before(self._furthest_read)
        self._furthest_read = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> None:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position, io.SEEK_END: self._version.bytes}
        self._position = origins[whence] + offset

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> pa.Buffer:
        start = min(self._position, self._version.bytes)
        stop = min(start + size, self._version.bytes)
        try:
            with self.read_lock:
                parts = list(self._parts(start, stop))
        except Exception as error:
            self.failure = None if self.closed else error
            raise
        self._position = stop
        if start < self._tail_start:
            self._furthest_read = max(self._furthest_read, stop)
        return parts[0] if len(parts) == 1 else pa.py_buffer(b"".join(parts))

    read_buffer = read

    def close(self) -> None:
        self.closed = True

    def _drop_before(self, offset: int) -> None:
        self._blocks = [block for block in self._blocks if block.end > offset]

    def _parts(self, start: int, stop: int) -> Iterator[pa.Buffer]:
        """Yield the bytes from `start` to `stop`, as slices of consecutive blocks."""
        if self._access == "forwards" and start < self._tail_start:
            self._drop_before(start)
        while start < stop:
            block = self._block_at(start, stop)
            part = block.data[start - block.offset : stop - block.offset]
            if not part:
                raise changed(self._path)  # it has become shorter
            yield part
            start += len(part)
        if window := self._window_at(stop - 1):
            window.read_to = max(window.read_to, stop)

    def _window_at(self, offset: int) -> _Window | None:
        index = bisect_right(self._windows, offset, key=lambda window: window.span.start)
        window = self._windows[index - 1] if index else None
        return window if window and offset in window.span else None

    def _refill(self, least: int = 0) -> None:
        """Drop the windows' blocks that have been read, and top up those that run low."""
        self._blocks = [
            block
            for block in self._blocks
            if (window := self._window_at(block.offset)) and block.end > window.read_to
        ]
        due = [(window, span) for window in self._windows if (span := window.refill(least))]
        downloads = self._download([span for _, span in due])
        for (window, span), data in zip(due, downloads, strict=True):
            window.held_to = span.stop
            insort(self._blocks, _Block(span.start, data), key=lambda block: block.offset)

    def _block_at(self, start: int, stop: int) -> _Block:
        """Return a block that holds the byte `start`, downloading it if there is none."""
        index = bisect_right(self._blocks, start, key=lambda block: block.offset)
        if index and start < self._blocks[index - 1].end:
            return self._blocks[index - 1]
        if start >= self._tail_start:
            if self._tail is None:
                (self._tail,) = self._download([range(self._tail_start, self._version.bytes)])
            return _Block(self._tail_start, self._tail)
        if (window := self._window_at(start)) and start >= window.held_to:
            window.read_to = start
            self._refill(stop - window.held_to)  # the others are likely to need as much next
            return self._block_at(start, stop)
        # The download stops where bytes that are already here begin.
        limit = self._version.bytes if self._tail is None else self._tail_start
        if index < len(self._blocks):
            limit = self._blocks[index].offset
        end = min(max(stop, start + self._read_ahead), limit)
        (data,) = self._download([range(start, end)])
        block = _Block(start, data)
        if self._read_ahead:
            insort(self._blocks, block, key=lambda block: block.offset)
            # It starts small and grows, as many readers want only a file's first lines.
            self._read_ahead = min(4 * max(self._read_ahead, len(data)), MAX_AHEAD_BYTES)
        return block

    def _download(self, ranges: list[range]) -> list[pa.Buffer]:
        """Download the ranges. A retry requests only those that have not arrived yet."""
        found: dict[range, pa.Buffer] = {}
        attempts = 0

        def get(span: range) -> None:
            found[span] = pa.py_buffer(self._handle.read_at(len(span), span.start))

        def attempt(system: fs.FileSystem, path: str) -> None:
            nonlocal attempts
            if self.closed:
                raise ValueError(f"{self._path} is closed")
            attempts += 1
            if attempts > 1:  # pyarrow takes the refusal of a short read for an internal failure
                self._check_version(system, path)
            missing = [span for span in ranges if span not in found]
            with ThreadPoolExecutor(CONNECTIONS, "download") as pool:
                if len(missing) > 1:
                    list(pool.map(get, missing))
                elif missing:
                    get(missing[0])
            if self._checks_version or attempts > 1:
                self._check_version(system, path)

        self._context.run(on_store, self._path, attempt)
        return [found[span] for span in ranges]

    def _check_version(self, system: fs.FileSystem, path: str) -> None:
        if not self._version.is_same_object(Version.of_object(_open(system, path))):
            raise changed(self._path)


def _open(system: fs.FileSystem, path: str) -> pa.NativeFile:
    """Open a file. In S3 this is one HEAD request, and leaves nothing to close."""
    return system.open_input_file(path)


@contextmanager
def opened_for(
    access: Access, path: str, version: Version | None = None
) -> Iterator[tuple[pa.NativeFile, ObjectFile | None]]:
    """Open a file for an access pattern. Yield its handle, and its `ObjectFile` if it is remote."""
    with reading(path):
        if local_path(path):
            with _open(*locate(path)) as handle:
                yield handle, None
            return
        file = ObjectFile(path, access)
        file.watch(version)
        try:
            yield pa.PythonFile(file, "r"), file
        except Exception as error:  # ORC's reader would pass the failure off as damage
            raise file.failure or error from None
        finally:
            file.close()


@contextmanager
def opened(path: str, version: Version | None = None) -> Iterator[pa.NativeFile]:
    """Open a file for random access. Errors are reported as by `reading`.

    An object yields only the bytes of `version`. For a file on a disk, `UserFile.unchanged` checks
    that.
    """
    with opened_for("forwards", path, version) as (handle, _):
        yield handle


@contextmanager
def opened_stream(
    path: str, compression: str | None, version: Version | None = None
) -> Iterator[pa.NativeFile]:
    """Open a file as `opened` does, but to be read from the start, and decompressed."""
    if local_path(path):
        system, inner = locate(path)
        with reading(path), system.open_input_stream(inner, compression) as stream:
            yield stream
        return
    with opened_for("forwards", path, version) as (handle, file):
        assert file
        _open_streams.add(file)
        # Each read of the object takes the GIL, and a decompressor makes many short ones. The
        # buffer also copies the bytes, so that pyarrow can free them without the GIL.
        buffer = 2**20 if compression else MIN_AHEAD_BYTES
        yield pa.input_stream(handle, compression, buffer)


_open_streams: WeakSet[ObjectFile] = WeakSet()


@atexit.register
def _close_streams_at_exit() -> None:
    """Close all streams, and wait briefly until pyarrow has let go of them.

    The CSV reader reads ahead on one of pyarrow's threads, even after it has been dropped. If that
    thread calls into an interpreter that has ended, the process hangs.
    """
    _close(list(_open_streams))
    deadline = time.monotonic() + 1
    while _open_streams and time.monotonic() < deadline:  # the thread lets go after its next read
        time.sleep(0.02)


def _close(files: list[ObjectFile]) -> None:
    """Close the files and wait for reads in progress. No reference to a file outlives this call."""
    for file in files:
        file.close()
        with file.read_lock:
            file.failure = None  # whose traceback would keep it alive
