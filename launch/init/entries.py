"""Expands the user's entries into data files, and shortens a set of files back into entries.

An entry is a file, a folder or a glob, as given on the command line or written in `data.train`.
Its members are the files that it leads to. `splits` assigns each member to a split, and then needs
a short list of entries for each split to write into the config.
"""

import glob
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, takewhile

from pyarrow import fs

from trainer.data.discovery.listing import Listed, Lister
from trainer.io.paths import absolute, kind_of, reading

MAX_LISTED = 4  # more entries than this are replaced by a glob, if one matches exactly


@dataclass(frozen=True)
class EntryMember:
    """A file that an entry leads to, or a Delta Lake table, which is never taken apart."""

    entry: str  # the file, folder or glob that the user gave
    path: str  # begins as the entry does, so it stays relative if that is
    files: tuple[Listed, ...]
    is_table: bool
    # The folders above it whose files all belong to the entry, outermost first. Any of them could
    # stand for it in the config. There are none if the entry, or its glob, names the member itself.
    folders: tuple[str, ...]


def members_of(entry: str) -> list[EntryMember]:
    """List what an entry leads to, in the order in which training would read it."""
    if re.fullmatch(r"\w+://[^/]+", entry):  # a whole bucket
        entry += "/"
    parts = entry.rstrip("/").split("/")
    is_glob = glob.has_magic(entry) and _kind(absolute(entry)) == fs.FileType.NotFound
    # The leading parts, before any wildcard. Paths are spelt with these, as the user wrote them.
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
        table = _table_among(folders_above(path), file)
        if table:
            tables.add(table)
        files_of.setdefault(table or path, []).append(file)
    members = []
    for path, files in files_of.items():
        folders = folders_above(path) if takes_whole_folders else ()
        members.append(EntryMember(entry, path, tuple(files), path in tables, folders))
    return members


def shortest_entries(chosen: Sequence[EntryMember], others: Sequence[EntryMember]) -> list[str]:
    """Return a few entries that lead to all the chosen members, and to none of the others."""
    # An entry or a folder is mixed if it also leads to one of the others.
    mixed_entries = {member.entry for member in others}
    mixed_folders = {folder for member in others for folder in member.folders}
    files_of: dict[str, list[str]] = {}
    for member in chosen:
        if member.entry in mixed_entries:
            unmixed = (folder for folder in member.folders if folder not in mixed_folders)
            entry = next(unmixed, member.path)
        else:
            entry = member.entry
        files_of.setdefault(entry, []).extend(file.path for file in member.files)

    entries = []
    for _, group in groupby(files_of, key=lambda entry: entry.count("/")):
        same_depth = list(group)
        files = [file for entry in same_depth for file in files_of[entry]]
        pattern = _exact_glob(same_depth, files)
        entries += [pattern] if pattern else same_depth
    return entries


def _table_among(folders: Sequence[str], file: Listed) -> str | None:
    """Return the folder that is the root of the file's Delta Lake table, if one is."""
    if not file.table:
        return None
    return next((folder for folder in folders if absolute(folder) == file.table.root), None)


def _exact_glob(entries: list[str], files: list[str]) -> str | None:
    """Return a glob to replace the entries, if one lists exactly their files, in their order."""
    for pattern in _globs(entries):
        if [file.path for file in _listed(pattern)] == files:
            return pattern
    return None


def _listed(entry: str) -> list[Listed]:
    # The lister's notes are dropped here, as they are given again when the files are read.
    return Lister(lambda _: None).files([entry], "DATA")


def _kind(location: str) -> fs.FileType:
    with reading(location):
        return kind_of(location)


def _globs(paths: list[str]) -> Iterator[str]:
    """Yield globs that match all these paths of one depth, and maybe more, simplest first."""
    if len(paths) <= MAX_LISTED or any(map(glob.has_magic, paths)):
        return
    parts = [path.split("/") for path in paths]
    levels = [sorted(set(names)) for names in zip(*parts, strict=True)]  # the names at each depth
    # A wildcard cannot stand for a URI's scheme or host, for .., or for a name that listings hide.
    is_uri = any("://" in path for path in paths)
    if is_uri and any(len(names) > 1 for names in levels[:3]):
        return
    varying = [name for names in levels if len(names) > 1 for name in names]
    if any(name[:1] in ("", ".", "_", "~") for name in varying):
        return
    patterns = [_patterns(names) for names in levels]
    globs = ["/".join(of_one_kind) for of_one_kind in zip(*patterns, strict=True)]
    yield from dict.fromkeys(globs)


def _common_start(texts: list[str]) -> str:
    alike = takewhile(lambda letters: len(set(letters)) == 1, zip(*texts, strict=False))
    return "".join(letters[0] for letters in alike)


def _patterns(names: list[str]) -> tuple[str, str, str]:
    """Return three patterns that each match all the names.

    They are of the kinds day*.csv, day*train*.csv and day[12]*.csv. The first stands in for a kind
    that the names do not allow.
    """
    if len(names) == 1:
        return names[0], names[0], names[0]
    start = _common_start(names).rstrip("0123456789")
    rests = [name.removeprefix(start) for name in names]
    end = _common_start([rest[::-1] for rest in rests]).rstrip("0123456789")[::-1]
    middles = [rest.removesuffix(end) for rest in rests]
    plain = f"{start}*{end}"
    words = re.findall("[A-Za-z]+", middles[0])
    shared_words = [word for word in words if all(word in middle for middle in middles)]
    word = max(shared_words, key=len, default=None)
    initials = sorted({middle[:1] for middle in middles})
    return (
        plain,
        f"{start}*{word}*{end}" if word else plain,
        f"{start}[{''.join(initials)}]*{end}" if all(map(str.isalnum, initials)) else plain,
    )
