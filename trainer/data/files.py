"""Opening data files, on a disk or in an object store, and telling their format by their names."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePosixPath

import pyarrow as pa
from pyarrow import fs

from trainer.data.options import Format
from trainer.errors import UserError

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd"}
# Whether text has Criteo's format shows only in its first lines.
_ENDINGS: dict[Format, tuple[str, ...]] = {
    "parquet": (".parquet", ".parquet.gzip", ".parq", ".pq"),
    "csv": (".csv", ".tsv", ".txt"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "orc": (".orc",),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
}


def absolute(entry: str, base: Path | None = None) -> str:
    """Make a location mean the same in a process with another working directory."""
    # Path.expanduser would raise on a name such as ~data.
    return entry if "://" in entry else str((base or Path.cwd()) / os.path.expanduser(entry))  # noqa: PTH111


def locate(path: str) -> tuple[fs.FileSystem, str]:
    """Split a path or URI into a file system and the path within it."""
    if "://" not in path:
        return fs.LocalFileSystem(), path
    scheme, _, rest = path.partition("://")
    host, _, key = rest.partition("/")
    system, root = _connect(f"{scheme}://{host}/")
    return system, f"{root.rstrip('/')}/{key}"


_connect = cache(fs.FileSystem.from_uri)


def local_path(path: str) -> Path | None:
    """Return where a file is on this machine, or None if it is in an object store."""
    system, inner = locate(path)
    return Path(inner) if isinstance(system, fs.LocalFileSystem) else None


@contextmanager
def reading(path: str) -> Iterator[None]:
    """Report a file that is missing, damaged or not of its format as the user's to mend."""
    try:
        yield
    except (OSError, pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise UserError(f"{path} cannot be read: {str(error).strip():.300}") from None


@contextmanager
def opened(path: str) -> Iterator[pa.NativeFile]:
    """Open a file to read anywhere in it. Faults are reported as by `reading`."""
    with reading(path):
        system, inner = locate(path)
        with system.open_input_file(inner) as handle:
            yield handle


def compression_of(path: str) -> str | None:
    return COMPRESSIONS.get(PurePosixPath(path.lower()).suffix)


def format_by_name(path: str) -> Format | None:
    name = PurePosixPath(path.lower())
    plain = name.stem if compression_of(path) else name.name
    if re.fullmatch(r"day_\d+", plain):
        return "csv"
    return next((kind for kind, endings in _ENDINGS.items() if plain.endswith(endings)), None)
