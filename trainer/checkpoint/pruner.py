"""Removes the files of old checkpoints, many at a time, while the run goes on."""

from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, Future, wait
from dataclasses import replace
from functools import partial
from typing import Self

from trainer.checkpoint.catalog import Catalog
from trainer.checkpoint.manifest import MANIFEST
from trainer.core.sections.run import CheckpointConfig
from trainer.core.threads import DaemonThreads
from trainer.io.folder import reason
from trainer.io.lock import remove_if_held
from trainer.io.outage import OUTAGE_SECONDS, Outage

THREADS = 16  # of pyarrow's 25 connections to an object store, which leaves some for a commit
STOP_SECONDS = 2  # how long a stopping run waits for removals, before and after cancelling them
SILENCE_SECONDS = 2 * OUTAGE_SECONDS  # how long `finish` waits for any one removal to end


class Pruner:
    """Removes, on background threads, the files that the catalog no longer needs.

    It removes only what was unneeded while this run still held the folder's lock. A tensor file's
    name is never used again, so its removal harms no other run, however late it arrives. Whatever
    is left behind is found again by the next pruning.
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
        self._is_store_out = False  # an outage has outlasted the retries, so skip the other files
        self._threads = DaemonThreads(THREADS, "pruner")
        self._removals: dict[str, Future[None]] = {}  # by the file's name
        self._touched: set[str] = set()  # the steps' folders that may have become empty

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        """Cancel the removals that do not end soon, so that a run that is told to stop can."""
        removals = list(self._removals.values())
        for removal in wait(removals, STOP_SECONDS).not_done:
            removal.cancel()
        wait(removals, STOP_SECONDS)
        self._threads.close()

    def prune(self, is_saving: bool = True) -> None:
        """Remove the manifests that are not kept, and begin to remove the files only they needed.

        If `is_saving` is false, no save is under way, so the remains of unfinished ones go too.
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
        newest = self._catalog.newest_folder()
        for name in [name for name in self._touched if name < newest]:
            self._touched.remove(name)
            removals = [
                removal for file, removal in self._removals.items() if file.startswith(name)
            ]
            self._removals[name] = self._threads.submit(
                partial(self._remove_folder, name, removals)
            )

    def finish(self) -> None:
        """Wait for all removals. Give up with a warning if none ends for `SILENCE_SECONDS`."""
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
        """Remove a step's folder, if it is empty once these removals have ended."""
        wait(removals)
        if not self._is_store_out:
            self._confirm_lock()
            replace(self._catalog.folder / name, patience=0).remove_if_empty()

    def _collect(self) -> None:
        """Forget the removals that have ended, and report only the first failure among them."""
        ended = [name for name, removal in self._removals.items() if removal.done()]
        faults = [self._removals.pop(name).exception() for name in ended]
        if fault := next(filter(None, faults), None):
            if not isinstance(fault, OSError):
                raise fault
            self._warn_of(fault)

    def _warn_of(self, error: OSError) -> None:
        self._warn(f"Old checkpoints stay in {self._catalog.folder} for now: {reason(error)}.")
