"""Watches a folder, a glob or an S3 prefix for files that appear, change or go.

Listing a tree of many partitions takes long, and nearly all of it never changes again. So each look
lists only the folders that have changed lately. A **sweep** goes round all folders, a few at each
look, within a fixed share of the time.
"""

import glob
import os
import posixpath
import time
from collections import deque
from collections.abc import Callable, Container, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from heapq import nlargest
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pyarrow import fs

from trainer.core.errors import UserError
from trainer.data.discovery.listing import TABLE_MARKERS, is_visible
from trainer.io.outage import storage_threads
from trainer.io.paths import local_path, on_store

SECOND = 10**9
ACTIVE_NS = 3600 * SECOND  # a folder is listed at every look if it changed so soon before the last
MAX_ACTIVE = 64
FRESH_NS = 600 * SECOND  # a file of this age may still be growing, which its folder does not show
COARSE_NS = 2 * SECOND  # two changes within this time may give a folder on a disk the same mtime
SWEEP_SHARE = 0.02
REMOTE_SWEEP_SHARE = 0.1  # which is nearly all spent waiting
THREADS = 8

_Pattern = tuple[str, ...]  # the parts of a glob that are left to match; () matches all below


class Stat(NamedTuple):
    """A file's size, and its time in nanoseconds since 1970."""

    bytes: int
    modified: int


class Change(NamedTuple):
    """What a file was and is. None means that it was not there, or has gone."""

    before: Stat | None
    now: Stat | None


@dataclass
class _Folder:
    """What is known of one folder."""

    parent: "_Folder | None"
    patterns: frozenset[_Pattern]
    files: dict[str, Stat] = field(default_factory=dict)  # by name
    fresh: list[str] = field(default_factory=list)  # those of the files that may be growing
    folders: set[str] = field(default_factory=set)
    changed_at: int = 0  # the latest change in it or below it
    stamp: int | None = None  # its mtime on a disk, once a further change is sure to alter that


class _Listing(NamedTuple):
    """A folder's entries, hidden ones included."""

    files: dict[str, Stat]
    folders: set[str]
    stamp: int | None = None


def split_glob(entry: str) -> tuple[str, _Pattern]:
    """Return the folder that a glob begins in, and its other parts. A plain folder has none."""
    scheme, separator, path = entry.rpartition("://")
    parts = PurePosixPath(posixpath.normpath(path)).parts
    is_literal = (local := local_path(entry)) and local.exists()
    patterns = (n for n, part in enumerate(parts) if glob.has_magic(part) and not is_literal)
    first = next(patterns, len(parts))
    return scheme + separator + str(PurePosixPath(*parts[:first])), parts[first:]


def real_path(path: str) -> str:
    """Return a path without links, or a URI as it is."""
    return os.path.realpath(local) if (local := local_path(path)) else path


class Tree:
    """The files below a folder, which need not exist yet, without hidden and temporary ones."""

    def __init__(
        self,
        entry: str,
        ignored: Container[str],
        on_marker: Callable[[str], None],
        warn: Callable[[str], None],
    ) -> None:
        """`ignored` has files and folders to leave out, each by its `real_path`.

        `on_marker` is told of each folder that looks like a table's, before any file in it is seen.
        """
        self.root, pattern = split_glob(entry)
        if real_path(self.root) in ignored:
            raise UserError(
                f"data.train: the run writes to {self.root}, and would train on its own files. "
                "To follow the data, give it a folder of its own."
            )
        self._is_local = bool(local_path(self.root))
        self._ignored = ignored
        self._on_marker = on_marker
        self._warn = warn
        self._folders = {self.root: _Folder(None, _with_skips({pattern}))}
        self._active = [self.root]
        self._unlisted = {self.root}
        self._unswept = deque[str]()
        self._changes: dict[str, Change] = {}  # kept through a look that fails
        self._swept_at: float | None = None  # None until the first look is complete
        self._credit = 0.0  # seconds that the sweep may take

    def look(self) -> dict[str, Change]:
        """Return the changes since the last look, by path. The first look finds every file."""
        if self._swept_at is not None:
            self._visit(self._active, is_thorough=False)
            self._sweep(self._swept_at)
        has_new_folders = bool(self._unlisted)
        while self._unlisted:
            self._visit(list(self._unlisted), is_thorough=True)
        self._swept_at = time.monotonic()
        if self._changes or has_new_folders:
            since = self._folders[self.root].changed_at - ACTIVE_NS
            latest = nlargest(MAX_ACTIVE, self._folders, lambda x: self._folders[x].changed_at)
            self._active = [path for path in latest if self._folders[path].changed_at >= since]
        changes, self._changes = self._changes, {}
        return changes

    def files(self) -> Iterator[tuple[str, Stat]]:
        """Yield every file's path and stat, as last seen."""
        for path, folder in self._folders.items():
            yield from ((posixpath.join(path, name), x) for name, x in folder.files.items())

    def _sweep(self, last: float) -> None:
        """Go on round the folders for as long as the credit lasts, and at most once."""
        share = SWEEP_SHARE if self._is_local else REMOTE_SWEEP_SHARE
        self._credit = min(self._credit + share * (time.monotonic() - last), 1)
        self._unswept = self._unswept or deque(self._folders)
        while self._unswept and self._credit > 0:
            began = time.monotonic()
            path = self._unswept.popleft()
            if self._is_local or path not in self._active:  # a store's listing is always thorough
                self._visit([path], is_thorough=True)
            self._credit -= time.monotonic() - began

    def _visit(self, paths: list[str], is_thorough: bool) -> None:
        paths = [path for path in paths if path in self._folders]
        if self._is_local:
            listings = [self._list_disk(path, is_thorough) for path in paths]
        else:
            with storage_threads(THREADS, "list") as pool:
                listings = list(pool.map(_list_store, paths))
        for path, listing in zip(paths, listings, strict=True):
            if listing and path in self._folders:
                self._update(path, listing)
            self._unlisted.discard(path)

    def _list_disk(self, path: str, is_thorough: bool) -> _Listing | None:
        """Unless it `is_thorough`, old files are not looked at. None means that nothing changed."""
        folder = self._folders[path]
        local = Path(local_path(path) or path)
        known = {} if is_thorough else folder.files
        try:
            stamp = local.stat().st_mtime_ns
            has_same_names = stamp == folder.stamp and not is_thorough
            if has_same_names and all(_stat(local / name) == known[name] for name in folder.fresh):
                return None
            is_settled = time.time_ns() - stamp > COARSE_NS
            listing = _Listing({}, set(), stamp if is_settled else None)
            fresh = set(folder.fresh)
            with os.scandir(local) as entries:
                for entry in entries:
                    if entry.name in known and entry.name not in fresh:
                        listing.files[entry.name] = known[entry.name]
                    elif entry.is_dir():
                        listing.folders.add(entry.name)
                    elif stat := _stat(entry):
                        listing.files[entry.name] = stat
        except FileNotFoundError:
            return _Listing({}, set())
        except NotADirectoryError:
            if folder.parent:
                return _Listing({}, set())
            raise UserError(f"data.train: {path} is a file. To follow, name a folder.") from None
        except PermissionError:
            if not folder.parent:
                raise
            self._warn(f"{path} may not be listed, so its files are not trained on.")
            return None
        return listing

    def _update(self, path: str, listing: _Listing) -> None:
        folder = self._folders[path]
        if (listing.folders - folder.folders) & {*TABLE_MARKERS}:
            self._on_marker(path)
        real = real_path(path)

        def is_wanted(name: str) -> bool:
            return is_visible(name) and posixpath.join(real, name) not in self._ignored

        files = {
            name: stat
            for name, stat in listing.files.items()
            if name in folder.files or (is_wanted(name) and () in _below(folder.patterns, name))
        }
        now = time.time_ns()
        is_first_look = self._swept_at is None
        changed_at = 0
        for name in files.keys() | folder.files.keys() if files != folder.files else ():
            if (stat := files.get(name)) != folder.files.get(name):
                self._note(posixpath.join(path, name), folder.files.get(name), stat)
                if stat:
                    changed_at = max(changed_at, min(stat.modified, now) if is_first_look else now)
        for name in folder.folders - listing.folders:
            self._forget(posixpath.join(path, name))
        for name in filter(is_wanted, listing.folders - folder.folders):
            if patterns := _below(folder.patterns, name):
                child = posixpath.join(path, name)
                self._folders[child] = _Folder(folder, patterns)
                self._unlisted.add(child)
        if path in self._unlisted and not (is_first_look and (files or listing.folders)):
            changed_at = now  # a new folder is about to get files
        folder.files = files
        folder.fresh = [name for name, stat in files.items() if stat.modified > now - FRESH_NS]
        folder.folders = listing.folders
        folder.stamp = listing.stamp
        above: _Folder | None = folder
        while above and above.changed_at < changed_at:
            above.changed_at = changed_at
            above = above.parent

    def _forget(self, path: str) -> None:
        if folder := self._folders.pop(path, None):
            self._unlisted.discard(path)
            for name, stat in folder.files.items():
                self._note(posixpath.join(path, name), stat, None)
            for name in folder.folders:
                self._forget(posixpath.join(path, name))

    def _note(self, path: str, before: Stat | None, now: Stat | None) -> None:
        earlier = self._changes.get(path)
        self._changes[path] = Change(earlier.before if earlier else before, now)


def _stat(file: Path | os.DirEntry[str]) -> Stat | None:
    with suppress(FileNotFoundError):  # it has just been renamed, or is a broken link
        status = file.stat()
        return Stat(status.st_size, status.st_mtime_ns)
    return None


def _list_store(folder: str) -> _Listing:
    def entries(system: fs.FileSystem, path: str) -> list[fs.FileInfo]:
        return list(system.get_file_info(fs.FileSelector(path, allow_not_found=True)))

    found = on_store(folder, entries)
    files = {x.base_name: Stat(x.size, x.mtime_ns) for x in found if x.is_file}
    return _Listing(files, {x.base_name for x in found if not x.is_file})


def _below(patterns: frozenset[_Pattern], name: str) -> frozenset[_Pattern]:
    """Return what is left of the patterns once they have matched a file's or a folder's name."""
    left = set()
    for pattern in patterns:
        if not pattern or pattern[0] == "**":
            left.add(pattern)
        elif PurePosixPath(name).match(pattern[0]):
            left.add(pattern[1:])
    return _with_skips(left)


def _with_skips(patterns: set[_Pattern]) -> frozenset[_Pattern]:
    """Add what each pattern is if its leading ** stand for no folder."""
    found = set(patterns)
    for pattern in patterns:
        while pattern and pattern[0] == "**":
            pattern = pattern[1:]
            found.add(pattern)
    return frozenset(found)
