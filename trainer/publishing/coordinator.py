"""The driver's half of publishing: it orders each version's snapshots, and commits them.

A delta is committed as soon as the workers have written it. A full export takes longer, as it is
made from a snapshot of all rows by the code of `shardline export`. So a version that gets a full
export gets a delta too, and running servers never wait for an export.
"""

import re
import shutil
import threading
import time
import uuid
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from trainer.checkpoint.coordinator import SaveOrder
from trainer.checkpoint.manifest import CorruptCheckpointError, File, checksum
from trainer.checkpoint.reader import CheckpointReader
from trainer.checkpoint.tensor_file import read_verified
from trainer.checkpoint.writer import Written
from trainer.config import Config
from trainer.core.errors import RunError, UserError
from trainer.data.catalogue import Catalogue
from trainer.embeddings.tables.dirty import ToPublish
from trainer.export.export import write_export
from trainer.export.model import DenseProgram
from trainer.io.folder import Folder, reason, sync
from trainer.io.lock import Lock, locked
from trainer.io.run_files import CONFIG, PARTIAL_SUFFIX
from trainer.io.scratch import scratch_folder
from trainer.publishing.index import (
    DELTA,
    FULL,
    INDEX,
    Delta,
    Entry,
    Full,
    Index,
    Kind,
    folder_name,
    owner_of,
    write_listing,
)
from trainer.runtime.memory_stats import node_ram
from trainer.serving.spec import SPEC

PATIENCE_SECONDS = 10  # with an object store; a later version is better than a late one
KEPT_FULLS = 2  # servers move to the newest while the one before is still there
SMALL_DELTAS_BYTES = 2**26  # a server applies so much in less time than it takes to start
READ_BACK_SECONDS = 0.05  # after each delta, for the checksums of it and of earlier ones
RAM_SHARE = 0.1  # for a table that is being exported; a larger one goes through the disk


class PublishError(Exception):
    """A version could not be published. Training goes on, and the next version makes up for it."""


@dataclass(frozen=True)
class Publication:
    """A version that is under way, with the workers' orders. The delta's snapshot comes first."""

    entry: Entry
    delta: SaveOrder | None
    full: SaveOrder | None


@contextmanager
def publishing(config: Config) -> Iterator["PublishCoordinator"]:
    """Lock `publish.dir` for this run, or refuse it."""
    assert config.publish.dir
    folder = Folder(config.publish.dir)
    other = {SPEC: "an export", CONFIG: "a run"}
    kind = "a run" if config.publish.dir == config.run.dir else None
    if kind := kind or next((kind for name, kind in other.items() if folder.has(name)), None):
        raise UserError(f"publish.dir: {folder} holds {kind}. Choose a folder of its own.")
    program = DenseProgram(config)  # now, so that a model that cannot be served is not trained
    if program.refusal:
        raise UserError(f"publish.dir: {program.refusal}")
    with locked(folder, "publish.dir") as lock:
        versions = PublishCoordinator(config, program, lock)
        try:
            yield versions
        finally:
            versions.close()


class PublishCoordinator:
    """Writes the versions of one run. Deltas and full exports may be committed on two threads."""

    def __init__(self, config: Config, program: DenseProgram, lock: Lock) -> None:
        assert config.publish.dir
        self.folder = Folder(config.publish.dir, PATIENCE_SECONDS)
        # Every item's vector changes with the dense model, and only an export computes them.
        self._max_deltas = 0 if config.retrieval else config.publish.max_deltas
        self.program = program
        self._dims = {name: table.dim for name, table in config.tables.items()}
        self._lock = lock
        self._is_closed = False
        self._mutex = threading.Lock()  # guards the index and the removal of files
        names = self.folder.sizes()
        numbers = [owner[1] for name in names if (owner := owner_of(name))]
        try:
            self.index = Index.read(self.folder)
        except CorruptCheckpointError:
            if not numbers:
                raise UserError(
                    f"publish.dir: {self.folder.path(INDEX)} is not Shardline's. Choose a folder "
                    "of its own."
                ) from None
            self.index = Index()
        for name in filter(re.compile(re.escape(INDEX) + PARTIAL_SUFFIX).fullmatch, names):
            self.folder.remove(name)  # a kill has left it
        self._number = max([0, *numbers, *(entry.number for entry in self.index.versions)])
        self._unfinished: set[tuple[str, int]] = set()  # the folders that are being written
        self._chain: str | None = None  # None if the next version cannot be a delta
        self.loss: PublishError | None = None  # of a file that the newest versions need
        self._sizes: dict[int, dict[str, int]] = {}  # of each version's files, as they were written
        self._to_read_back: deque[File] = deque()  # the deltas' files, which take turns
        self._last_full = 0  # the version whose export was last begun
        self._full_bytes = 0
        self._delta_bytes = 0  # since that version

    @property
    def is_exporting(self) -> bool:
        return any(kind == "full" for kind, _ in list(self._unfinished))

    @property
    def needs_full(self) -> bool:
        """Whether the next version can have no delta."""
        return not (self._chain and self._max_deltas)

    def start_over(self) -> None:
        """Begin a new chain with the next version, as new workers do not know what was sent."""
        self._chain = None

    def close(self) -> None:
        """Keep an export that is still being made from touching what may be another run's soon."""
        self._is_closed = True

    def begin(self, step: int) -> Publication:
        """Number the next version, and return its orders."""
        # The export's thread may end the chain at any moment, which must not be undone here.
        chain = self._chain if self._max_deltas else None
        has_delta = bool(chain)
        if not chain:
            chain = self._chain = uuid.uuid4().hex[:16]
            self.loss = None
        is_long = self._number - self._last_full + 1 >= self._max_deltas
        is_large = self._delta_bytes > 2 * self._full_bytes + SMALL_DELTAS_BYTES
        has_full = not has_delta or ((is_long or is_large) and not self.is_exporting)
        self._number += 1
        if has_full:
            self._last_full = self._number
            self._delta_bytes = 0
            self._unfinished.add(("full", self._number))
        return Publication(
            Entry(number=self._number, chain=chain, step=step, time=time.time()),
            self._order("delta", ToPublish.CHANGED) if has_delta else None,
            self._order("staging", ToPublish.ALL) if has_full else None,
        )

    def abandon(self, entry: Entry, kind: Kind) -> None:
        """Give up a delta or a full export. The next commit removes its files."""
        self._unfinished -= {(x, entry.number) for x in (kind, kind.replace("full", "staging"))}
        if self._chain == entry.chain:
            self.start_over()

    def commit_delta(self, entry: Entry, parts: Sequence[Written]) -> int:
        """Publish the delta that the workers have written, and return its bytes."""
        with self._committing(entry, "delta", parts):
            chunks = [chunk for part in parts for chunk in part.chunks]
            dense = parts[0].others["dense"]
            delta = Delta(chunks=chunks, dense=dense, dims=self._dims, horizons=parts[0].horizons)
            name = f"{folder_name('delta', entry.number)}/{DELTA}"
            listing = write_listing(self.folder, name, delta)
            self._list(entry, "delta", listing, delta.files)
        self._read_back([listing, *delta.files])
        if entry.number > self._last_full:
            self._delta_bytes += sum(chunk.bytes for chunk in chunks)
        return sum(file.bytes for file in delta.files)

    def commit_full(
        self,
        entry: Entry,
        saved: CheckpointReader,
        parts: Sequence[Written] = (),
        catalogue: Catalogue | None = None,
    ) -> int:
        """Publish the export of a checkpoint, or of the workers' `parts`. Return its bytes."""
        name = folder_name("full", entry.number)
        with self._committing(entry, "full", parts), self._local_folder(name) as local:
            ram = int(RAM_SHARE * node_ram())
            write_export(saved, local, None, {}, ram, catalogue, self.program)
            paths = sorted(path for path in local.rglob("*") if path.is_file())
            files = [self._keep(path, f"{name}/{path.relative_to(local)}") for path in paths]
            listing = write_listing(self.folder, f"{name}/{FULL}", Full(files=files))
            self._unfinished.discard(("staging", entry.number))
            self._list(entry, "full", listing, files)
        self._full_bytes = sum(file.bytes for file in files)
        return self._full_bytes

    def _order(self, kind: Kind, since: ToPublish) -> SaveOrder:
        self._unfinished.add((kind, self._number))
        prefix = f"{folder_name(kind, self._number)}/{uuid.uuid4().hex[:8]}"
        return SaveOrder(self.folder, prefix, since)

    @contextmanager
    def _committing(self, entry: Entry, kind: Kind, parts: Sequence[Written]) -> Iterator[None]:
        """Turn a fault of the storage into a `PublishError`, and free the room that it took."""
        try:
            if fault := next(filter(None, (part.fault for part in parts)), None):
                raise PublishError(fault)
            yield
        except (PublishError, OSError, UserError, CorruptCheckpointError) as error:
            self.abandon(entry, kind)
            with self._mutex, suppress(OSError):
                self._prune()
            cause = reason(error) if isinstance(error, OSError) else str(error).rstrip(".")
            if isinstance(error, CorruptCheckpointError):  # a file of the workers' snapshot
                cause = " ".join(error.args)
            raise PublishError(
                f"publish.dir: version {entry.number}'s {kind} is not published: {cause}."
            ) from None

    @contextmanager
    def _local_folder(self, name: str) -> Iterator[Path]:
        if self.folder.is_remote:
            with scratch_folder() as scratch:
                yield scratch
        else:
            path = Path(self.folder.path(name))
            path.mkdir()
            yield path

    def _keep(self, path: Path, name: str) -> File:
        """Make a file of an export last, under this name in the folder."""
        data = path.read_bytes()
        if self.folder.is_remote:
            self.folder.write(name, data)
        else:
            sync(path)
            sync(path.parent)
        return File(file=name, bytes=len(data), checksum=checksum(data))

    def _list(self, entry: Entry, kind: Kind, listing: File, files: Sequence[File]) -> None:
        """Add a delta or an export to the index, which publishes it. Drop what is now too old."""
        with self._mutex:
            if self._is_closed:
                raise PublishError("the run has ended")
            entries = {listed.number: listed for listed in self.index.versions}
            listed = entries.get(entry.number, entry)
            entries[entry.number] = listed.model_copy(update={kind: listing})
            fulls = sorted(number for number, listed in entries.items() if listed.full)
            first = min(fulls[-KEPT_FULLS:], default=0)
            # No server can use the deltas of an earlier chain whose export has failed.
            chains = {entry.chain, self._chain, *(entries[number].chain for number in fulls)}
            recent = (entries[number] for number in sorted(entries) if number >= first)
            index = Index(versions=[x for x in recent if x.chain in chains])
            self._lock.write(INDEX, index.encode())
            self.index = index
            self._unfinished.discard((kind, entry.number))
            sizes = {file.file: file.bytes for file in (*files, listing)}
            self._sizes.setdefault(entry.number, {}).update(sizes)
            needed = {x.number for x in index.versions if x.number >= max(fulls, default=0)}
            self._sizes = {n: sizes for n, sizes in self._sizes.items() if n in needed}
            with suppress(OSError):  # the version is published, and the next commit tries again
                self._prune()

    def _read_back(self, new: Sequence[File]) -> None:
        """Check the next few files of the deltas that servers need. Start over if one is altered.

        A server cannot get past such a file, and has no way to tell the run.
        """

        def needed() -> set[str]:
            return {name for sizes in self._sizes.values() for name in sizes}

        with self._mutex:
            names = needed()
        files = self._to_read_back = deque(
            x for x in (*new, *self._to_read_back) if x.file in names
        )
        deadline = time.monotonic() + READ_BACK_SECONDS
        for file in list(files):
            try:
                read_verified(self.folder, file)
            except (RunError, UserError):  # the storage has failed, and the file may be whole
                return
            except CorruptCheckpointError as error:
                with self._mutex:
                    if file.file in needed():  # or else it has just been pruned
                        self._lose(file.file, error.args[1])
                return
            files.rotate(-1)
            if time.monotonic() > deadline:
                return

    def _lose(self, name: str, fault: str) -> None:
        self.loss = PublishError(f"publish.dir: {self.folder.path(name)} {fault}.")
        self._sizes = {}
        self.start_over()

    def _prune(self) -> None:
        """Remove the files of no version. Start over if a new server would miss a file."""
        found = self.folder.sizes()
        if lost := [name for x in self._sizes.values() for name in x if x[name] != found.get(name)]:
            self._lose(lost[0], "is missing or cut")
        if not self.folder.is_remote:  # a failure may have left a folder with no file
            found |= {f"{path.name}/": 0 for path in Path(str(self.folder)).glob("*/")}
        kept = set(self._unfinished)  # after the listing, so that it covers all that is listed
        for entry in self.index.versions:
            kept |= {(kind, entry.number) for kind in ("full", "delta") if getattr(entry, kind)}
        stale = [name for name in found if (owner := owner_of(name)) and owner not in kept]
        if self._is_closed or not stale:
            return
        self._lock.confirm()
        if self.folder.is_remote:
            for name in stale:
                self.folder.remove(name)
        else:
            for name in {name.partition("/")[0] for name in stale}:
                shutil.rmtree(self.folder.path(name))
