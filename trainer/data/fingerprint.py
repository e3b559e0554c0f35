"""Tells whether a run's files are those that it has read before, wherever they now lie."""

import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import takewhile, zip_longest

import xxhash

from trainer.core.errors import RunError, UserError
from trainer.data.discovery.listing import Note
from trainer.data.sources.source import UserFile
from trainer.io.object_file import opened
from trainer.io.outage import storage_threads
from trainer.io.paths import local_path
from trainer.io.version import Version

THREADS = 4
READ_BYTES = 2**24
NOTED_BYTES = 2**30  # the user is told why the start waits for a file of this size


@dataclass(frozen=True)
class Fingerprint:
    """One data file, as a checkpoint records it. Equal ones have the same content."""

    path: str = field(compare=False)
    bytes: int
    checksum: str | None  # None: the checkpoint was saved before the whole file had been read
    # As in `Version`. Without them, the checksum is one of `_checksum_of_ends`.
    modified: int | None = field(default=None, compare=False)
    tag: str | None = field(default=None, compare=False)
    constants: dict[str, str | None] = field(default_factory=dict)  # from its folders' names


Fingerprints = dict[str, list[Fingerprint]]  # by split


class Checksums:
    """The fingerprints of a run's files. Those of new training files are taken while it trains."""

    def __init__(
        self, files: Mapping[str, Sequence[UserFile]], recorded: Fingerprints, note: Note = print
    ) -> None:
        """Read the files whose size, time or tag is not as `recorded`, but no new training file."""
        self._train = files["train"]
        self._known: Fingerprints = {}
        self._stop = threading.Event()
        self._is_store_out = False  # for so long that no other file is worth a try
        self._reads: list[Future[None]] = []
        self._note = note
        with self._threads() as pool:
            for split, listed in files.items():
                earlier = recorded.get(split, [])
                take = partial(self._fingerprint, among=len(earlier), may_wait=split == "train")
                found = pool.map(take, listed, [*earlier, *[None] * len(listed)])
                self._known[split] = list(found)
        self.change = _first_change(recorded["train"], self._known["train"]) if recorded else None

    def fingerprints(self) -> Fingerprints:
        """Return all that is known by now."""
        return {split: list(known) for split, known in self._known.items()}

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Meanwhile, threads take the checksums that are still missing."""
        with self._threads() as pool:
            self._reads = [pool.submit(self._read, n) for n in self._unread()]
            yield

    @property
    def is_reading(self) -> bool:
        return not all(read.done() for read in self._reads)

    def finish(self) -> list[str]:
        """Wait for the checksums, and return the files that changed or failed as they were read."""
        wait(self._reads)
        self._is_store_out = False
        for n in self._unread():  # a store that was out of reach may be back
            self._read(n)
        return [self._train[n].path for n in self._unread()]

    @contextmanager
    def _threads(self) -> Iterator[ThreadPoolExecutor]:
        """They stop at their next block when this is left, so that Ctrl-C waits for no file."""
        self._stop.clear()
        with storage_threads(THREADS, "checksum") as pool:
            try:
                yield pool
            finally:
                self._stop.set()

    def _fingerprint(
        self, file: UserFile, earlier: Fingerprint | None, among: int, may_wait: bool
    ) -> Fingerprint:
        """Return a file's, which equals the `earlier` one in its place only if the content does."""
        unread = _with_checksum(file, None)
        if earlier and earlier.bytes == unread.bytes:
            if _has_same_version(earlier, unread):
                return replace(unread, checksum=earlier.checksum)
            if earlier.modified is None and earlier.checksum == _checksum_of_ends(file.path, among):
                return replace(earlier, path=file.path)
            may_wait = may_wait and earlier.checksum is None
        if may_wait:
            return unread
        if unread.bytes >= NOTED_BYTES:
            self._note(f"Reading {file.path} for its checksum.")
        return _with_checksum(file, _checksum(file, self._stop))

    def _unread(self) -> list[int]:
        known = self._known["train"]
        return [n for n, x in enumerate(known) if x.checksum is None or x.modified is None]

    def _read(self, n: int) -> None:
        """The workers report a failure, if they still need the file."""
        try:
            if not self._is_store_out and (checksum := _checksum(self._train[n], self._stop)):
                self._known["train"][n] = _with_checksum(self._train[n], checksum)
        except RunError:
            self._is_store_out = True
        except UserError:
            return


def _has_same_version(old: Fingerprint, new: Fingerprint) -> bool:
    """An object's ETag is enough, as its time changes with each upload or copy."""
    is_object = not local_path(new.path) and bool(new.tag)
    return old.tag == new.tag and (is_object or old.modified == new.modified)


def _first_change(earlier: list[Fingerprint], now: list[Fingerprint]) -> str | None:
    for old, new in zip_longest(earlier, now):
        if old != new:
            was, is_now = (f"{f.path} ({f.bytes:,} bytes)" if f else "no file" for f in (old, new))
            return f"{was} has changed" if was == is_now else f"it has {is_now} in place of {was}"
        # Moving a file changes its tag, and keeps its time.
        has_moved = old.path != new.path and old.modified == new.modified
        if old.checksum is None and not (_has_same_version(old, new) or has_moved):
            return (
                f"{new.path} may have changed: its time or ETag is not that of {old.path}, whose "
                "checksum was not yet known at that step"
            )
    return None


def _with_checksum(file: UserFile, checksum: str | None) -> Fingerprint:
    version = file.version or Version.of(file.path)
    return Fingerprint(
        file.path, version.bytes, checksum, version.modified, version.tag, dict(file.constants)
    )


def _checksum(file: UserFile, stop: threading.Event) -> str | None:
    """Return that of the whole file, or None if it was stopped."""
    if stop.is_set():
        return None
    blocks = file.unchanged(blocks_of(file.path, file.version))
    checksum = checksum_of(takewhile(lambda _: not stop.is_set(), blocks))
    return None if stop.is_set() else checksum


def blocks_of(path: str, version: Version | None = None) -> Iterator[bytes]:
    with opened(path, version) as handle:
        yield from iter(partial(handle.read, READ_BYTES), b"")


def checksum_of(blocks: Iterable[bytes]) -> str:
    digest = xxhash.xxh3_64()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def _checksum_of_ends(path: str, among: int) -> str:
    """A checkpoint without files' times covers 256 MiB of a split: both ends of each file."""
    share = max(2**28 // among, 2**16)
    with opened(path) as file:
        size = file.size()
        head = min(size, share) // 2
        tail = min(size, share) - head
        return xxhash.xxh3_64_hexdigest(file.read_at(head, 0) + file.read_at(tail, size - tail))
