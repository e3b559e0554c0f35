"""Makes a run's own processes kill themselves at the planned moments.

A `sitecustomize` calls `install` in each of them. That wraps some of the product's functions as
they are imported, so that a process can note where it is and then kill itself. Each start of the
workers meets one kill: the first that has not struck.
"""

import sys
import threading
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.drill.kills import ARMED, PLANNED, Killer, KillKind, load, store, strike_of

# The longest random delays, in seconds, of the kills that go by a timer.
START_SECONDS = 8.0
DRIVER_SECONDS = 0.5
TRAINING_SECONDS = 0.1


def install(folder: str) -> None:
    """Hook the driver's or a worker's module once it is imported. `folder` has the kills' files."""
    hooks = {"actors.train.driver": _hook_driver, "trainer.training.trainer": _hook_worker}

    class Loader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            super().exec_module(module)
            hooks[self.name](Killer(Path(folder)))

    class Finder:
        def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
            if name not in hooks or not (spec := PathFinder.find_spec(name, path)):
                return None
            spec.loader = Loader(name, str(spec.origin))
            return spec

    sys.meta_path.insert(0, Finder())


def _hook_driver(killer: Killer) -> None:
    from actors.tracking.reporter import Reporter
    from trainer.checkpoint.catalog import Catalog
    from trainer.checkpoint.manifest import MANIFEST
    from trainer.checkpoint.pruner import Pruner

    removed: list[Path] = []  # since the newest commit
    removing = threading.Lock()

    def arm_next_kill() -> None:
        """Choose the kill for this start of the workers, who read it from a file."""
        planned = load(killer.folder / PLANNED)
        kill = next((kill for kill in planned if not strike_of(killer.folder, kill)), None)
        store(killer.folder / ARMED, kill)
        killer.arm(kill)
        if killer.is_armed_for(KillKind.STARTING):
            killer.strike_within(START_SECONDS, "into a start")

    @_around(Reporter, "restart")
    def _restart(restart: Any, *arguments: Any) -> None:
        restart(*arguments)
        arm_next_kill()

    @_around(Reporter, "training")
    def _training(training: Any, reporter: Reporter, report: Any, *rest: Any) -> None:
        if killer.is_armed_for(KillKind.STARTING):
            killer.strike("at the end of a start")
        was_due = killer.is_due(KillKind.RUNNING)
        killer.step = report.step
        if killer.is_due(KillKind.RUNNING) and not was_due:
            killer.strike_within(DRIVER_SECONDS, f"after step {report.step}")
        training(reporter, report, *rest)

    @_before_renames
    def _rename(partial: Path, target: Path) -> None:
        if target.name == MANIFEST and killer.is_due(KillKind.BEFORE_MANIFEST):
            killer.maybe_strike(target.parent.name, present=[partial])

    @_around(Catalog, "commit")
    def _commit(commit: Any, catalog: Catalog, manifest: Any) -> None:
        commit(catalog, manifest)
        removed.clear()
        if killer.is_due(KillKind.AFTER_MANIFEST):
            killer.maybe_strike(manifest.name, present=[Path(catalog.folder.path(manifest.name))])

    @_around(Pruner, "_remove")
    def _remove(remove: Any, pruner: Any, name: str) -> None:
        # A commit removes chunks only once a compaction has taken their place.
        kind = KillKind.OLD_CHAIN if "-rows" in name else KillKind.REMOVAL
        path = Path(pruner._catalog.folder.path(name))
        with removing:
            if removed and killer.is_due(kind) and path.exists():
                where = f"{name}, after {len(removed)} others"
                killer.maybe_strike(where, present=[path], absent=removed)
            remove(pruner, name)
            removed.append(path)

    arm_next_kill()


def _hook_worker(killer: Killer) -> None:
    from trainer.checkpoint import restore
    from trainer.checkpoint.manifest import MANIFEST
    from trainer.embeddings.tables.dirty import DirtyLevel
    from trainer.training import trainer

    doomed_saves: list[str] = []  # the prefixes of the files of the saves to strike in
    has_deltas = False  # if so, any save but a plain delta is a compaction
    chunks = 0  # that this worker's restore puts into its tables
    chunks_put = 0
    fatal_chunk = 0

    @_around(trainer.Trainer, "__init__")
    def _build(build: Any, *arguments: Any, **options: Any) -> None:
        kill = load(killer.folder / ARMED)
        communicator = arguments[-1]
        killer.arm(kill if kill and kill.rank == communicator.rank else None)
        build(*arguments, **options)

    @_around(trainer, "restore_rows")
    def _restore(restore_rows: Any, folder: Any, manifest: Any, stores: Any, *rest: Any) -> None:
        nonlocal has_deltas, chunks, fatal_chunk
        has_deltas = len(manifest.layers) > 1
        once = dict.fromkeys(manifest.tables, 1)
        by_layer = (restore._needed(manifest, x, stores, once, once) for x in manifest.layers)
        chunks = sum(len(uses) for needed in by_layer for _, uses in needed)
        fatal_chunk = killer.random.randrange(1, chunks)
        restore_rows(folder, manifest, stores, *rest)

    @_around(restore, "_put")
    def _put(put: Any, *arguments: Any) -> None:
        nonlocal chunks_put
        put(*arguments)
        chunks_put += 1
        if chunks_put == fatal_chunk and killer.is_armed_for(KillKind.RESTORE):
            killer.strike(f"after {chunks_put} of {chunks} chunks")

    @_around(trainer.Trainer, "train")
    def _train(train: Any, self: Any, until: int, *rest: Any) -> Iterator[Any]:
        killer.step = until
        timer = None
        if killer.is_due(KillKind.TRAINING):
            timer = killer.strike_within(TRAINING_SECONDS, f"into steps {self.step + 1} to {until}")
        yield from train(self, until, *rest)
        if timer:
            timer.cancel()

    @_around(trainer.Trainer, "snapshot")
    def _snapshot(snapshot: Any, self: Any, save: Any) -> Any:
        nonlocal has_deltas
        compactions = (
            {DirtyLevel.IN_DELTA: KillKind.MERGED, DirtyLevel.IN_FULL: KillKind.FULL}
            if has_deltas
            else {}
        )
        if killer.is_due(compactions.get(save.since, KillKind.SAVE)):
            doomed_saves.append(save.folder.path(save.prefix))
        has_deltas = save.since is not DirtyLevel.IN_FULL
        return snapshot(self, save)

    @_before_renames
    def _rename(partial: Path, target: Path) -> None:
        """Strike when some of a save's chunks are whole, and this one is not yet."""
        stem, is_chunk, _ = target.name.partition("-rows")
        if not (is_chunk and str(target).startswith(tuple(doomed_saves))):
            return
        if whole := list(target.parent.glob(f"{stem}-rows*.safetensors")):
            where = f"{target.parent.name}, after {len(whole)} chunks"
            absent = [target, target.with_name(MANIFEST)]
            killer.maybe_strike(where, present=[*whole, partial], absent=absent)


def _around(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Put the decorated function in place of `owner.name`, which it gets as its first argument."""
    original = getattr(owner, name)

    def replace(wrapper: Callable[..., Any]) -> None:
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))

    return replace


def _before_renames(hook: Callable[[Path, Path], None]) -> None:
    """Call the decorated function with the old and the new path before any file is renamed."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.rename":
            hook(Path(arguments[0]), Path(arguments[1]))

    sys.addaudithook(audit)
