"""Lays the drill's traps in a run's processes, and lets the drill set the run's pace.

A `sitecustomize` calls `install` in each of them. That wraps some of the product's functions as
they are imported, and watches the files that are written.
"""

import errno
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.drill.traps import GATE, STEP, Moment, Trigger, disarm, load, store

GATE_POLL_SECONDS = 0.02
GRAPH_CHANCES = 24  # which all come between two saves


def install(folder: str) -> None:
    """Hook the driver's or a worker's module once it is imported. `folder` has the traps' files."""
    trigger = Trigger(Path(folder))
    hooks = {
        "actors.train.driver": [_pace, _trap_commits, _trap_publishing, _trap_groups],
        "trainer.training.trainer": [_trap_worker],
        "trainer.io.folder": [_trap_disk],
    }

    class Loader(SourceFileLoader):
        def exec_module(self, module: ModuleType) -> None:
            super().exec_module(module)
            for hook in hooks[self.name]:
                hook(trigger)

    class Finder:
        def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
            if name not in hooks or not (spec := PathFinder.find_spec(name, path)):
                return None
            spec.loader = Loader(name, str(spec.origin))
            return spec

    sys.meta_path.insert(0, Finder())


def _pace(trigger: Trigger) -> None:
    """Tell the drill the run's step, and train only as far as it allows."""
    from actors.tracking.reporter import Reporter
    from actors.train.worker_group import Workers

    @_around(Reporter, "begin")
    @_around(Reporter, "training")
    def _report(report: Any, reporter: Reporter, *rest: Any) -> None:
        report(reporter, *rest)
        store(trigger.folder / STEP, reporter.progress.step)

    @_around(Workers, "train")
    def _train(train: Any, workers: Workers, until: int, stop: Any) -> Iterator[Any]:
        while until > load(trigger.folder / GATE):
            if stop():
                return
            workers.wait_until(iter([False, True]).__next__)  # one poll of all that goes on
            time.sleep(GATE_POLL_SECONDS)
        yield from train(workers, until, stop)


def _trap_commits(trigger: Trigger) -> None:
    from trainer.checkpoint.catalog import Catalog
    from trainer.checkpoint.manifest import MANIFEST
    from trainer.checkpoint.pruner import Pruner

    removed: list[Path] = []  # since the newest commit
    removing = threading.Lock()

    @_before_renames
    def _rename(partial: Path, target: Path) -> None:
        if target.name == MANIFEST:
            trigger.chance(Moment.BEFORE_MANIFEST, target.parent.name, present=[partial])

    @_around(Catalog, "commit")
    def _commit(commit: Any, catalog: Catalog, manifest: Any) -> None:
        commit(catalog, manifest)
        removed.clear()
        path = Path(catalog.folder.path(manifest.name))
        trigger.chance(Moment.AFTER_MANIFEST, manifest.name, present=[path])

    @_around(Pruner, "_remove")
    def _remove(remove: Any, pruner: Any, name: str) -> None:
        # A commit removes chunks only once a compaction has taken their place.
        moment = Moment.OLD_CHAIN if "-rows" in name else Moment.REMOVAL
        if not (trigger.armed(Moment.OLD_CHAIN) or trigger.armed(Moment.REMOVAL)):
            remove(pruner, name)
            return
        path = Path(pruner._catalog.folder.path(name))
        with removing:
            if removed and path.exists():
                where = f"{name}, after {len(removed)} others"
                trigger.chance(moment, where, present=[path], absent=removed[-1:])
            remove(pruner, name)
            removed.append(path)


def _trap_publishing(trigger: Trigger) -> None:
    from trainer.publishing.coordinator import PublishCoordinator
    from trainer.publishing.index import INDEX

    @_before_renames
    def _rename(partial: Path, target: Path) -> None:
        if target.name == INDEX:
            trigger.chance(Moment.BEFORE_INDEX, partial.name, present=[partial])

    @_around(PublishCoordinator, "_prune")
    def _prune(prune: Any, versions: PublishCoordinator) -> None:
        listed = [entry.number for entry in versions.index.versions]
        trigger.chance(Moment.AFTER_INDEX, f"it lists {listed}")
        prune(versions)

    @_around(PublishCoordinator, "_keep")
    def _keep(keep: Any, versions: PublishCoordinator, path: Path, name: str) -> Any:
        trigger.chance(Moment.EXPORT, name)
        return keep(versions, path, name)


def _trap_groups(trigger: Trigger) -> None:
    from trainer.data.following.journal import Journal

    @_before_renames
    def _rename(partial: Path, target: Path) -> None:
        if target.name.startswith("group-"):
            trigger.chance(Moment.BEFORE_GROUP, target.name, [partial], [target], among=1)

    @_around(Journal, "write_group")
    def _write_group(write: Any, journal: Journal, group: Any) -> None:
        write(journal, group)
        path = Path(journal.folder.path(group.name))
        trigger.chance(Moment.AFTER_GROUP, group.name, present=[path], among=1)


def _trap_worker(trigger: Trigger) -> None:
    from trainer.checkpoint import restore
    from trainer.checkpoint.manifest import MANIFEST
    from trainer.embeddings.tables.dirty import DirtyLevel, ToPublish
    from trainer.pipeline.replay import Replayer
    from trainer.training import trainer

    moments: dict[str, Moment] = {}  # by the prefix of a snapshot's files
    has_deltas = False  # if so, any save but a plain delta is a compaction

    @_around(trainer.Trainer, "__init__")
    def _build(build: Any, *arguments: Any, **options: Any) -> None:
        communicator = arguments[-1]
        trigger.rank = communicator.rank
        build(*arguments, **options)

    @_around(trainer, "restore_rows")
    def _restore(restore_rows: Any, folder: Any, manifest: Any, *rest: Any) -> None:
        nonlocal has_deltas
        has_deltas = len(manifest.layers) > 1
        restore_rows(folder, manifest, *rest)
        trigger.chance(Moment.RESTORE, "before the keyed tables", among=1)

    @_around(restore, "_put")
    def _put(put: Any, target: Any, chunk: Any, *rest: Any) -> None:
        put(target, chunk, *rest)
        trigger.chance(Moment.RESTORE, f"after {chunk.file}", among=8)

    @_around(Replayer, "_replay")
    def _replay(replay: Any, replayer: Replayer, segment: Any, issue: Any) -> None:
        captured = len(replayer._recordings)
        replay(replayer, segment, issue)
        if len(replayer._recordings) == captured:
            where = f"tick {segment.tick}, with {captured} graphs"
            trigger.chance(Moment.GRAPH, where, among=GRAPH_CHANCES)

    @_around(trainer.Trainer, "snapshot")
    def _snapshot(snapshot: Any, self: Any, save: Any) -> Any:
        nonlocal has_deltas
        compactions = {
            DirtyLevel.IN_DELTA: Moment.MERGED_SAVE,
            DirtyLevel.IN_FULL: Moment.FULL_SAVE,
        }
        moment = Moment.PUBLISHING
        if not isinstance(save.since, ToPublish):
            moment = compactions.get(save.since, Moment.SAVE) if has_deltas else Moment.SAVE
            has_deltas = save.since is not DirtyLevel.IN_FULL
        moments[save.folder.path(f"{save.prefix}-{trigger.rank}")] = moment
        return snapshot(self, save)

    @_before_renames
    def _rename(partial: Path, target: Path) -> None:
        """Strike when some of a snapshot's chunks are whole, and this one is not yet."""
        stem = target.name.partition("-rows")[0]
        moment = moments.get(str(target.with_name(stem)))
        if not (moment and trigger.armed(moment)):
            return
        if whole := list(target.parent.glob(f"{stem}-rows*.safetensors")):
            where = f"{target.parent.name}, after {len(whole)} chunks"
            trigger.chance(moment, where, [*whole, partial], [target, target.with_name(MANIFEST)])


def _trap_disk(trigger: Trigger) -> None:
    """Fill a folder's disk for as long as the trap is armed, or alter one file as it is written."""

    def fail_if_full(path: object, is_creation: bool) -> None:
        if not str(path).startswith(str(trigger.folder)):
            trap = trigger.armed(Moment.NO_SPACE)
            # An even seed lets a file be begun, but not finished.
            if trap and str(path).startswith(trap.folder) and (trap.seed % 2 or not is_creation):
                trigger.note(str(path))
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(path))

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "open" and arguments[2] & os.O_CREAT:
            fail_if_full(arguments[0], is_creation=True)

    sys.addaudithook(audit)

    @_before_renames
    def _rename(partial: Path, target: Path) -> None:
        fail_if_full(partial, is_creation=False)
        trap = trigger.armed(Moment.BIT_FLIP)
        if trap and target.is_relative_to(trap.folder) and disarm(trigger.folder):
            data = bytearray(partial.read_bytes())
            data[len(data) // 2] ^= 1 << trap.seed % 8
            partial.write_bytes(data)
            trigger.note(target.name)


def _around(owner: Any, name: str) -> Callable[[Any], Any]:
    """Put the decorated function in place of `owner.name`, which it gets as its first argument."""
    original = getattr(owner, name)

    def replace(wrapper: Any) -> Any:
        setattr(owner, name, lambda *args, **kwargs: wrapper(original, *args, **kwargs))
        return wrapper

    return replace


def _before_renames(hook: Callable[[Path, Path], None]) -> None:
    """Call the decorated function with the old and the new path before any file is renamed."""

    def audit(event: str, arguments: tuple[Any, ...]) -> None:
        if event == "os.rename":
            hook(Path(os.fsdecode(arguments[0])), Path(os.fsdecode(arguments[1])))

    sys.addaudithook(audit)
