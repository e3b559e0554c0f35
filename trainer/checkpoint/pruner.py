"""Removes the files of old checkpoints, many at a time, while the run goes on."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from typing import Self

from trainer.checkpoint.catalog import Catalog
from trainer.checkpoint.manifest import MANIFEST, folder_name
from trainer.config import CheckpointConfig
from trainer.core.threads import DaemonThreads
from trainer.io.folder import reason
from trainer.io.lock import remove_if_held
from trainer.io.outage import OUTAGE_SECONDS, Outage

THREADS = 16  # of pyarrow's 25 connections to an object store, which leaves some for a commit
STOP_SECONDS = 2
SILENCE_SECONDS = 2 * OUTAGE_SECONDS


class Pruner:
    """It removes only what was unneeded while this run still held its folder.

    A file of tensors has a name that is never used again, so its removal harms no other run,
    however late it arrives. What is left is found again by the next pruning.
    """

    def __init__(
        self,
        catalog: Catalog,
        config: CheckpointConfig,
        confirm_lock: Callable[[], None],
        warn: Callable[[str], None],
    ) -> None:
        self._catalog = catalog
        self._config = config
        self._confirm_lock = confirm_lock
        self._warn = warn
        self._is_store_out = False  # for so long that no other file is worth a try
        self._threads = DaemonThreads(THREADS, "pruner")
        self._removals: dict[str, Future[None]] = {}  # by the file's name
        self._touched: set[str] = set()  # the steps' folders that may have become empty

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """A run that is told to stop does not wait for the rest."""
        removals = list(self._removals.values())
        for removal in wait(removals, STOP_SECONDS).not_done:
            removal.cancel()
        wait(removals, STOP_SECONDS)
        self._threads.close()

    def prune(self, is_saving: bool = True) -> None:
        """Remove the manifests that are not kept, and begin to remove what only they needed.

        Unless saves may be under way, what is left of unfinished ones goes too.
        """
        self._collect()
        self._is_store_out = False
        try:
            unneeded = self._catalog.retire(self._config, is_saving)
            # Manifests go first, so that a kill in between leaves none that lacks its files.
            for name in unneeded:
                if name.endswith(MANIFEST):
                    self._remove(name)
                    self._catalog.forget(name)
        except OSError as error:
            self._warn_of(error)
            return
        self._touched.update(name.partition("/")[0] for name in unneeded)
        for name in unneeded:
            if not (name.endswith(MANIFEST) or name in self._removals):
                self._removals[name] = self._threads.submit(partial(self._remove, name))
        # A folder after the newest checkpoint may be written to again at any moment.
        newest = folder_name(self._catalog.whole[-1].step) if self._catalog.whole else ""
        for name in [name for name in self._touched if name < newest]:
            self._touched.remove(name)
            removals = [x for file, x in self._removals.items() if file.startswith(name)]
            self._removals[name] = self._threads.submit(
                partial(self._remove_folder, name, removals)
            )

    def finish(self) -> None:
        """Wait for the removals, for as long as any of them ends."""
        waiting = set(self._removals.values())
        while waiting:
            ended, waiting = wait(waiting, SILENCE_SECONDS, FIRST_COMPLETED)
            if not ended:
                self._warn_of(TimeoutError(f"it has not answered for {SILENCE_SECONDS} s"))
                break
        self._collect()

    def _remove(self, name: str) -> None:
        if self._is_store_out:
            return
        try:
            remove_if_held(self._catalog.folder, name, self._confirm_lock)
        except Outage:
            self._is_store_out = True
            raise

    def _remove_folder(self, name: str, removals: list[Future[None]]) -> None:
        wait(removals)
        if not self._is_store_out:
            self._confirm_lock()
            replace(self._catalog.folder / name, patience=0).remove_if_empty()

    def _collect(self) -> None:
        """Forget the removals that have ended. The first fault among them stands for all."""
        ended = [name for name, removal in self._removals.items() if removal.done()]
        faults = [self._removals.pop(name).exception() for name in ended]
        if fault := next(filter(None, faults), None):
            if not isinstance(fault, OSError):
                raise fault
            self._warn_of(fault)

    def _warn_of(self, error: OSError) -> None:
        self._warn(f"Old checkpoints stay in {self._catalog.folder} for now: {reason(error)}.")
