"""Which of the files that a user names are for training, validation and the test."""

import posixpath
from pathlib import PurePosixPath

from launch.init.entries import NamedData, members_of, shortest
from launch.init.split_names import REMEDY, named_splits
from trainer.core.errors import MissingColumn, NotData, UserError
from trainer.data.config import SPLITS
from trainer.data.discovery.opening import inspect
from trainer.data.sources.options import ReadOptions, format_by_name
from trainer.data.transforms.encoder import Encoder
from trainer.io.paths import absolute

# Why a file goes to no split.
_UNNAMED = "its name is no split's"
_UNLABELLED = "it has no label"
_UNKNOWN_FORMAT = "its name tells no format"

_ENDINGS_OF_NOTES = (".json", ".txt")  # which data has too


def find_splits(
    entries: list[str], options: ReadOptions, labels: Encoder
) -> tuple[dict[str, list[str]], list[str]]:
    """Return each split's entries, and notes. All are for training unless names say otherwise."""
    members = [member for entry in entries for member in members_of(entry)]
    data = _data_among(members, options, labels)
    if not data:  # the reader says what is wrong with them
        return {"train": entries}, []
    paths = [posixpath.normpath(absolute(member.path)) for member in data]
    names, all_held_out = named_splits(paths)
    if not any(names):
        note = "All files are for training: a word such as 'test' that all have tells none apart."
        return {"train": entries}, [note] if all_held_out else []

    named = dict(zip(data, names, strict=True))
    fates = _fates(named, options, labels)
    fates |= _fates_of_side_files([x for x in members if x not in named], fates)
    fates = {member: fates[member] for member in members}  # in the order of reading
    listed = {
        fate: shortest(
            [member for member in fates if fates[member] == fate],
            [member for member in fates if fates[member] != fate],
        )
        for fate in dict.fromkeys(fates.values())
    }
    if "train" not in listed:
        raise UserError(
            f"DATA: every file is named for validation or the test, such as {data[0].path}. "
            f"Add the files to train on. {REMEDY}"
        )
    splits = {split: listed[split] for split in SPLITS if split in listed}
    notes = [
        f"{entry!r} is left out: {reason}."
        for reason in (_UNNAMED, _UNLABELLED)
        for entry in listed.get(reason, [])
    ]
    if unknown := ", ".join(map(repr, listed.get(_UNKNOWN_FORMAT, []))):
        notes.append(f"Left out, as not data or of no known format (see --format): {unknown}.")
    if len(splits) > 1 and not all(
        _is_evident(x, split) for split in splits for x in splits[split]
    ):
        places = (f"data.{split} is {', '.join(map(repr, splits[split]))}" for split in splits)
        notes.insert(0, f"Going by the names, {'; '.join(places)}.")
    return splits, notes


def _data_among(members: list[NamedData], options: ReadOptions, labels: Encoder) -> list[NamedData]:
    """Leave out what seems a side file, by its name or, where that leaves doubt, by its content."""
    data = set()
    doubtful = []
    for member in members:
        is_known = format_by_name(member.path) and _ending(member) not in _ENDINGS_OF_NOTES
        if member.is_table or member.path == member.entry or is_known:
            data.add(member)
        elif options.format or format_by_name(member.path):
            try:
                inspect(member.files[0], options, labels)
                data.add(member)
            except NotData:
                doubtful.append(member)
    endings = set(map(_ending, data))  # beside train.txt, test.txt is data that has no label
    data.update(member for member in doubtful if _ending(member) in endings)
    return [member for member in members if member in data]


def _ending(member: NamedData) -> str:
    return PurePosixPath(member.path).suffix.lower()


def _fates(
    named: dict[NamedData, str | None], options: ReadOptions, labels: Encoder
) -> dict[NamedData, str]:
    """Return each member's split, or the reason why it has none."""
    with_training = {member.entry for member, split in named.items() if split == "train"}
    fates = {}
    for member, split in named.items():
        if split is None:
            # Beside a folder's train.csv, its other files are often lookups or submissions.
            is_extra = member.entry in with_training and member.folders
            fates[member] = _UNNAMED if is_extra else "train"
        elif split == "train" or _has_labels(member, options, labels):
            fates[member] = split
        else:
            fates[member] = _UNLABELLED
    return fates


def _fates_of_side_files(
    side_files: list[NamedData], fates: dict[NamedData, str]
) -> dict[NamedData, str]:
    """Files of no known format are left out, unless all the data under their folder has one fate.

    They then share it, so that the folder stays one entry, and the reader judges them.
    """
    in_folder: dict[str, set[str]] = {}
    for member, fate in fates.items():
        for folder in member.folders:
            in_folder.setdefault(folder, set()).add(fate)
    found = {}
    for member in side_files:
        beside = in_folder.get(posixpath.dirname(member.path), set())
        found[member] = min(beside) if len(beside) == 1 else _UNKNOWN_FORMAT
    return found


def _has_labels(member: NamedData, options: ReadOptions, labels: Encoder) -> bool:
    try:
        for file in member.files:
            inspect(file, options, labels)
    except MissingColumn:
        return False
    return True


def _is_evident(entry: str, split: str) -> bool:
    return split in posixpath.basename(entry.rstrip("/")).lower()
