"""Reads a user's table with training's readers, and stages it as one Parquet file for DuckDB."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from launch.init.notation import decimal_sign
from launch.init.sample import shared_columns
from launch.prepare.columns import Column, IdColumn, TimeColumn
from trainer.core.errors import UserError
from trainer.data.discovery.listing import Note
from trainer.data.discovery.opening import checked_files
from trainer.data.discovery.survey import heads
from trainer.data.sources.options import ReadOptions
from trainer.data.sources.source import UserFile
from trainer.data.sources.text.csv import TextFile
from trainer.data.sources.text.csv_checks import BadRowHandler
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.values import fold, locating_errors
from trainer.inference.inputs.columns import keeping

POSITION = "position"  # a row's number among all the files' rows


@dataclass(frozen=True)
class SourceTable:
    """The log, or a table of attributes: its files, whose headers have been checked."""

    files: Sequence[UserFile]
    columns: list[Column]  # in the files' order
    roles: dict[str, Column]  # some of them: `user`, `item`, `time` and `action`
    reader: Encoder

    def column(self, name: str) -> Column | None:
        return next((column for column in self.columns if fold(column.name) == fold(name)), None)

    def stage(self, path: Path, note: Note) -> int:
        """Write each row's `POSITION` and its columns' parts. Return the number of rows."""
        rows = 0
        writer = None
        with ExitStack() as stack:
            for file in self.files:
                first = rows
                for batch in filter(len, self._batches(file, note)):
                    parts = {POSITION: pa.array(np.arange(rows, rows + len(batch)))}
                    for column, values in zip(self.columns, batch.columns, strict=True):
                        with locating_errors(file.path, rows - first, column.name):
                            parts |= column.parts(values, file)
                    staged = pa.record_batch(parts)
                    writer = writer or stack.enter_context(
                        pq.ParquetWriter(path, staged.schema, use_dictionary=False)
                    )
                    writer.write_batch(staged)
                    rows += len(batch)
        for column in self.columns:
            if column.stray:
                note(
                    f"{column.name!r} stays text, as it has {column.stray!r:.60} among its numbers."
                )
        return rows

    def _batches(self, file: UserFile, note: Note) -> Iterator[pa.RecordBatch]:
        if not isinstance(file, TextFile):
            yield from file.read(self.reader)
            return
        bad_rows = BadRowHandler(file.skips_bad_rows)
        yield from (piece() for piece in file.pieces(self.reader, bad_rows=bad_rows))
        if bad_rows.skipped:
            note(f"{file.path}: skipped {bad_rows.skipped:,} rows with the wrong number of fields.")


def open_table(
    entries: list[str],
    flag: str,
    named: Mapping[str, tuple[str, str]],
    options: ReadOptions,
    note: Note,
) -> SourceTable:
    """Find the files that `flag` names. `named` has each role's column, and the flag naming it."""
    needed = Encoder.of_stored(dict(named.values()))
    files = checked_files(entries, options, needed, flag, note)
    names, notes = shared_columns(files, Encoder((), (), ()))
    for text in notes:
        note(text)
    role_of = {fold(name): role for role, (name, _) in named.items()}
    for name, key in named.values():
        if fold(name) not in map(fold, names):
            raise UserError(f"{key}: {name!r} must be one plain column in every file of {flag}.")

    text_file = next((file for file in files if isinstance(file, TextFile)), None)
    first_rows = heads(files, Encoder.of_stored(dict.fromkeys(names, flag))) if text_file else []
    texts = (values for head in first_rows for values in head.columns.values())
    decimal = options.decimal or decimal_sign(text_file, texts)
    files = [replace(x, decimal=decimal) if isinstance(x, TextFile) else x for x in files]

    reader = keeping(Encoder((), (), ()), names, files)
    untyped = {fold(name) for file in files for name, _ in file.constants}
    prefix = flag.strip("-").lower()
    columns = []
    roles = {}
    for index, (name, kind) in enumerate(reader.kept):
        is_text = kind == pa.string() and (bool(text_file) or fold(name) in untyped)
        role = role_of.get(fold(name))
        column: Column
        if role in ("user", "item"):
            column = IdColumn(name, role, kind, is_text)
        elif role == "time":
            column = TimeColumn(name, kind, is_text)
        else:
            column = Column(name, f"{prefix}{index}", kind, is_text)
        columns.append(column)
        if role:
            roles[role] = column
    return SourceTable(files, columns, roles, reader)
