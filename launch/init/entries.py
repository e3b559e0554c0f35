"""From the files, folders and globs that a user names to data files, and back to a short list."""

import glob
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile

from pyarrow import fs

from trainer.data.discovery.listing import Listed, Lister
from trainer.io.paths import absolute, kind_of, reading

FEW = 4  # so many entries are listed, and more are replaced by a glob


@dataclass(frozen=True)
class NamedData:
    """A file that an entry leads to, or a Delta Lake table, which is never taken apart."""

    entry: str  # the file, folder or glob that the user gave
    path: str  # begins as the entry does, so it stays relative if that is
    files: tuple[Listed, ...]
    is_table: bool
    # The folders above it that the entry names or holds whole, outermost first. There are none
    # if the entry, or its glob, names the member itself.
    folders: tuple[str, ...]


def members_of(entry: str) -> list[NamedData]:
    """List what an entry leads to, in the order in which training would read it."""
    if re.fullmatch(r"\w+://[^/]+", entry):  # a whole bucket
        entry += "/"
    parts = entry.rstrip("/").split("/")
    is_glob = glob.has_magic(entry) and _kind(absolute(entry)) == fs.FileType.NotFound
    fixed = [*takewhile(lambda part: not glob.has_magic(part), parts)] if is_glob else parts
    root = absolute("/".join(fixed) or ("/" if fixed else ".")).rstrip("/")
    least_depth = max(len(parts) - parts.count("**"), 1)
    # Under a glob such as **/*.csv, a deeper folder may also hold files that do not match.
    takes_whole_folders = "**" not in parts[:-1]

    def folders_above(path: str) -> tuple[str, ...]:
        names = path.split("/")
        return tuple("/".join(names[:depth]) for depth in range(least_depth, len(names)))

    files_of: dict[str, list[Listed]] = {}
    tables = set()
    for file in _listed(entry):
        path = "/".join(fixed + file.path.removeprefix(root).split("/")[1:])
        whole = (x for x in folders_above(path) if file.table and absolute(x) == file.table.root)
        if table := next(whole, None):
            tables.add(table)
        files_of.setdefault(table or path, []).append(file)
    members = []
    for path, files in files_of.items():
        folders = folders_above(path) if takes_whole_folders else ()
        members.append(NamedData(entry, path, tuple(files), path in tables, folders))
    return members


def shortest(chosen: Sequence[NamedData], others: Sequence[NamedData]) -> list[str]:
    """Return a few entries that lead to all the chosen members, and to none of the others."""
    mixed_entries = {member.entry for member in others}
    mixed_folders = {folder for member in others for folder in member.folders}
    files_of: dict[str, list[str]] = {}
    for member in chosen:
        if member.entry in mixed_entries:
            unmixed = (x for x in member.folders if x not in mixed_folders)
            entry = next(unmixed, member.path)
        else:
            entry = member.entry
        files_of.setdefault(entry, []).extend(file.path for file in member.files)

    entries = []
    for _, group in groupby(files_of, key=lambda entry: entry.count("/")):
        alike = list(group)
        files = [file for entry in alike for file in files_of[entry]]
        exact = (
            pattern for pattern in _globs(alike) if [x.path for x in _listed(pattern)] == files
        )
        pattern = next(exact, None)
        entries += [pattern] if pattern else alike
    return entries


def _listed(entry: str) -> list[Listed]:
    return Lister(lambda _: None).files([entry], "DATA")  # its notes come when the files are read


def _kind(location: str) -> fs.FileType:
    with reading(location):
        return kind_of(location)


def _globs(paths: list[str]) -> Iterator[str]:
    """Yield globs that match all these paths of one depth, and maybe more, simplest first."""
    if len(paths) <= FEW or any(map(glob.has_magic, paths)):
        return
    levels = [sorted(set(names)) for names in zip(*(x.split("/") for x in paths), strict=True)]
    # A glob cannot stand for the start of a URI, for .. or for a name that listings hide.
    hosts = levels[:3] if any("://" in path for path in paths) else []
    varying = [name for names in levels if names[1:] for name in names]
    if any(names[1:] for names in hosts) or any(x[:1] in ("", ".", "_", "~") for x in varying):
        return
    yield from dict.fromkeys(map("/".join, zip(*map(_patterns, levels), strict=True)))


def _common_start(texts: list[str]) -> str:
    alike = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in alike)


def _patterns(names: list[str]) -> tuple[str, str, str]:
    """Return three patterns that match all names: day*.csv, day*train*.csv, day[12]*.csv."""
    if len(names) == 1:
        return names[0], names[0], names[0]
    start = _common_start(names).rstrip("0123456789")
    rests = [name.removeprefix(start) for name in names]
    end = _common_start([rest[::-1] for rest in rests]).rstrip("0123456789")[::-1]
    middles = [rest.removesuffix(end) for rest in rests]
    plain = f"{start}*{end}"
    words = (x for x in re.findall("[A-Za-z]+", middles[0]) if all(x in m for m in middles))
    word = max(words, key=len, default=None)
    initials = sorted({middle[:1] for middle in middles})
    return (
        plain,
        f"{start}*{word}*{end}" if word else plain,
        f"{start}[{''.join(initials)}]*{end}" if all(map(str.isalnum, initials)) else plain,
    )
