"""Keeps a second run out of a live run's folder. The lock of a killed run holds up no one."""

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from trainer.errors import RunError, UserError
from trainer.folder import Folder
from trainer.run_files import LOCK

RENEW_SECONDS = 1.0
LEASE_SECONDS = 10.0

# Raises if the lock has gone to another run.
Confirm = Callable[[], None]


def locked(folder: Folder) -> AbstractContextManager[Confirm]:
    return _leased(folder) if folder.is_remote else _locked_by_kernel(folder)


@contextmanager
def _locked_by_kernel(folder: Folder) -> Iterator[Confirm]:
    Path(folder.location).mkdir(parents=True, exist_ok=True)
    with (path := Path(folder.path(LOCK))).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(folder) from None

        def confirm() -> None:
            """Someone may have removed the folder, and begun another run in its place."""
            if not (path.exists() and os.path.samestat(path.stat(), os.fstat(file.fileno()))):
                raise _taken_over(folder)

        yield confirm


@contextmanager
def _leased(folder: Folder) -> Iterator[Confirm]:
    """An object store has no locks. A live run keeps changing a file, so one at rest is stale."""
    me, ended = uuid.uuid4().hex.encode(), threading.Event()
    hasty = replace(folder, patience=0)  # at first, no answer most likely means a wrong address

    def read(folder: Folder = hasty) -> bytes:
        try:
            return bytes(folder.read(LOCK))
        except FileNotFoundError:
            return b""

    def confirm() -> None:
        if not read(folder).startswith(me):
            raise _taken_over(folder)

    def renew() -> None:
        while not ended.wait(RENEW_SECONDS):
            with suppress(OSError, RunError):
                confirm()
                folder.write(LOCK, b"%s %f" % (me, time.time()))

    deadline, first = time.monotonic() + LEASE_SECONDS, read()
    while first and time.monotonic() < deadline:
        time.sleep(RENEW_SECONDS / 4)
        if (seen := read()) not in (first, b""):
            raise _in_use(folder)
        first = seen
    folder.write(LOCK, me)
    time.sleep(RENEW_SECONDS / 2)  # of two runs that start together, the later writer wins
    if read() != me:
        raise _in_use(folder)
    (renewal := threading.Thread(target=renew, daemon=True)).start()
    try:
        yield confirm
    finally:
        ended.set()
        renewal.join()
        with suppress(OSError, RunError):
            confirm()
            folder.remove(LOCK)


def _taken_over(folder: Folder) -> RunError:
    return RunError(f"run.dir: {folder} has been removed or taken over, so this run ends.")


def _in_use(folder: Folder) -> UserError:
    return UserError(f"run.dir: another run is using {folder}. Stop it, or choose another folder.")
