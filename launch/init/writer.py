"""Writes the config, with its reasons as comments."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from launch.init.evidence import SHARED_IDS
from launch.init.held_out import held_out
from launch.init.notation import decimal_sign
from launch.init.roles import IdColumn, find_roles
from launch.init.sample import Sample, take_sample
from launch.init.splits import find_splits
from trainer.core.errors import UserError
from trainer.core.schema import FeatureConfig
from trainer.data.discovery.opening import checked_files
from trainer.data.sources.csv import TextFile
from trainer.data.sources.options import ReadOptions
from trainer.data.sources.source import UserFile
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.values import fold

DIM = 16
EPOCH_STEPS = 230  # at least, as far as the batch size may fall


def starter_config(
    entries: list[str], labels: Sequence[str], options: ReadOptions
) -> tuple[str, list[str]]:
    """Return its text, and notes on all that it leaves out or is in doubt about."""
    labels = [*{fold(label): label for label in labels}.values()]
    encoder = Encoder(tuple(labels), (), ())
    splits, notes = find_splits(entries, options, encoder)
    files = checked_files(splits["train"], options, encoder, "DATA", notes.append)
    sample = take_sample(files, encoder)
    notes += sample.unusable + _one_sided(labels, sample)
    decimal = options.decimal or decimal_sign(sample)
    roles = find_roles(sample, labels, decimal)
    dense = roles.dense
    ids = roles.ids
    notes += roles.notes
    notes += [
        f"{name!r} seems padded with {padding}. If that is an id, set its padding to none."
        for name in ids
        if (padding := ids[name].notation.padding) is not None
    ]
    if not ids:
        found = "".join(f"\n  {note}" for note in notes)
        raise UserError(f"The data has no column of ids, and a model needs one for a table.{found}")

    data = {split: _one_or_list(listed) for split, listed in splits.items()}
    if "valid" not in splits:
        keys, lacking = held_out(sample, labels)
        data |= keys
        notes += lacking
        notes += [
            f"The rows are sorted by {name!r}, so the held-out ones are new to the model. "
            "Shuffle the rows, or give data.valid."
            for name in [name for name in ids if ids[name].is_sorted][:1]
        ]
    reading = {
        "format": options.format,
        "encoding": options.encoding and _quoted(options.encoding),
        "columns": options.columns and _list(options.columns),
        "quoting": options.quoting or _plain_quotes(files),
        "decimal": "comma  # 1.234,5 is read as 1234.5" if decimal == "comma" else decimal,
        "bad_rows": options.skips_bad_rows and "skip",
    }
    data |= {key: value for key, value in reading.items() if value}
    data |= {"label": _one_or_list(labels)} | ({"dense": _list(dense)} if dense else {})
    lines = [
        f"# Made by `shardline init`, from {sample.rows:,} of about {sample.total:,} rows.",
        *(f"# {_printable(note)}" for note in notes),
        "data:",
        *(f"  {key}: {value}" for key, value in data.items()),
        *_tables_and_features(ids),
        *_training(sample.total),
    ]
    return "\n".join(lines) + "\n", notes


def _plain_quotes(files: Sequence[UserFile]) -> str | None:
    """What one file has shown then holds for those that do not show it, such as a short one."""
    dialects = [file.dialect for file in files if isinstance(file, TextFile)]
    only_tabs = all(dialect.delimiter == "\t" for dialect in dialects)
    return "none" if only_tabs and any(dialect.open_quote_at for dialect in dialects) else None


def _one_sided(labels: Sequence[str], sample: Sample) -> list[str]:
    """A sample may have one class only because the data is sorted."""
    pairs = zip(labels, sample.labels, strict=True)
    found = [
        f"{label!r} is {x[0]:.0f} in all {len(x):,} rows" for label, x in pairs if not np.ptp(x)
    ]
    if found and sample.rows == sample.total:
        raise UserError(f"--label: {found[0]}. A model needs rows of both 0 and 1.")
    return [f"{text} of the sample. If the rows are sorted by it, shuffle them." for text in found]


def _tables_and_features(ids: dict[str, IdColumn]) -> Iterator[str]:
    tables = {name: _table_of(name, ids) for name in ids}
    yield "tables:  # ids are hashed into more rows than there are ids, so that few share one"
    for table in (name for name in ids if tables[name] == name):
        distinct = max(ids[name].distinct for name in ids if tables[name] == table)
        size = f"{{rows: {_rows(distinct):_}, dim: {DIM}}}"
        yield f"  {_quoted(table)}: {size}  # about {distinct:,} ids"
    yield "features:"
    for name, found in ids.items():
        keys = {
            "table": _quoted(tables[name]),
            "pooling": found.is_list and found.notation.pooling,
            **{key: text and _quoted(text) for key, text in _written(found.notation).items()},
            "max_length": found.max_length,
        }
        given = ", ".join(f"{key}: {value}" for key, value in keys.items() if value)
        yield f"  {_quoted(name)}: {{{given}}}" + "  # they have the same ids" * (
            tables[name] != name
        )


def _written(feature: FeatureConfig) -> dict[str, str | None]:
    return feature.model_dump(include={"separator", "padding", "weight_separator"})


def _table_of(name: str, ids: dict[str, IdColumn]) -> str:
    """A list shares the table of the one single id that clearly has the same values."""

    def overlap(other: str) -> float:
        common = len(np.intersect1d(ids[name].keys, ids[other].keys, assume_unique=True))
        return (
            common / (len(ids[name].keys) + len(ids[other].keys) - common) * (common >= SHARED_IDS)
        )

    singles = [other for other in ids if ids[name].is_list and not ids[other].is_list]
    alike = [other for other in singles if overlap(other) > 0.5]
    return alike[0] if len(alike) == 1 else name


def _rows(distinct: int) -> int:
    """Ten times the ids or, where that would be costly, twice. Then 1, 2 or 5 and zeros."""
    wanted = max(min(10 * distinct, 10**7), 2 * distinct, 1000)
    unit = 10 ** (len(str(wanted)) - 1)
    return next(step * unit for step in (1, 2, 5, 10) if step * unit >= wanted)


def _training(rows: int) -> Iterator[str]:
    batch = min(max(2 ** round(math.log2(max(rows / EPOCH_STEPS, 1))), 32), 8192)
    yield "model: {name: dcn_v2}"
    yield f"train: {{batch_size: {batch}, epochs: 1}}  # a second epoch often overfits"
    yield "optimizer:"
    yield "  sparse: {name: rowwise_adagrad, lr: 0.03}"
    yield "  dense: {name: adagrad, lr: 0.02}"


def _quoted(text: str) -> str:
    is_plain = re.fullmatch(r"[\w./][\w./-]*", text, re.ASCII) and text.lower() != "null"
    return text if is_plain else json.dumps(text, ensure_ascii=not text.isprintable())


def _printable(text: str) -> str:
    """A line's end in a file's name would end its comment."""
    return text if text.isprintable() else json.dumps(text)


def _list(texts: Iterable[str]) -> str:
    return f"[{', '.join(map(_quoted, texts))}]"


def _one_or_list(texts: Sequence[str]) -> str:
    return _list(texts) if texts[1:] else _quoted(texts[0])
