"""Writes a starter config for some data, with the reason for each choice as a comment.

`prepare` has it write the config for ranking too, and tells it what it knows of its own files.
"""

import json
import math
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath
from typing import Any

import numpy as np

from launch.init.evidence import MIN_SHARED_IDS
from launch.init.expressions import parse_labels, with_types
from launch.init.held_out import held_out
from launch.init.lists import NO_TABLE
from launch.init.notation import decimal_sign
from launch.init.roles import IdRole, Roles, find_roles
from launch.init.sample import Sample, label_texts, take_sample
from launch.init.splits import find_splits
from launch.init.tasks import guess_task
from launch.init.yaml_text import comment, flow, quoted
from trainer.core.errors import UserError
from trainer.core.sections.tasks import TaskConfig
from trainer.data.discovery.opening import checked_files
from trainer.data.sources.options import ReadOptions
from trainer.data.sources.source import UserFile
from trainer.data.sources.text.csv import TextFile
from trainer.data.transforms.derivation import Derivation
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.labels import LabelFormat

DIM = 16
EPOCH_STEPS = 230  # the batch size is the power of two that gives about this many, within limits


@dataclass(frozen=True)
class Prepared:
    """What need not be guessed of the files that `prepare` has made."""

    labels: list[str]
    splits: dict[str, list[str]]  # as the config is to name them
    roles: Roles
    left_out: list[str]


def starter_config(
    entries: list[str], given: list[str], options: ReadOptions, prepared: Prepared | None = None
) -> tuple[str, list[str]]:
    """Return the config's text, and notes on all that it leaves out or is in doubt about.

    `entries` are the files, folders and globs that the user has named, and `given` the `--label`s.
    Of `prepared` files, the entries are those to train on, and the text has no comment on top.
    """
    labels, derive = (prepared.labels, {}) if prepared else parse_labels(given)
    as_text = tuple((label, LabelFormat("text", is_optional=True)) for label in labels)
    derivation = Derivation(tuple(derive.items()))
    encoder = Encoder(tuple(labels), (), (), label_formats=as_text, derivation=derivation)
    splits, notes = ({"train": entries}, []) if prepared else find_splits(entries, options, encoder)
    encoder, options = with_types(encoder, splits["train"], options)
    files = checked_files(splits["train"], options, encoder, "DATA", notes.append)
    texts = label_texts(files, encoder)
    text_file = next((file for file in files if isinstance(file, TextFile)), None)
    options = replace(options, decimal=options.decimal or decimal_sign(text_file, texts))
    guesses = {
        label: guess_task(label, text, None if label in derive else options.decimal)
        for label, text in zip(labels, texts, strict=True)
    }
    tasks = {label: guess for label, guess in guesses.items() if guess.task != TaskConfig()}

    # The labels are now read as training will read them.
    formats = tuple((label, LabelFormat.of(guess.task)) for label, guess in tasks.items())
    encoder = replace(encoder, label_formats=formats)
    files = checked_files(splits["train"], options, encoder, "DATA", lambda _: None)
    sample = take_sample(files, encoder)
    notes += sample.unusable + _check_classes(labels, sample)
    notes += [f"{x!r} has the task {_task(y.task)}: {y.reason}." for x, y in tasks.items()]
    decimal = options.decimal or decimal_sign(text_file, sample.columns.values())
    if prepared:
        splits = prepared.splits
        roles = find_roles(sample, labels, decimal, prepared.roles, prepared.left_out)
    else:
        roles = find_roles(sample, labels, decimal)
    notes += roles.notes + _padding_notes(roles.ids)
    if not roles.ids:
        found = "".join(f"\n  {note}" for note in notes)
        raise UserError(f"The data has no column of ids, and a model needs one for a table.{found}")

    data = {split: _one_or_list(listed) for split, listed in splits.items()}
    if "valid" not in splits:
        valid_keys, valid_notes = held_out(sample, labels)
        data |= valid_keys
        notes += valid_notes + _sorting_notes(roles.ids)
    data |= _reading_keys(options, files, decimal)
    derive |= {name: part.sql for name, part in roles.derived.items()}
    types = {name: kind for part in roles.derived.values() for name, kind in part.types.items()}
    data |= {key: _block(x) for key, x in (("derive", derive), ("types", types)) if x}
    data["label"] = _one_or_list(labels)
    if roles.dense:
        data["dense"] = flow(roles.dense)
    origin = f"Made by `shardline init`, from {sample.rows:,} of about {sample.total:,} rows."
    lines = [
        *map(comment, [] if prepared else [origin, *notes]),
        "data:",
        *(f"  {key}: {value}".replace(": \n", ":\n") for key, value in data.items()),
        *["tasks:"] * bool(tasks),
        *(f"  {quoted(label)}: {_task(guess.task)}" for label, guess in tasks.items()),
        *tables_and_features(roles.ids, lambda _: {"dim": DIM}),
        *_training(sample.total),
    ]
    return "\n".join(lines) + "\n", notes


def config_name(entries: list[str]) -> str:
    """Name a config after its one file or folder of data, if that has a plain name."""
    stem = PurePosixPath(entries[0]).name.partition(".")[0]
    is_plain = len(entries) == 1 and re.fullmatch(r"\w[\w-]*", stem)
    return f"{stem if is_plain else 'config'}.yaml"


def _task(task: TaskConfig) -> str:
    """Return the keys that are set, as a YAML mapping on one line."""
    return json.dumps(task.model_dump(exclude_defaults=True)).replace('"', "")


def _padding_notes(ids: dict[str, IdRole]) -> list[str]:
    return [
        f"{name!r} seems padded with {column.notation.padding}. If that is an id, set its padding "
        "to none."
        for name, column in ids.items()
        if column.notation.padding_id is not None
    ]


def _sorting_notes(ids: dict[str, IdRole]) -> list[str]:
    """Return a note on the first column of ids that the rows are sorted by, if there is one."""
    for name, column in ids.items():
        if column.is_sorted:
            return [
                f"The rows are sorted by {name!r}, so the held-out ones are new to the model. "
                "Shuffle the rows, or give data.valid."
            ]
    return []


def _reading_keys(
    options: ReadOptions, files: Sequence[UserFile], decimal: str | None
) -> dict[str, str]:
    """Return the keys of `data` that say how to read the files, as YAML. Defaults are left out."""
    keys = {
        "format": options.format,
        "encoding": quoted(options.encoding) if options.encoding else None,
        "columns": flow(options.columns) if options.columns else None,
        "quoting": options.quoting or _detected_quoting(files),
        "decimal": "comma  # 1.234,5 is read as 1234.5" if decimal == "comma" else decimal,
        "bad_rows": "skip" if options.skips_bad_rows else None,
    }
    return {key: value for key, value in keys.items() if value}


def _detected_quoting(files: Sequence[UserFile]) -> str | None:
    """Return "none" if all text files have tabs, and one shows that its quotes are plain text.

    In the config, that then also holds for the files that do not show it, such as a short one.
    """
    dialects = [file.dialect for file in files if isinstance(file, TextFile)]
    only_tabs = all(dialect.delimiter == "\t" for dialect in dialects)
    return "none" if only_tabs and any(dialect.open_quote_at for dialect in dialects) else None


def _check_classes(labels: Sequence[str], sample: Sample) -> list[str]:
    """Refuse a label that has only one class, or return notes if only the sample is known to.

    A sample may have one class merely because the data is sorted.
    """
    known = (values[~np.isnan(values)] for values in sample.values)
    found = [
        f"{label!r} is {values[0]:g} in all {len(values):,} rows"
        for label, values in zip(labels, known, strict=True)
        if len(values) and not np.ptp(values)
    ]
    if found and sample.rows == sample.total:
        raise UserError(f"--label: {found[0]}. A model needs rows with different labels.")
    return [f"{text} of the sample. Check it, unless the rows are sorted by it." for text in found]


def tables_and_features(
    ids: dict[str, IdRole], keys_of: Callable[[str], dict[str, Any]]
) -> Iterator[str]:
    """Yield the lines of both sections, given the keys of each table by its name.

    A table is named after the column that owns it.
    """
    table_of = {name: _table_of(name, ids) for name in ids}
    yield "tables:  # with no `rows`, each id gets a row of its own"
    tables = [name for name in ids if table_of[name] == name]
    for table in tables:
        distinct = max(column.distinct for name, column in ids.items() if table_of[name] == table)
        yield f"  {quoted(table)}: {flow(keys_of(table))}  # about {distinct:,} ids"
    yield "features:"
    for name, column in ids.items():
        is_guessed = table_of[name] not in (name, column.notation.table)
        reason = "  # they have the same ids" if is_guessed else ""
        yield f"  {quoted(name)}: {_feature(column, table_of[name])}{reason}"


def _feature(column: IdRole, table: str) -> str:
    """Return a feature's keys as a YAML mapping on one line."""
    keys: dict[str, Any] = {"table": table}
    if column.is_list:
        keys["pooling"] = column.notation.pooling
    keys |= column.notation.model_dump(exclude={"table", "pooling"}, exclude_none=True)
    if column.max_length:
        keys["max_length"] = column.max_length
    return flow(keys)


def _table_of(name: str, ids: dict[str, IdRole]) -> str:
    """Return the name of the column whose table this one uses.

    That is its own, unless it is a list and exactly one column of single ids has much the same
    values, as a history of items has with the candidate item.
    """
    if ids[name].notation.table != NO_TABLE:
        return ids[name].notation.table
    if not ids[name].is_list:
        return name
    alike = [
        other
        for other, column in ids.items()
        if not column.is_list and _have_same_ids(ids[name], column)
    ]
    return alike[0] if len(alike) == 1 else name


def _have_same_ids(first: IdRole, second: IdRole) -> bool:
    """Return whether over half of the ids in either column are in both."""
    in_both = len(np.intersect1d(first.keys, second.keys, assume_unique=True))
    in_either = len(first.keys) + len(second.keys) - in_both
    return in_both >= MIN_SHARED_IDS and in_both / in_either > 0.5


def batch_size_for(rows: int) -> int:
    exponent = round(math.log2(max(rows / EPOCH_STEPS, 1)))
    return min(max(1 << exponent, 32), 8192)


def _training(rows: int) -> Iterator[str]:
    """Yield the lines of the model, the training and the optimizers, for data with these rows."""
    batch = batch_size_for(rows)
    yield "model: {name: dcn_v2}"
    yield f"train: {{batch_size: {batch}, epochs: 1}}  # a second epoch often overfits"
    yield "optimizer:"
    yield "  sparse: {name: rowwise_adagrad, lr: 0.03}"
    yield "  dense: {name: adagrad, lr: 0.02}"


def _block(texts: dict[str, str]) -> str:
    """Write a mapping under a key of `data`, with a line for each entry."""

    def scalar(text: str) -> str:
        is_plain = re.fullmatch(r"[a-z][\w ()\"'.,<>=!*/+-]*", text, re.ASCII)
        return text if is_plain and text != "null" else quoted(text)

    return "".join(f"\n    {quoted(name)}: {scalar(text)}" for name, text in texts.items())


def _one_or_list(texts: Sequence[str]) -> str:
    return flow(texts) if len(texts) > 1 else quoted(texts[0])
