"""The lock that keeps a second run out of a live run's folder.

On a disk it is an `flock`. In an object store it is a lease that the holder keeps renewing. Either
way, the lock of a killed run frees itself.
"""

import fcntl
import os
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import IO, Protocol

import pyarrow as pa

from trainer.core.errors import RunError, UserError
from trainer.io.folder import Folder
from trainer.io.outage import patiently
from trainer.io.run_files import HOLDER_FILE, LOCK, holder_file

RENEW_SECONDS = 1.0
LEASE_SECONDS = 10.0
RELEASE_SECONDS = 3.0


class LockLostError(RunError):
    """The folder has been removed, or has gone to another run."""


class Lock(Protocol):
    """A run's hold on its folder. Each method raises if the folder has gone to another run."""

    def confirm(self) -> None:
        """Check that this run still holds the lock."""

    def write(self, name: str, data: bytes) -> None:
        """Write a file in the folder, only if this run still holds the lock."""


def remove_if_held(folder: Folder, name: str, confirm: Callable[[], None]) -> None:
    """Remove a file, confirming the lock anew before each attempt."""

    def attempt() -> None:
        confirm()
        replace(folder, patience=0).remove(name)

    patiently(attempt, folder.patience)


def locked(folder: Folder, key: str = "run.dir") -> AbstractContextManager[Lock]:
    """Lock the folder for the duration of a block. Raise `UserError` if a live run has it.

    `key` is the config's name for the folder, in messages.
    """
    return _leased(folder, key) if folder.is_remote else _file_locked(folder, key)


class _FileLock:
    def __init__(self, folder: Folder, file: IO[str], key: str) -> None:
        self._key = key
        self._folder = folder
        self._status = os.fstat(file.fileno())

    def confirm(self) -> None:
        """Check the lock file's inode: the folder may have been removed, and a new run begun."""
        path = Path(self._folder.path(LOCK))
        if not (path.exists() and os.path.samestat(path.stat(), self._status)):
            raise _taken_over(self._folder, self._key)

    def write(self, name: str, data: bytes) -> None:
        self.confirm()
        self._folder.write(name, data)


@contextmanager
def _file_locked(folder: Folder, key: str) -> Iterator[Lock]:
    Path(folder.location).mkdir(parents=True, exist_ok=True)
    with Path(folder.path(LOCK)).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise _in_use(folder, key) from None
        yield _FileLock(folder, file, key)


class _Lease:
    """The lock in an object store, where a request may arrive at any time after it was sent.

    The file `lock` names the holder, and is written only to take the folder. The holder renews the
    lease in a file of its own, so a late renewal cannot overwrite anything of a successor's.

    Writes are fenced. The holder uploads to a name of its own, confirms the lock, and then has the
    store move the file into place. A successor takes the lock, removes all such uploads, and only
    then reads the folder. So a late move finds nothing to move.
    """

    def __init__(self, folder: Folder, key: str) -> None:
        self._key = key
        self._folder = folder
        self._without_retries = replace(folder, patience=0)
        self._id = uuid.uuid4().hex

    def take(self) -> None:
        self._wait_until_free()
        self.renew()
        # A retry after an outage could overwrite the lock of a run that has begun meanwhile.
        self._without_retries.write(LOCK, self._id.encode())
        time.sleep(RENEW_SECONDS / 2)  # of two runs that start together, the later writer wins
        if self._holder() != self._id:
            raise _in_use(self._folder, self._key)

    def fence(self) -> None:
        """Remove what earlier holders have left, which makes their writes fail."""
        names = filter(HOLDER_FILE.fullmatch, self._folder.names())
        self.confirm()  # after the listing, to prove that no listed file is a successor's
        for name in names:
            if self._id not in name:
                self._folder.remove(name)

    def renew(self) -> None:
        self._without_retries.write(holder_file(self._id), str(time.time()).encode())

    def release(self) -> None:
        self._without_retries.remove(holder_file(self._id))

    def confirm(self) -> None:
        if self._holder() != self._id:
            raise _taken_over(self._folder, self._key)

    def write(self, name: str, data: bytes) -> None:
        def attempt() -> None:
            upload = holder_file(self._id, uuid.uuid4().hex)
            try:
                self._without_retries.write(upload, data)
                self.confirm()
                self._without_retries.rename(upload, name)
            except (OSError, RunError):
                # An upload whose reply was lost is there all the same. And its move might still
                # arrive, after a later write of the same name.
                self._folder.remove(upload)
                self.confirm()
                raise

        patiently(attempt)

    def _wait_until_free(self) -> None:
        """Wait until the last holder's lease is released or expires. Raise if it is renewed."""
        first = self._last_renewal()
        deadline = time.monotonic() + LEASE_SECONDS
        while first and time.monotonic() < deadline:
            time.sleep(RENEW_SECONDS / 4)
            seen = self._last_renewal()
            if seen and seen != first:
                raise _in_use(self._folder, self._key)
            first = seen

    def _last_renewal(self) -> str:
        """Return the holder's last renewal time as text, or '' if nobody holds the lease."""
        holder = self._holder()
        return self._read(holder_file(holder)) if holder else ""

    def _holder(self) -> str:
        return self._read(LOCK)[: len(self._id)]

    def _read(self, name: str) -> str:
        try:
            return str(self._folder.read(name), "ascii", "replace")
        except FileNotFoundError:
            return ""


@contextmanager
def _leased(folder: Folder, key: str) -> Iterator[Lock]:
    def take() -> _Lease:
        lease = _Lease(folder, key)
        try:
            lease.take()
        except (OSError, UserError):
            with suppress(OSError):
                lease.release()
            raise
        return lease

    def keep_alive() -> None:
        # If the process exits without waiting for this thread, pyarrow's S3 is closed under it.
        with suppress(pa.ArrowInvalid):
            while not ended.wait(RENEW_SECONDS):
                with suppress(OSError):
                    lease.renew()
            with suppress(OSError):  # then the next run waits for the lease to end
                lease.release()

    lease = patiently(take)
    ended = threading.Event()
    renewal = threading.Thread(target=keep_alive, name="lease", daemon=True)
    renewal.start()
    try:
        lease.fence()
        yield lease
    finally:
        ended.set()
        renewal.join(RELEASE_SECONDS)


def _taken_over(folder: Folder, key: str) -> LockLostError:
    return LockLostError(f"{key}: {folder} has been removed or taken over, so this run ends.")


def _in_use(folder: Folder, key: str) -> UserError:
    return UserError(f"{key}: another run is using {folder}. Stop it, or choose another folder.")
