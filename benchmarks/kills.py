"""The drill's kills. A `sitecustomize` calls `install` in each of a run's processes.

That wraps some of the product's functions as they are imported, so that a process can note where
it is and then kill itself. Each start of the workers meets one kill: the first that has not struck.
"""

import os
import pickle
import random
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

PLAN = "plan"
ARMED = "armed"
START_SECONDS, DRIVER_SECONDS, TRAINING_SECONDS = 8.0, 0.5, 0.1  # the longest random delays


class Kind(Enum):
    """A run with few kills gets the first of these."""

    SAVE = "worker, in a save"
    BEFORE_MANIFEST = "driver, in a commit: before the manifest has its name"
    RESTORE = "worker, in a restore"
    TRAINING = "worker, at a random moment of training"
    RUNNING = "driver, at a random moment of training"
    MERGED = "worker, in a compaction to a merged delta"
    FULL = "worker, in a compaction to a full save"
    AFTER_MANIFEST = "driver, in a commit: after the manifest has its name"
    REMOVAL = "driver, in a commit: removing old files"
    OLD_CHAIN = "driver, in a compaction: removing the old chain"
    STARTING = "driver, at a random moment of a start"

    @property
    def of_driver(self) -> bool:
        return self.value.startswith("driver")


@dataclass(frozen=True)
class Kill:
    number: int
    kind: Kind
    step: int  # it waits for this one, unless it strikes in a start or a restore
    rank: int
    seed: int


@dataclass(frozen=True)
class Strike:
    """A victim's last words, with the files by which others can tell that they are true."""

    pid: int
    where: str
    present: Sequence[Path]
    absent: Sequence[Path]


def store(path: Path, value: object) -> None:
    (partial := path.with_suffix(".partial")).write_bytes(pickle.dumps(value))
    partial.replace(path)


def load(path: Path) -> Any:
    return pickle.loads(path.read_bytes())


def struck(folder: Path, kill: Kill) -> Strike | None:
    path = folder / f"strike-{kill.number}"
    return load(path) if path.exists() else None


class _Fuse:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.step = 0
        self._kill: Kill | None = None
        self._lock = threading.Lock()

    def arm(self, kill: Kill | None) -> None:
        self._kill = kill
        self.step = 0
        self.random = random.Random(kill.seed if kill else 0)
        self._spared = self.random.randrange(3)

    def is_for(self, kind: Kind) -> bool:
        return self._kill is not None and self._kill.kind is kind

    def is_due(self, kind: Kind) -> bool:
        return self._kill is not None and self.is_for(kind) and self.step >= self._kill.step

    def chance(self, where: str, present: Sequence[Path], absent: Sequence[Path] = ()) -> None:
        """Let the first few pass, so that not every kill of a kind meets the same file."""
        self._spared -= 1
        if self._spared < 0:
            self.strike(where, present, absent)

    def timer(self, longest: float, where: str) -> threading.Timer:
        delay = self.random.uniform(0, longest)
        timer = threading.Timer(delay, self.strike, [f"{delay:.2f} s {where}"])
        timer.daemon = True
        timer.start()
        return timer

    def strike(self, where: str, present: Sequence[Path] = (), absent: Sequence[Path] = ()) -> None:
        assert self._kill
        with self._lock:
            strike = Strike(os.getpid(), where, present, absent)
            store(self.folder / f"strike-{self._kill.number}", strike)
            os.kill(os.getpid(), signal.SIGKILL)


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Put the decorated function in place of another, which it gets as its first argument."""
    original = getattr(owner, name)
    return lambda wrapper: setattr(owner, name, lambda *a, **k: wrapper(original, *a, **k))


def _before_renames(hook: Callable[[Path, Path], None]) -> None:
    sys.addaudithook(
        lambda event, a: hook(Path(a[0]), Path(a[1])) if event == "os.rename" else None
    )


def _in_driver(fuse: _Fuse) -> None:
    from actors.tracking.reporter import Reporter
    from trainer.checkpoint.catalog import Catalog
    from trainer.checkpoint.manifest import MANIFEST
    from trainer.checkpoint.pruner import Pruner

    removed: list[Path] = []  # since the newest commit
    removing = threading.Lock()

    def arm() -> None:
        kill = next((k for k in load(fuse.folder / PLAN) if not struck(fuse.folder, k)), None)
        store(fuse.folder / ARMED, kill)
        fuse.arm(kill)
        if fuse.is_for(Kind.STARTING):
            fuse.timer(START_SECONDS, "into a start")

    @_around(Reporter, "restart")
    def _restart(restart: Any, *arguments: Any) -> None:
        restart(*arguments)
        arm()

    @_around(Reporter, "training")
    def _training(training: Any, reporter: Reporter, report: Any) -> None:
        if fuse.is_for(Kind.STARTING):
            fuse.strike("at the end of a start")
        was_due = fuse.is_due(Kind.RUNNING)
        fuse.step = report.step
        if fuse.is_due(Kind.RUNNING) and not was_due:
            fuse.timer(DRIVER_SECONDS, f"after step {report.step}")
        training(reporter, report)

    @_before_renames
    def _name(partial: Path, target: Path) -> None:
        if target.name == MANIFEST and fuse.is_due(Kind.BEFORE_MANIFEST):
            fuse.chance(target.parent.name, [partial])

    @_around(Catalog, "commit")
    def _named(commit: Any, catalog: Catalog, manifest: Any) -> None:
        commit(catalog, manifest)
        removed.clear()
        if fuse.is_due(Kind.AFTER_MANIFEST):
            fuse.chance(manifest.name, [Path(catalog.folder.path(manifest.name))])

    @_around(Pruner, "_remove")
    def _remove(remove: Any, pruner: Any, name: str) -> None:
        # A commit removes chunks only once a compaction has taken their place.
        kind = Kind.OLD_CHAIN if "-rows" in name else Kind.REMOVAL
        path = Path(pruner._catalog.folder.path(name))
        with removing:
            if removed and fuse.is_due(kind) and path.exists():
                fuse.chance(f"{name}, after {len(removed)} others", [path], removed)
            remove(pruner, name)
            removed.append(path)

    arm()


def _in_worker(fuse: _Fuse) -> None:
    from trainer.checkpoint import restore
    from trainer.checkpoint.manifest import MANIFEST
    from trainer.embeddings.tables.dirty import Stamp
    from trainer.training import trainer

    due: list[str] = []  # the prefixes of the saves to strike in
    has_deltas = False
    laid = 0
    pieces = 0
    fatal = 0

    @_around(trainer.Trainer, "__init__")
    def _build(build: Any, *arguments: Any, **options: Any) -> None:
        kill = load(fuse.folder / ARMED)
        peers = arguments[-1]
        fuse.arm(kill if kill and kill.rank == peers.rank else None)
        build(*arguments, **options)

    @_around(trainer, "restore_rows")
    def _restore(restore_rows: Any, folder: Any, manifest: Any, holders: Any, *rest: Any) -> None:
        nonlocal has_deltas, pieces, fatal
        has_deltas = len(manifest.layers) > 1
        needs = (restore._needed(manifest, layer, holders) for layer in manifest.layers)
        pieces = sum(len(uses) for needed in needs for _, uses in needed)
        fatal = fuse.random.randrange(1, pieces)
        restore_rows(folder, manifest, holders, *rest)

    @_around(restore, "_put")
    def _put(put: Any, *arguments: Any) -> None:
        nonlocal laid
        put(*arguments)
        if (laid := laid + 1) == fatal and fuse.is_for(Kind.RESTORE):
            fuse.strike(f"after {laid} of {pieces} chunks")

    @_around(trainer.Trainer, "train")
    def _train(train: Any, self: Any, until: int, barrier: Any) -> Iterator[Any]:
        fuse.step = until
        timer = None
        if fuse.is_due(Kind.TRAINING):
            timer = fuse.timer(TRAINING_SECONDS, f"into steps {self.step + 1} to {until}")
        yield from train(self, until, barrier)
        if timer:
            timer.cancel()

    @_around(trainer.Trainer, "snapshot")
    def _snapshot(snapshot: Any, self: Any, save: Any) -> Any:
        nonlocal has_deltas
        compactions = {Stamp.IN_DELTA: Kind.MERGED, Stamp.IN_FULL: Kind.FULL} if has_deltas else {}
        if fuse.is_due(compactions.get(save.since, Kind.SAVE)):
            due.append(save.folder.path(save.prefix))
        has_deltas = save.since is not Stamp.IN_FULL
        return snapshot(self, save)

    @_before_renames
    def _name(partial: Path, target: Path) -> None:
        stem, is_chunk, _ = target.name.partition("-rows")
        if not (is_chunk and str(target).startswith(tuple(due))):
            return
        if whole := list(target.parent.glob(f"{stem}-rows*.safetensors")):
            where = f"{target.parent.name}, after {len(whole)} chunks"
            fuse.chance(where, [*whole, partial], [target, target.with_name(MANIFEST)])


def install(folder: str) -> None:
    """`folder` holds the plan, and gets the strikes."""
    hooks = {"actors.train.driver": _in_driver, "trainer.training.trainer": _in_worker}

    class Loader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            super().exec_module(module)
            hooks[self.name](_Fuse(Path(folder)))

    class Finder:
        def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
            if name not in hooks or not (spec := PathFinder.find_spec(name, path)):
                return None
            spec.loader = Loader(name, str(spec.origin))
            return spec

    sys.meta_path.insert(0, Finder())
