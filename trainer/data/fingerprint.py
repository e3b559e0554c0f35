"""Tells whether a run's files are those that it has read before, wherever they now lie."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import zip_longest

import xxhash

from trainer.data.files import opened
from trainer.data.user_file import UserFile
from trainer.data.version import Version
from trainer.errors import UserError

THREADS = 4
READ_BYTES = 2**24


@dataclass(frozen=True)
class Fingerprint:
    """One data file, as a checkpoint records it. Equal ones have the same content."""

    path: str = field(compare=False)
    bytes: int
    checksum: str | None  # None: the checkpoint was saved before the whole file had been read
    # As in `Version`. Without them, the checksum is one of `_checksum_of_ends`.
    modified: int | None = field(default=None, compare=False)
    tag: str | None = field(default=None, compare=False)


Fingerprints = dict[str, list[Fingerprint]]  # by split


class Checksums:
    """The fingerprints of a run's files. Those of new training files are taken while it trains."""

    def __init__(self, files: Mapping[str, Sequence[UserFile]], recorded: Fingerprints) -> None:
        """Read the files whose size, time or tag is not as `recorded`, but no new training file."""
        self._train = files["train"]
        self._known: Fingerprints = {}
        self._stop = threading.Event()
        self._reads: list[Future[None]] = []
        with ThreadPoolExecutor(THREADS) as pool:
            for split, listed in files.items():
                earlier = recorded.get(split, [])
                take = partial(_fingerprint, among=len(earlier), may_wait=split == "train")
                found = pool.map(take, listed, [*earlier, *[None] * len(listed)])
                self._known[split] = list(found)
        self.change = _first_change(recorded["train"], self._known["train"]) if recorded else None

    def fingerprints(self) -> Fingerprints:
        """Return all that is known by now."""
        return {split: list(known) for split, known in self._known.items()}

    @contextmanager
    def reading(self) -> Iterator[None]:
        """Meanwhile, threads take the checksums that are still missing."""
        self._stop.clear()
        with ThreadPoolExecutor(THREADS, "checksum") as pool:
            self._reads = [pool.submit(self._read, n) for n in self._unread()]
            try:
                yield
            finally:
                self._stop.set()

    @property
    def is_reading(self) -> bool:
        return not all(read.done() for read in self._reads)

    def finish(self) -> list[str]:
        """Wait for the checksums, and return the files that changed or failed as they were read."""
        wait(self._reads)
        for n in self._unread():  # a store that was out of reach may be back
            self._read(n)
        return [self._train[n].path for n in self._unread()]

    def _unread(self) -> list[int]:
        known = self._known["train"]
        return [n for n, x in enumerate(known) if x.checksum is None or x.modified is None]

    def _read(self, n: int) -> None:
        with suppress(UserError):  # the workers report it, if they still need the file
            if checksum := _checksum(self._train[n], self._stop):
                self._known["train"][n] = _with_checksum(self._train[n], checksum)


def _fingerprint(
    file: UserFile, earlier: Fingerprint | None, among: int, may_wait: bool
) -> Fingerprint:
    """Return a file's, which equals the `earlier` one in its place only if the content does."""
    unread = _with_checksum(file, None)
    if earlier and earlier.bytes == unread.bytes:
        if (earlier.modified, earlier.tag) == (unread.modified, unread.tag):
            return replace(unread, checksum=earlier.checksum)
        if earlier.modified is None and earlier.checksum == _checksum_of_ends(file.path, among):
            return replace(earlier, path=file.path)
        may_wait = may_wait and earlier.checksum is None
    return unread if may_wait else _with_checksum(file, _checksum(file))


def _first_change(earlier: list[Fingerprint], now: list[Fingerprint]) -> str | None:
    for old, new in zip_longest(earlier, now):
        if old != new:
            was, is_now = (f"{f.path} ({f.bytes:,} bytes)" if f else "no file" for f in (old, new))
            return f"{was} has changed" if was == is_now else f"it has {is_now} in place of {was}"
        if old.checksum is None and old.modified != new.modified:
            return (
                f"{new.path} has another time than {old.path} had, whose checksum was not yet "
                "known at that step. Put it back with its time, as `cp -p` does"
            )
    return None


def _with_checksum(file: UserFile, checksum: str | None) -> Fingerprint:
    version = file.version or Version.of(file.path)
    return Fingerprint(file.path, version.bytes, checksum, version.modified, version.tag)


def _checksum(file: UserFile, stop: threading.Event | None = None) -> str | None:
    """Return that of the whole file, or None if it was stopped."""
    digest = xxhash.xxh3_64()
    if stop and stop.is_set():
        return None
    with opened(file.path) as handle:
        for block in file.unchanged(iter(partial(handle.read, READ_BYTES), b"")):
            if stop and stop.is_set():
                return None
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
