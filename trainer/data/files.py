"""Finding and opening data files, on a disk or in an object store."""

import glob
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Literal

import pyarrow as pa
from pyarrow import fs

from trainer.errors import NoData, UserError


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


def expand(entries: list[str], key: str) -> list[str]:
    """List the files of each file, folder or glob, in the order given and then by name."""
    found = []
    for entry in map(absolute, entries):
        with reading(entry):
            system, path = locate(entry)
            matches = _matches(system, path)
        if not matches:
            raise NoData(f"{key}: there is no data file at {entry}. Check the path.")
        prefix = entry.removesuffix(path)
        found += [prefix + match for match in sorted(matches, key=_natural)]
    return found


def _matches(system: fs.FileSystem, path: str) -> list[str]:
    kind = system.get_file_info(path).type
    if kind == fs.FileType.Directory:
        return [file for child in children(system, path) for file in _matches(system, child)]
    if kind == fs.FileType.File or Path(path).is_symlink():
        return [path]
    if not glob.has_magic(path):
        return []
    parts = PurePosixPath(path).parts
    fixed = next(i for i, part in enumerate(parts) if glob.has_magic(part))
    matched = _glob(system, str(PurePosixPath(*parts[:fixed])), parts[fixed:])
    return list({file for match in matched for file in _matches(system, match)})


def _glob(system: fs.FileSystem, folder: str, parts: tuple[str, ...]) -> Iterator[str]:
    if not parts:
        yield folder
    elif system.get_file_info(folder).type == fs.FileType.Directory:
        if parts[0] == "**":
            yield from _glob(system, folder, parts[1:])
        for child in children(system, folder):
            if parts[0] == "**":
                yield from _glob(system, child, parts)
            elif PurePosixPath(child).match(parts[0]):
                yield from _glob(system, child, parts[1:])


def children(system: fs.FileSystem, folder: str) -> list[str]:
    """List a folder, without hidden files and Spark's markers such as _SUCCESS."""
    if isinstance(system, fs.LocalFileSystem):  # pyarrow would leave out broken links
        paths = list(map(str, Path(folder).iterdir()))
    else:
        paths = [info.path for info in system.get_file_info(fs.FileSelector(folder))]
    return [path for path in paths if not PurePosixPath(path).name.startswith((".", "_"))]


def _natural(path: str) -> list[str]:
    """Sort day_2 before day_10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), path), path]


def is_parquet(path: str, declared: str | None) -> bool:
    if not (kind := declared or format_by_name(path)):
        raise UserError(f"{path}: its name does not tell its format. Set data.format, or --format.")
    return kind == "parquet"


def format_by_name(path: str) -> Literal["parquet", "text"] | None:
    name = PurePosixPath(path.lower()).name.removesuffix(".gz")
    if name.endswith((".parquet", ".parquet.gzip", ".parq", ".pq")):
        return "parquet"
    if name.endswith((".csv", ".tsv", ".txt")) or re.fullmatch(r"day_\d+", name):
        return "text"
    return None
