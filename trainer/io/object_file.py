"""A file's stored bytes: straight from a disk, or from an object store in large, patient reads."""

import atexit
import io
import threading
import time
from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import copy_context
from typing import Literal
from weakref import WeakSet

import pyarrow as pa
from pyarrow import fs

from trainer.io.paths import local_path, locate, on_store, reading
from trainer.io.version import Version, changed

TAIL_BYTES = 2**16  # where a footer is looked for
MIN_AHEAD_BYTES = 2**16
MAX_AHEAD_BYTES = 2**23
CONNECTIONS = 8  # for one object

# How a reader moves. Whatever goes forwards or jumps is read ahead of, and for one that jumps, all
# is kept until `release`. One that is exact says what it needs, with `hold` or with long reads.
Access = Literal["forwards", "jumps", "exact"]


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
        self._context = copy_context()  # its owner's patience holds on pyarrow's threads too
        self._handle = on_store(path, _open)
        self._version = Version.of_object(self._handle)
        self._is_watched = False
        self._position = 0
        self._furthest = 0  # the end of the furthest read since `release`
        self._ahead = 0 if access == "exact" else MIN_AHEAD_BYTES
        self._blocks: list[tuple[int, pa.Buffer]] = []  # each with its offset, in order
        self._tail_start = max(self._version.bytes - TAIL_BYTES, 0)
        self._tail: pa.Buffer | None = None
        self.failure: Exception | None = None
        self.being_read = threading.Lock()

    def watch(self, version: Version | None) -> None:
        """Refuse any version but this one, and from now on check it after every download."""
        if version and not version.is_same_object(self._version):
            raise changed(self._path)
        self._is_watched = bool(version)

    def hold(self, ranges: Iterable[range]) -> None:
        """Download these bytes side by side, in place of all that was held before."""
        self._blocks = []
        held_from = self._version.bytes if self._tail is None else self._tail_start
        wanted = sorted((x for x in ranges if x.start < held_from), key=lambda x: x.start)
        self._blocks = list(zip((x.start for x in wanted), self._download(wanted), strict=True))

    def release(self) -> None:
        """Keep only what has been downloaded ahead of the reads since the last call."""
        self._drop_before(self._furthest)
        self._furthest = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> None:
        self._position = offset + (0, self._position, self._version.bytes)[whence]

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> pa.Buffer:
        start = min(self._position, self._version.bytes)
        stop = min(start + size, self._version.bytes)
        try:
            with self.being_read:
                parts = list(self._parts(start, stop))
        except Exception as error:
            self.failure = None if self.closed else error
            raise
        self._position = stop
        if start < self._tail_start:
            self._furthest = max(self._furthest, stop)
        return parts[0] if len(parts) == 1 else pa.py_buffer(b"".join(parts))

    read_buffer = read

    def close(self) -> None:
        self.closed = True

    def _drop_before(self, offset: int) -> None:
        self._blocks = [(at, data) for at, data in self._blocks if at + len(data) > offset]

    def _parts(self, start: int, stop: int) -> Iterator[pa.Buffer]:
        if self._access == "forwards" and start < self._tail_start:
            self._drop_before(start)
        while start < stop:
            offset, block = self._block_at(start, stop)
            if not (part := block[start - offset : stop - offset]):
                raise changed(self._path)  # it has become shorter
            yield part
            start += len(part)

    def _block_at(self, start: int, stop: int) -> tuple[int, pa.Buffer]:
        """Return a block that holds the byte `start`, and its offset."""
        index = bisect_right(self._blocks, start, key=lambda block: block[0])
        if index and start < self._blocks[index - 1][0] + len(self._blocks[index - 1][1]):
            return self._blocks[index - 1]
        if start >= self._tail_start:
            if self._tail is None:
                (self._tail,) = self._download([range(self._tail_start, self._version.bytes)])
            return self._tail_start, self._tail
        limit = self._version.bytes if self._tail is None else self._tail_start
        if index < len(self._blocks):
            limit = self._blocks[index][0]
        (data,) = self._download([range(start, min(max(stop, start + self._ahead), limit))])
        if self._ahead:  # it grows, as many readers want only a file's first lines
            insort(self._blocks, (start, data), key=lambda block: block[0])
            self._ahead = min(4 * max(self._ahead, len(data)), MAX_AHEAD_BYTES)
        return start, data

    def _download(self, ranges: list[range]) -> list[pa.Buffer]:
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
                self._check(system, path)
            missing = [span for span in ranges if span not in found]
            with ThreadPoolExecutor(CONNECTIONS, "download") as pool:
                list((pool.map if missing[1:] else map)(get, missing))
            if self._is_watched or attempts > 1:
                self._check(system, path)

        self._context.run(on_store, self._path, attempt)
        return [found[span] for span in ranges]

    def _check(self, system: fs.FileSystem, path: str) -> None:
        if not self._version.is_same_object(Version.of_object(_open(system, path))):
            raise changed(self._path)


def _open(system: fs.FileSystem, path: str) -> pa.NativeFile:
    """In S3 this is one HEAD request, and leaves nothing to close."""
    return system.open_input_file(path)


@contextmanager
def opened_for(
    access: Access, path: str, version: Version | None = None
) -> Iterator[tuple[pa.NativeFile, ObjectFile | None]]:
    """Yield what `opened` does and, unless the file is on a disk, the object behind that."""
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
    """Open a file to read anywhere in it. Faults are reported as by `reading`.

    An object yields only the bytes of `version`. `UserFile.unchanged` watches a file on a disk.
    """
    with opened_for("forwards", path, version) as (handle, _):
        yield handle


@contextmanager
def opened_stream(
    path: str, compression: str | None, version: Version | None = None
) -> Iterator[pa.NativeFile]:
    """Like `opened`, to read from the start, and decompressed."""
    if local_path(path):
        system, inner = locate(path)
        with reading(path), system.open_input_stream(inner, compression) as stream:
            yield stream
        return
    with opened_for("forwards", path, version) as (handle, file):
        assert file
        _streamed.add(file)
        # Each read of the object takes the interpreter, and a decompressor's are short. The buffer
        # also copies the bytes, so that pyarrow needs no interpreter to free them.
        buffer = 2**20 if compression else MIN_AHEAD_BYTES
        yield pa.input_stream(handle, compression, buffer)


_streamed: WeakSet[ObjectFile] = WeakSet()


@atexit.register
def _end_streams() -> None:
    """The CSV reader reads ahead on a thread of pyarrow's, also once it has been dropped.

    If that thread calls an interpreter that has ended, the process hangs.
    """
    _close(list(_streamed))
    deadline = time.monotonic() + 1
    while _streamed and time.monotonic() < deadline:  # the thread lets go after its next read
        time.sleep(0.02)


def _close(files: list[ObjectFile]) -> None:
    for file in files:
        file.close()
        with file.being_read:
            file.failure = None  # whose traceback would keep it alive
