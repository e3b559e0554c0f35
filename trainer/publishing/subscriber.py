"""A server's side of publishing: it follows a folder, and swaps in each version whole."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from trainer.checkpoint.manifest import MISSING, CorruptCheckpointError
from trainer.core.errors import RunError, UserError
from trainer.io.folder import Folder, reason
from trainer.io.run_files import CONFIG
from trainer.publishing.deltas import read_delta
from trainer.publishing.full_exports import FullExport
from trainer.publishing.index import INDEX, Entry, Index
from trainer.serving.export import Export
from trainer.serving.spec import SPEC

VERIFY_SECONDS = 0.5  # for a full export's checksums, between two looks for new deltas
RETRY_SECONDS = 2  # before damaged files are read again, unless there is a new version


class Version(NamedTuple):
    """A model that can be served. A plain export is version 1."""

    number: int
    export: Export
    published_at: float  # Unix time


class _Loaded(NamedTuple):
    """A full export with the deltas after it, up to `entry`."""

    base: Entry
    entry: Entry
    export: Export


class ModelSource:
    """The newest whole model of an export or a publishing folder, which need not exist yet.

    One thread calls `refresh`, and any may read the attributes.

    Attributes:
        current: What to serve. Read it once for each request, so that none mixes two versions.
        newest: The number of the newest version that is published.
        problem: Why `current` is behind that, or not to be trusted.
    """

    def __init__(self, location: str, device: str = "cpu") -> None:
        self.current: Version | None = None
        self.newest: int | None = None
        self.problem: str | None = None
        self._folder = Folder(location, patience=0)  # the next refresh is the retry
        self._device = device
        self._is_plain = False
        self._index = Index()
        self._loaded: _Loaded | None = None
        self._fulls: dict[tuple[str, int], FullExport] = {}  # the one in use, and those tried
        self._begun: Entry | None = None  # a later full export, which is being verified
        self._problems: list[str] = []
        self._retry_at = 0.0

    def refresh(self) -> None:
        """Catch up as far as the files allow. Raise `UserError` only if nothing can ever come."""
        if self._is_plain:
            return
        try:
            if not self.current and self._opened_as_plain():
                return
            index = Index.read(self._folder)
            if self.current and not index.versions:
                raise CorruptCheckpointError(INDEX, MISSING)
        except (CorruptCheckpointError, OSError) as error:
            self.problem = self._described(error)
            return
        except UserError as error:
            if not self.current:
                raise
            self.problem = str(error)
            return
        if index != self._index or time.monotonic() >= self._retry_at:
            self._index = index
            self.newest = index.newest.number if index.newest else None
            self._catch_up()
        self.problem = next(iter(self._problems), None)

    def close(self) -> None:
        for full in self._fulls.values():
            full.close()

    def _opened_as_plain(self) -> bool:
        if self._folder.has(CONFIG):
            raise UserError(
                f"{self._folder} is a run's folder. Serve what `shardline export` makes of it, or "
                "train with publish.dir."
            )
        if self._folder.has(SPEC):
            export = Export.open(str(self._folder), self._device)
            export.warm_up()
            self.current = Version(1, export, time.time())
            self.newest = 1
            self.problem = None
            self._is_plain = True
        return self._is_plain

    def _catch_up(self) -> None:
        """Apply new deltas, and then move to the newest full export that is not damaged.

        That is an older one if the export in use fails its checksums. One that is being verified
        goes first, or a server would never finish any while they come faster than that.
        """
        self._problems = []
        if self._loaded:
            self._serve(self._with_deltas(self._loaded))
        kept = set()
        fulls = self._index.fulls[::-1]
        begun, self._begun = self._begun, None
        if begun and begun.key not in (entry.key for entry in fulls):
            self._problems.append(f"Version {begun.number} was replaced before it was verified.")
        for entry in sorted(fulls, key=lambda entry: not begun or entry.key != begun.key):
            kept.add(entry.key)
            with self._noting_faults():
                self._move_to(entry)
                break
        if self._loaded:
            kept.add(self._loaded.base.key)
        for key in self._fulls.keys() - kept:
            self._fulls.pop(key).close()
        self._retry_at = time.monotonic() + RETRY_SECONDS * bool(self._problems)

    def _move_to(self, entry: Entry) -> None:
        """Take one turn at verifying a full export, and serve it once that is done.

        A server that has no model yet does not wait for the end of that.
        """
        if entry.key not in self._fulls:
            self._fulls[entry.key] = FullExport(self._folder, entry)
        full = self._fulls[entry.key]
        full.verify(VERIFY_SECONDS)
        loaded = self._loaded
        if loaded and (entry.key == loaded.base.key or not full.is_verified):
            self._begun = entry if entry.number > loaded.base.number else None
            return
        if full.can_open:
            export = full.open(self._device, loaded.export if loaded else None)
            moved = self._with_deltas(_Loaded(entry, entry, export))
            is_same_chain = loaded and loaded.entry.chain == entry.chain
            if loaded and is_same_chain and moved.entry.number < loaded.entry.number:
                del self._fulls[entry.key]  # a delta was damaged after it was applied
            else:
                self._serve(moved)

    def _with_deltas(self, loaded: _Loaded) -> _Loaded:
        """Return the model after all deltas that follow, up to the first that is damaged."""
        with self._noting_faults():
            for entry in self._index.after(loaded.entry):
                export = read_delta(self._folder, entry).applied_to(loaded.export)
                loaded = _Loaded(loaded.base, entry, export)
        return loaded

    def _serve(self, loaded: _Loaded) -> None:
        if loaded is not self._loaded:
            loaded.export.warm_up()
            self._loaded = loaded
            self.current = Version(loaded.entry.number, loaded.export, loaded.entry.time)

    @contextmanager
    def _noting_faults(self) -> Iterator[None]:
        try:
            yield
        except (CorruptCheckpointError, OSError, RunError, UserError) as error:
            self._problems.append(self._described(error))

    def _described(self, error: Exception) -> str:
        if isinstance(error, CorruptCheckpointError):
            name, fault = error.args
            return f"{self._folder.path(name)} {fault}."
        if isinstance(error, OSError):
            return f"Cannot read {self._folder}: {reason(error)}."
        return str(error)
