"""Resolves a path or URI to a pyarrow file system, and calls it with retries and clear errors."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TypeVar

import pyarrow as pa
from pyarrow import fs

from trainer.core.errors import RunError, UserError
from trainer.io.access import Denied, NoAccess, denial, is_unexplained
from trainer.io.outage import OUTAGE_SECONDS, Outage, is_outage, patiently, trust_address

# The SDK's own retries of one request, within 0.2 s, so that one failed part does not undo a whole
# multipart upload. `patiently` handles anything longer.
QUICK_RETRIES = 3

T = TypeVar("T")


def absolute(entry: str, base: Path | None = None) -> str:
    """Make a location mean the same in a process with another working directory."""
    if "://" in entry:
        return entry
    # Path.expanduser would raise on a name such as ~data.
    expanded = os.path.expanduser(entry)  # noqa: PTH111
    return str((base or Path.cwd()) / expanded)


def locate(path: str) -> tuple[fs.FileSystem, str]:
    """Split a path or URI into a file system and the path within it."""
    if "://" not in path:
        return fs.LocalFileSystem(), path
    scheme, _, rest = path.partition("://")
    host, _, key = rest.partition("/")
    system, root = _connect(f"{scheme}://{host}/")
    return system, f"{root.rstrip('/')}/{key}"


@cache
def _connect(uri: str) -> tuple[fs.FileSystem, str]:
    system, root = fs.FileSystem.from_uri(uri)
    if isinstance(system, fs.S3FileSystem):
        # By default it sends a failed request 30 more times in 6 s, with no back-off. A URI cannot
        # change that, and only the pickled form exposes all the options that the URI has set.
        rebuild, (options,) = system.__reduce__()
        system = rebuild(options | {"retry_strategy": fs.AwsDefaultS3RetryStrategy(QUICK_RETRIES)})
    return system, root


def local_path(path: str) -> Path | None:
    """Return where a file is on this machine, or None if it is in an object store."""
    if "://" not in path:
        return Path(path)
    return Path(locate(path)[1]) if path.startswith("file://") else None


def on_store(
    location: str, operation: Callable[[fs.FileSystem, str], T], patience: float = OUTAGE_SECONDS
) -> T:
    """Call `operation(file_system, path)`, retrying for `patience` seconds during an outage."""
    if local_path(location):
        return operation(*locate(location))

    def attempt() -> T:
        system, path = locate(location)
        try:
            result = operation(system, path)
        except FileNotFoundError:
            trust_address()
            raise
        except OSError as error:
            raise _with_cause(system, path, error) from None
        trust_address()
        return result

    return patiently(attempt, patience)


def _with_cause(system: fs.FileSystem, path: str, error: OSError) -> OSError:
    """Return the error or, if it gives no cause, the error of a listing, which does give one."""
    if is_unexplained(error):
        try:
            system.get_file_info(fs.FileSelector(path, allow_not_found=True))
        except OSError as explained:
            if denial(explained) or (is_outage(explained) and not denial(error)):
                return explained
    return error


def kind_of(location: str) -> fs.FileType:
    return on_store(location, lambda system, path: system.get_file_info(path).type)


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Turn the errors of reading `path` into messages for the user.

    A file that is missing, damaged or of another format is a `UserError`. An outage is a
    `RunError`, and a wrong address or credential is `NoAccess`.
    """
    try:
        yield
    except Outage as error:
        raise RunError(f"{path} cannot be read: {error}.") from None
    except Denied as error:
        raise NoAccess(f"{path} cannot be read: {error}.") from None
    except (OSError, pa.ArrowInvalid, pa.ArrowIndexError, pa.ArrowNotImplementedError) as error:
        raise UserError(f"{path} cannot be read: {str(error).strip():.300}") from None
