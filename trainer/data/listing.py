"""From the files, folders and globs that a user names to a list of files."""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from pyarrow import fs

from trainer import run_files
from trainer.data import delta
from trainer.data.files import absolute, local_path, locate, reading
from trainer.data.values import fold
from trainer.errors import NoData, UserError
from trainer.folder import PARTIAL

# Tells the user what was left out, and why.
Note = Callable[[str], None]
# Columns that a file does not store, each with its one value in all of the file's rows.
Constants = tuple[tuple[str, str | None], ...]

MAX_NAMED = 3  # files in one note
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_HUDI, _ICEBERG = ".hoodie", "metadata"
_TABLE_MARKERS = (delta.LOG, _HUDI, _ICEBERG)


@dataclass(frozen=True)
class Listed:
    """A file that has been found, and not yet opened."""

    path: str
    outright: bool  # it was named itself, not through a folder or a glob
    table: delta.DeltaTable | None = field(default=None, repr=False, compare=False)

    def identity(self) -> object:
        """Return what is equal for all links to a file, and all spellings of its path."""
        if local := local_path(self.path):
            with reading(self.path):
                status = local.stat()
            return (status.st_dev, status.st_ino) if status.st_ino else local.resolve()
        return posixpath.normpath(self.path)

    def constants(self, stored: Iterable[str]) -> Constants:
        """Return the columns of folders such as day=3/, and those that only a table's log has."""
        folders = (part for part in self.path.split("/")[:-1] if "=" in part[1:])
        pairs = (map(unquote, folder.split("=", 1)) for folder in folders)
        values = {name: None if value == _HIVE_NULL else value for name, value in pairs}
        if self.table:
            values = dict.fromkeys(self.table.columns) | values | self.table.files[self.path]
        taken = set(map(fold, stored))
        return tuple((name, value) for name, value in values.items() if fold(name) not in taken)


class Lister:
    """Lists files for one command, which sees each Delta Lake table at one version."""

    def __init__(self, note: Note, versions: Mapping[str, int] | None = None) -> None:
        self._note = note
        self.versions = dict(versions or {})
        self._tables: dict[str, delta.DeltaTable | None] = {}  # that each folder is part of

    def files(self, entries: Iterable[str], key: str) -> list[Listed]:
        """List the files of each file, folder or glob, in the order given and then by name."""
        found: list[Listed] = []
        dead: list[str] = []
        for entry in map(absolute, entries):
            with reading(entry):
                matches = {file.path: file for file in self._matches(entry)}
            if not matches:
                raise NoData(f"{key}: there is no data file at {entry}. Check the path.")
            for path in sorted(matches, key=_natural):
                file = matches[path]
                if file.table and path not in file.table.files:
                    dead.append(path)
                else:
                    found.append(file)
        if dead and not found:
            raise UserError(
                f"{key}: {some_of(dead)} is in the folder of a Delta Lake table, whose log does "
                "not list it as live. Name the table's folder."
            )
        if dead:
            self._note(f"{key} leaves out {some_of(dead)}: the Delta Lake table no longer has it.")
        return found

    def _matches(self, entry: str) -> Iterator[Listed]:
        if re.fullmatch(r"\w+://[^/]+", entry):  # a whole bucket
            entry += "/"
        system, path = locate(entry)
        prefix = entry.removesuffix(path)
        path = posixpath.normpath(path) if ".." not in path.split("/") else path.rstrip("/")
        exists = system.get_file_info(path).type != fs.FileType.NotFound
        if exists or Path(path).is_symlink():
            yield from self._below(prefix + path, outright=True)
        elif glob.has_magic(path):
            parts = PurePosixPath(path).parts
            fixed = next(i for i, part in enumerate(parts) if glob.has_magic(part))
            for match in _glob(system, str(PurePosixPath(*parts[:fixed])), parts[fixed:]):
                yield from self._below(prefix + match, outright=False)

    def _below(self, location: str, outright: bool) -> Iterator[Listed]:
        """Yield a file, or all files below a folder."""
        real = os.path.realpath(local) if (local := local_path(location)) else location
        if local and real != str(local) and self._table_of(posixpath.dirname(real)):
            location = real  # a link into a table is part of it
        system, path = locate(location)
        kind = system.get_file_info(path).type
        parent = posixpath.dirname(location)
        if kind != fs.FileType.Directory:
            if kind == fs.FileType.File or Path(path).is_symlink():
                yield Listed(location, outright, self._table_of(parent))
            return
        names = _names(system, path)
        if not names.intersection(_TABLE_MARKERS):  # which spares a request for each
            self._tables.setdefault(location, self._table_of(parent))
        if table := self._table_of(location):
            live = (file for file in table.files if file.startswith(f"{location}/"))
            yield from (Listed(file, False, table) for file in live)
        else:
            for name in filter(_is_visible, names - _run_files(names)):
                yield from self._below(f"{location}/{name}", outright=False)

    def _table_of(self, folder: str) -> delta.DeltaTable | None:
        """Return the Delta Lake table that a folder is part of. Other kinds are refused."""
        if not folder.rpartition("://")[2].strip("/") or folder.endswith(":"):
            return None
        if folder not in self._tables:
            if _has(folder, delta.LOG):
                self._tables[folder] = delta.DeltaTable.load(folder, self.versions)
            else:
                _refuse_other_tables(folder)
                self._tables[folder] = self._table_of(posixpath.dirname(folder))
        return self._tables[folder]


def _refuse_other_tables(folder: str) -> None:
    kind = "Hudi" if _has(folder, _HUDI) else None
    if _has(folder, _ICEBERG):
        names = _names(*locate(f"{folder}/{_ICEBERG}"))
        if any(re.match(r"(v\d+|\d+-.*)(\.gz)?\.metadata\.json", name) for name in names):
            kind = "Iceberg"
    if kind:
        raise UserError(
            f"{folder} is an Apache {kind} table, which Shardline cannot read: its folder also "
            f"keeps deleted and replaced rows. {delta.COPY_IT}"
        )


def _has(folder: str, subfolder: str) -> bool:
    system, path = locate(f"{folder}/{subfolder}")
    try:
        return bool(system.get_file_info(path).type == fs.FileType.Directory)
    except OSError as error:
        # A user may be allowed to read their data, and nothing in the folders above it.
        if isinstance(error, PermissionError) or "ACCESS_DENIED" in str(error):
            return False
        raise


def _run_files(names: set[str]) -> set[str]:
    """Return the names that are a run's, if this is its folder. Data may lie there too."""
    is_run = {run_files.CONFIG, run_files.PLAN, run_files.METRICS} <= names
    return run_files.NAMES if is_run else set()


def _glob(system: fs.FileSystem, folder: str, parts: tuple[str, ...]) -> Iterator[str]:
    if not parts:
        yield folder
    elif system.get_file_info(folder).type == fs.FileType.Directory:
        if parts[0] == "**":
            yield from _glob(system, folder, parts[1:])
        for child in _children(system, folder):
            if parts[0] == "**":
                yield from _glob(system, child, parts)
            elif PurePosixPath(child).match(parts[0]):
                yield from _glob(system, child, parts[1:])


def _children(system: fs.FileSystem, folder: str) -> list[str]:
    """List a folder, without hidden files, unfinished ones, and markers such as _SUCCESS."""
    return [posixpath.join(folder, name) for name in _names(system, folder) if _is_visible(name)]


def _names(system: fs.FileSystem, folder: str) -> set[str]:
    if isinstance(system, fs.LocalFileSystem):  # pyarrow would leave out broken links
        return {path.name for path in Path(folder).iterdir()}
    return {info.base_name for info in system.get_file_info(fs.FileSelector(folder))}


def _is_visible(name: str) -> bool:
    return not (name.startswith((".", "_")) or name.endswith(PARTIAL))


def _natural(path: str) -> list[str]:
    """Sort day_2 before day_10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), path), path]


def some_of(paths: list[str]) -> str:
    """Name the first few files, and count the others."""
    more = len(paths) - MAX_NAMED
    return ", ".join(paths[:MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")
