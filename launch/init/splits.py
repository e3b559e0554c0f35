"""Assigns the files that a user names to training, validation and the test.

`entries` lists the files, and `split_names` reads their paths. Each file then gets a destination:
a split, or the reason why it is left out.
"""

import posixpath
from pathlib import PurePosixPath

from launch.init.entries import EntryMember, members_of, shortest_entries
from launch.init.split_names import REMEDY, named_splits
from trainer.core.errors import MissingColumnError, NotDataError, UserError
from trainer.data.config import SPLITS
from trainer.data.discovery.opening import inspect
from trainer.data.sources.options import ReadOptions, format_by_name
from trainer.data.transforms.encoder import Encoder
from trainer.io.paths import absolute

# The destinations of files that are left out. Each is also the reason in the note.
_UNNAMED = "its name is no split's"
_UNLABELLED = "it has no label"
_UNKNOWN_FORMAT = "its name tells no format"

_AMBIGUOUS_ENDINGS = (".json", ".txt")  # these may be data, or notes beside the data


def find_splits(
    entries: list[str], options: ReadOptions, labels: Encoder
) -> tuple[dict[str, list[str]], list[str]]:
    """Return each split's entries, and notes for the user. `labels` encodes the label columns.

    All files are for training, unless their names say otherwise.
    """
    members = [member for entry in entries for member in members_of(entry)]
    data = _data_among(members, options, labels)
    if not data:  # the reader says what is wrong with them
        return {"train": entries}, []
    paths = [posixpath.normpath(absolute(member.path)) for member in data]
    names, all_seem_held_out = named_splits(paths)
    if not any(names):
        note = "All files are for training: a word such as 'test' that all have tells none apart."
        return {"train": entries}, [note] if all_seem_held_out else []

    named = dict(zip(data, names, strict=True))
    destinations = _destinations(named, options, labels)
    side_files = [member for member in members if member not in named]
    destinations |= _side_file_destinations(side_files, destinations)
    in_reading_order = {member: destinations[member] for member in members}
    listed = _entries_by_destination(in_reading_order)
    if "train" not in listed:
        raise UserError(
            f"DATA: every file is named for validation or the test, such as {data[0].path}. "
            f"Add the files to train on. {REMEDY}"
        )
    splits = {split: listed[split] for split in SPLITS if split in listed}
    return splits, _split_notes(splits) + _left_out_notes(listed)


def _entries_by_destination(destinations: dict[EntryMember, str]) -> dict[str, list[str]]:
    listed = {}
    for destination in dict.fromkeys(destinations.values()):
        chosen = [member for member, own in destinations.items() if own == destination]
        others = [member for member, own in destinations.items() if own != destination]
        listed[destination] = shortest_entries(chosen, others)
    return listed


def _split_notes(splits: dict[str, list[str]]) -> list[str]:
    """Say what went to which split, unless the entries' names make that evident."""
    is_evident = all(_is_evident(entry, split) for split in splits for entry in splits[split])
    if len(splits) == 1 or is_evident:
        return []
    clauses = (f"data.{split} is {', '.join(map(repr, splits[split]))}" for split in splits)
    return [f"Going by the names, {'; '.join(clauses)}."]


def _left_out_notes(listed: dict[str, list[str]]) -> list[str]:
    notes = [
        f"{entry!r} is left out: {reason}."
        for reason in (_UNNAMED, _UNLABELLED)
        for entry in listed.get(reason, [])
    ]
    if unknown := ", ".join(map(repr, listed.get(_UNKNOWN_FORMAT, []))):
        notes.append(f"Left out, as not data or of no known format (see --format): {unknown}.")
    return notes


def _data_among(
    members: list[EntryMember], options: ReadOptions, labels: Encoder
) -> list[EntryMember]:
    """Return the members that are data, as opposed to side files such as a README.

    A member's name decides or, where that leaves doubt, its content.
    """
    data = set()
    doubtful = []
    for member in members:
        is_known = format_by_name(member.path) and _ending(member) not in _AMBIGUOUS_ENDINGS
        if member.is_table or member.path == member.entry or is_known:
            data.add(member)
        elif options.format or format_by_name(member.path):
            try:
                inspect(member.files[0], options, labels)
                data.add(member)
            except NotDataError:
                doubtful.append(member)
    endings = set(map(_ending, data))  # beside train.txt, test.txt is data that has no label
    data.update(member for member in doubtful if _ending(member) in endings)
    return [member for member in members if member in data]


def _ending(member: EntryMember) -> str:
    return PurePosixPath(member.path).suffix.lower()


def _destinations(
    named: dict[EntryMember, str | None], options: ReadOptions, labels: Encoder
) -> dict[EntryMember, str]:
    """Return each member's split, or the reason why it has none."""
    with_training = {member.entry for member, split in named.items() if split == "train"}
    destinations = {}
    for member, split in named.items():
        if split is None:
            # Beside a folder's train.csv, its other files are often lookups or submissions.
            is_extra = member.entry in with_training and member.folders
            destinations[member] = _UNNAMED if is_extra else "train"
        elif split == "train" or _has_labels(member, options, labels):
            destinations[member] = split
        else:
            destinations[member] = _UNLABELLED
    return destinations


def _side_file_destinations(
    side_files: list[EntryMember], destinations: dict[EntryMember, str]
) -> dict[EntryMember, str]:
    """Leave each side file out, unless all the data under its folder has one destination.

    It then goes there too, so that the folder stays one entry, and the reader judges the file.
    """
    in_folder: dict[str, set[str]] = {}
    for member, destination in destinations.items():
        for folder in member.folders:
            in_folder.setdefault(folder, set()).add(destination)
    found = {}
    for member in side_files:
        beside = in_folder.get(posixpath.dirname(member.path), set())
        found[member] = min(beside) if len(beside) == 1 else _UNKNOWN_FORMAT
    return found


def _has_labels(member: EntryMember, options: ReadOptions, labels: Encoder) -> bool:
    try:
        for file in member.files:
            inspect(file, options, labels)
    except MissingColumnError:
        return False
    return True


def _is_evident(entry: str, split: str) -> bool:
    return split in posixpath.basename(entry.rstrip("/")).lower()
