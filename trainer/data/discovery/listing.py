"""Expands the files, folders and globs that a user names into a list of files.

It works on disks and in object stores. In a Delta Lake table, only the files that its log calls
live are listed. Hudi and Iceberg tables are refused.
"""

import glob
import os
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

from pyarrow import fs

from trainer.core.errors import NoDataError, UserError
from trainer.data.discovery import delta
from trainer.data.transforms.parsing.values import fold
from trainer.io import run_files
from trainer.io.access import ACCESS_DENIED, Denied
from trainer.io.folder import PARTIAL
from trainer.io.outage import patiently
from trainer.io.paths import absolute, kind_of, local_path, locate, on_store, reading

# Tells the user what was left out, and why.
Note = Callable[[str], None]
# Columns that a file does not store, each with its one value in all of the file's rows.
Constants = tuple[tuple[str, str | None], ...]

MAX_NAMED = 3  # files in one note
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
# The subfolders that mark a folder as a table of these formats.
_HUDI = ".hoodie"
_ICEBERG = "metadata"
TABLE_MARKERS = (delta.LOG, _HUDI, _ICEBERG)


@dataclass(frozen=True)
class Listed:
    """A file that has been found, and not yet opened."""

    path: str
    outright: bool  # it was named itself, not through a folder or a glob
    # The Delta Lake table whose folder it is in.
    table: delta.DeltaTable | None = field(default=None, repr=False, compare=False)
    optional: tuple[str, ...] = field(default=(), repr=False, compare=False)  # it may lack them

    def identity(self) -> object:
        """Return a key that is equal for all links to a file, and all spellings of its path."""
        if local := local_path(self.path):
            with reading(self.path):
                status = local.stat()
            return (status.st_dev, status.st_ino) if status.st_ino else local.resolve()
        return posixpath.normpath(self.path)

    def constants(self, stored: Iterable[str]) -> Constants:
        """Return the columns from partition folders such as day=3/, and from a table's log.

        A column that is `stored` in the file itself is left out. An optional one that is nowhere
        to be found is null.
        """
        folders = (part for part in self.path.split("/")[:-1] if "=" in part[1:])
        pairs = (map(unquote, folder.split("=", 1)) for folder in folders)
        values = {name: None if value == _HIVE_NULL else value for name, value in pairs}
        if self.table:
            values = dict.fromkeys(self.table.columns) | values | self.table.files[self.path]
        given = set(map(fold, values))
        values |= {name: None for name in self.optional if fold(name) not in given}
        taken = set(map(fold, stored))
        return tuple((name, value) for name, value in values.items() if fold(name) not in taken)


class Lister:
    """Lists files for one command, which sees each Delta Lake table at one version."""

    def __init__(self, note: Note, versions: Mapping[str, int] | None = None) -> None:
        """`versions` pins tables, by their ids. Any other is read at its newest, and added."""
        self._note = note
        self.versions = dict(versions or {})
        self._tables: dict[str, delta.DeltaTable | None] = {}  # by each folder seen so far

    def files(self, entries: Iterable[str], key: str) -> list[Listed]:
        """List the files of each file, folder or glob, in the order given and then by name.

        `key` is the config key or the flag that the entries come from, for messages.
        """
        found: list[Listed] = []
        removed: list[str] = []  # in a table's folder, and not live in its log
        for entry in map(absolute, entries):
            with reading(entry):
                matches = {file.path: file for file in self._matches(entry)}
            if not matches:
                raise NoDataError(f"{key}: there is no data file at {entry}. Check the path.")
            for path in sorted(matches, key=natural_key):
                file = matches[path]
                if file.table and path not in file.table.files:
                    removed.append(path)
                else:
                    found.append(file)
        if removed and not found:
            raise UserError(
                f"{key}: {some_of(removed)} is in the folder of a Delta Lake table, whose log does "
                "not list it as live. Name the table's folder."
            )
        if removed:
            self._note(
                f"{key} leaves out {some_of(removed)}: the Delta Lake table no longer has it."
            )
        return found

    def _matches(self, entry: str) -> Iterator[Listed]:
        """Yield one entry's files. It counts as a glob only if nothing has that very name."""
        if re.fullmatch(r"\w+://[^/]+", entry):  # a whole bucket
            entry += "/"
        _, path = patiently(lambda: locate(entry))  # which may ask for a bucket's region
        prefix = entry.removesuffix(path)  # such as s3://
        path = posixpath.normpath(path) if ".." not in path.split("/") else path.rstrip("/")
        kind = kind_of(prefix + path)
        if kind != fs.FileType.NotFound or Path(path).is_symlink():
            yield from self._walk(prefix + path, kind, outright=True)
        elif glob.has_magic(path):
            parts = PurePosixPath(path).parts
            first_pattern = next(i for i, part in enumerate(parts) if glob.has_magic(part))
            folder = prefix + str(PurePosixPath(*parts[:first_pattern]))
            for match, kind in _glob(folder, kind_of(folder), parts[first_pattern:]):
                yield from self._walk(match, kind, outright=False)

    def _walk(self, location: str, kind: fs.FileType, outright: bool) -> Iterator[Listed]:
        """Yield a file, or all files below a folder."""
        real = os.path.realpath(local) if (local := local_path(location)) else location
        if local and real != str(local) and self._table_of(posixpath.dirname(real)):
            location = real  # a link into a table is part of it
        parent = posixpath.dirname(location)
        if kind != fs.FileType.Directory:
            if kind == fs.FileType.File or (local and local.is_symlink()):
                yield Listed(location, outright, self._table_of(parent))
            return
        names = _list_folder(location)
        # The listing may show that this is no table's root, which saves a request for each marker.
        if names.keys().isdisjoint(TABLE_MARKERS):
            self._tables.setdefault(location, self._table_of(parent))
        if table := self._table_of(location):
            live = (file for file in table.files if file.startswith(f"{location}/"))
            yield from (Listed(file, False, table) for file in live)
        else:
            for name in filter(is_visible, names.keys() - _run_files(set(names))):
                child = f"{location}/{name}"
                yield from self._walk(child, names[name] or kind_of(child), outright=False)

    def _table_of(self, folder: str) -> delta.DeltaTable | None:
        """Return the Delta Lake table that a folder is part of, with its log read once."""
        if _is_root(folder):
            return None
        if folder not in self._tables:
            if _is_table(folder):
                self._tables[folder] = delta.DeltaTable.load(folder, self.versions)
            else:
                self._tables[folder] = self._table_of(posixpath.dirname(folder))
        return self._tables[folder]


def table_root(folder: str) -> str | None:
    """Return the folder of the Delta Lake table that this one is part of. Its log is not read."""
    if _is_root(folder):
        return None
    return folder if _is_table(folder) else table_root(posixpath.dirname(folder))


def _is_root(folder: str) -> bool:
    return not folder.rpartition("://")[2].strip("/") or folder.endswith(":")


def _is_table(folder: str) -> bool:
    """Return whether a folder is a Delta Lake table's own. Other kinds of table are refused."""
    if _has_subfolder(folder, delta.LOG):
        return True
    kind = "Hudi" if _has_subfolder(folder, _HUDI) else None
    if _has_subfolder(folder, _ICEBERG):
        names = _list_folder(f"{folder}/{_ICEBERG}")
        if any(re.match(r"(v\d+|\d+-.*)(\.gz)?\.metadata\.json", name) for name in names):
            kind = "Iceberg"
    if kind:
        raise UserError(
            f"{folder} is an Apache {kind} table, which Shardline cannot read: its folder also "
            f"keeps deleted and replaced rows. {delta.COPY_ADVICE}"
        )
    return False


def _has_subfolder(folder: str, subfolder: str) -> bool:
    # A user may be allowed to read their data, and nothing in the folders above it.
    try:
        return bool(kind_of(f"{folder}/{subfolder}") == fs.FileType.Directory)
    except PermissionError:
        return False
    except Denied as error:
        if ACCESS_DENIED in str(error):
            return False
        raise


def _run_files(names: set[str]) -> set[str]:
    """Return the names of a run's own files, if `names` are those of a run's folder."""
    is_run = {run_files.CONFIG, run_files.PLAN, run_files.METRICS} <= names
    return run_files.NAMES if is_run else set()


def _glob(
    location: str, kind: fs.FileType, parts: tuple[str, ...]
) -> Iterator[tuple[str, fs.FileType]]:
    """Yield the matches, without hidden files, unfinished ones, and markers such as _SUCCESS."""
    if not parts:
        yield location, kind
    elif kind == fs.FileType.Directory:
        if parts[0] == "**":
            yield from _glob(location, kind, parts[1:])
        rest = parts if parts[0] == "**" else parts[1:]
        for name, listed_kind in _list_folder(location).items():
            if is_visible(name) and (parts[0] == "**" or PurePosixPath(name).match(parts[0])):
                child = posixpath.join(location, name)
                yield from _glob(child, listed_kind or kind_of(child), rest)


def _list_folder(folder: str) -> dict[str, fs.FileType | None]:
    """List a folder. An object store tells each entry's kind too, which spares a request."""
    if local := local_path(folder):  # pyarrow would leave out broken links
        return dict.fromkeys(path.name for path in local.iterdir())
    found = on_store(folder, lambda system, path: system.get_file_info(fs.FileSelector(path)))
    # Where an object and a folder have the same name, the object comes last and is kept.
    return {x.base_name: x.type for x in sorted(found, key=lambda entry: entry.is_file)}


def is_visible(name: str) -> bool:
    """Return False for a hidden file, an unfinished one, or a marker such as _SUCCESS."""
    return not (name.startswith((".", "_")) or name.endswith(PARTIAL))


def natural_key(path: str) -> list[str]:
    """Return a sort key that puts day_2 before day_10."""
    return [re.sub(r"\d+", lambda digits: digits[0].zfill(20), path), path]


def some_of(paths: list[str]) -> str:
    """Name the first few files, and count the others."""
    more = len(paths) - MAX_NAMED
    return ", ".join(paths[:MAX_NAMED]) + (f" and {more:,} more" if more > 0 else "")
