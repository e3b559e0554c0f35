"""Tells whether a resumed run has the files that it trained on before, even if they have moved.

A checkpoint records each file's size, version and checksum. A file with the same size and version
is taken to be unchanged, and any other is read for its checksum. A new run does not wait for the
checksums of its training files: threads take them while it trains.
"""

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
    # As in `Version`. Old checkpoints lack them, and have a checksum from `_checksum_of_ends`.
    modified: int | None = field(default=None, compare=False)
    tag: str | None = field(default=None, compare=False)
    constants: dict[str, str | None] = field(default_factory=dict)  # as in `UserFile`


Fingerprints = dict[str, list[Fingerprint]]  # by split


class Checksums:
    """The fingerprints of a run's files. Those of new training files are taken while it trains.

    `change` describes how the training files differ from the recorded ones, if they do.
    """

    def __init__(
        self, files: Mapping[str, Sequence[UserFile]], recorded: Fingerprints, note: Note = print
    ) -> None:
        """Read the files whose size, time or tag is not as `recorded`, but no new training file.

        `recorded` comes from the checkpoint that the run resumes from, and is empty in a new run.
        """
        self._train = files["train"]
        self._known: Fingerprints = {}
        self._stop = threading.Event()
        self._is_store_down = False  # an outage has lasted, so no other file is worth a try
        self._reads: list[Future[None]] = []
        self._note = note
        with self._threads() as pool:
            for split, listed in files.items():
                earlier = recorded.get(split, [])
                fingerprint = partial(
                    self._fingerprint, split_files=len(earlier), may_defer=split == "train"
                )
                padded = [*earlier, *[None] * len(listed)]  # a new file has no earlier one
                self._known[split] = list(pool.map(fingerprint, listed, padded))
        self.change = _first_change(recorded["train"], self._known["train"]) if recorded else None

    def fingerprints(self) -> Fingerprints:
        """Return a copy of the fingerprints. A training file's may still lack its checksum."""
        return {split: list(known) for split, known in self._known.items()}

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Within this context, threads take the checksums that are still missing."""
        with self._threads() as pool:
            self._reads = [pool.submit(self._take_checksum, n) for n in self._unread()]
            yield

    @property
    def is_reading(self) -> bool:
        return not all(read.done() for read in self._reads)

    def finish(self) -> list[str]:
        """Wait for the checksums, and return the files that changed or failed as they were read."""
        wait(self._reads)
        self._is_store_down = False
        for n in self._unread():  # a store that was out of reach may be back
            self._take_checksum(n)
        return [self._train[n].path for n in self._unread()]

    @contextmanager
    def _threads(self) -> Iterator[ThreadPoolExecutor]:
        """Yield a pool whose reads stop at their next block on exit, so Ctrl-C is not delayed."""
        self._stop.clear()
        with storage_threads(THREADS, "checksum") as pool:
            try:
                yield pool
            finally:
                self._stop.set()

    def _fingerprint(
        self, file: UserFile, earlier: Fingerprint | None, split_files: int, may_defer: bool
    ) -> Fingerprint:
        """Return a file's fingerprint, which equals the `earlier` one only if the content does.

        `earlier` was recorded at the same index of the split, as one of `split_files`. With
        `may_defer`, the checksum is left for later, unless the comparison needs it.
        """
        unread = _with_checksum(file, None)
        if earlier and earlier.bytes == unread.bytes:
            if _has_same_version(earlier, unread):
                return replace(unread, checksum=earlier.checksum)
            is_old_format = earlier.modified is None
            if is_old_format and earlier.checksum == _checksum_of_ends(file.path, split_files):
                return replace(earlier, path=file.path)
            may_defer = may_defer and earlier.checksum is None
        if may_defer:
            return unread
        if unread.bytes >= NOTED_BYTES:
            self._note(f"Reading {file.path} for its checksum.")
        return _with_checksum(file, _checksum(file, self._stop))

    def _unread(self) -> list[int]:
        """Return the indices of the training files that have no checksum of their whole content."""
        known = self._known["train"]
        return [n for n, x in enumerate(known) if x.checksum is None or x.modified is None]

    def _take_checksum(self, n: int) -> None:
        """Take a training file's checksum. A failure is left for the workers to report."""
        try:
            if not self._is_store_down and (checksum := _checksum(self._train[n], self._stop)):
                self._known["train"][n] = _with_checksum(self._train[n], checksum)
        except RunError:
            self._is_store_down = True
        except UserError:
            return


def _has_same_version(old: Fingerprint, new: Fingerprint) -> bool:
    """Compare tags and times. For an object only the ETag counts, as a copy changes its time."""
    is_object = not local_path(new.path) and bool(new.tag)
    return old.tag == new.tag and (is_object or old.modified == new.modified)


def _first_change(earlier: list[Fingerprint], now: list[Fingerprint]) -> str | None:
    """Describe the first file that differs or may differ, for a message."""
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
    """Return the checksum of the whole file, or None if `stop` was set before the end."""
    if stop.is_set():
        return None
    blocks = file.unchanged(blocks_of(file.path, file.version))
    checksum = checksum_of(takewhile(lambda _: not stop.is_set(), blocks))
    return None if stop.is_set() else checksum


def blocks_of(path: str, version: Version | None = None) -> Iterator[bytes]:
    """Yield a file's bytes in blocks, for `checksum_of`."""
    with opened(path, version) as handle:
        yield from iter(partial(handle.read, READ_BYTES), b"")


def checksum_of(blocks: Iterable[bytes]) -> str:
    digest = xxhash.xxh3_64()
    for block in blocks:
        digest.update(block)
    return digest.hexdigest()


def _checksum_of_ends(path: str, split_files: int) -> str:
    """Return the checksum of old checkpoints: of both ends of each file, 256 MiB in a split."""
    share = max(2**28 // split_files, 2**16)
    with opened(path) as file:
        size = file.size()
        head = min(size, share) // 2
        tail = min(size, share) - head
        return xxhash.xxh3_64_hexdigest(file.read_at(head, 0) + file.read_at(tail, size - tail))
