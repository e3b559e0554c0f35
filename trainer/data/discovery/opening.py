"""Opens each listed file with its format's reader, and checks its columns and first rows.

Side files, such as a README among the parts, are left out. In these functions, `key` is the config
key or flag that named the files, for messages, and `note` shows the user a message.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import replace

from trainer.core.errors import MissingColumnError, NotDataError, UserError
from trainer.data.discovery.listing import Listed, Lister, Note, some_of
from trainer.data.discovery.overlap import without_repeats
from trainer.data.discovery.side_files import DataFiles, without_copies
from trainer.data.sources import parquet
from trainer.data.sources.options import Format, ReadOptions, format_by_name
from trainer.data.sources.parquet import ParquetSource
from trainer.data.sources.source import UserFile
from trainer.data.sources.streamed import ArrowFile, OrcFile, StreamedFile
from trainer.data.sources.text import csv
from trainer.data.sources.text.csv import TextFile
from trainer.data.sources.text.decoding import encoding_of
from trainer.data.sources.text.json_lines import JsonLinesFile
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.labels import signed_labels
from trainer.data.transforms.structs import column_names
from trainer.io.outage import storage_threads
from trainer.io.version import Version

THREADS = 8


def checked_files(
    entries: list[str], options: ReadOptions, encoder: Encoder, key: str, note: Note
) -> list[UserFile]:
    """List the files that `key` names, having checked the columns of all and the first rows."""
    files = found_files(entries, options, encoder, key, note)
    return without_copies(check_rows(files, encoder, key, entries), encoder, key, note)


def found_files(
    entries: list[str], options: ReadOptions, encoder: Encoder, key: str, note: Note
) -> list[UserFile]:
    """List the files that `key` names, having checked their columns. Some may be named twice."""
    listed = Lister(note).files(entries, key)
    if not all(file.outright for file in listed):
        listed = list(without_repeats(listed, key, note).values())
    return open_files(listed, options, encoder, key, note)


def open_files(
    listed: Sequence[Listed], options: ReadOptions, encoder: Encoder, key: str, note: Note
) -> list[UserFile]:
    """Check each file's columns, and return those that are data."""

    def attempt(file: Listed) -> UserFile | NotDataError | MissingColumnError | None:
        try:
            return inspect(file, options, encoder)
        except (NotDataError, MissingColumnError) as error:
            return error

    with storage_threads(THREADS, "check") as pool:
        outcomes = list(pool.map(attempt, listed))
    has_json = any(isinstance(found, JsonLinesFile) for found in outcomes)
    for n, found in enumerate(outcomes):
        if isinstance(found, MissingColumnError) and not isinstance(found, NotDataError):
            if not has_json:  # only other JSON can show that the column was merely omitted
                raise found
            outcomes[n] = inspect_part(listed[n], options, encoder)
    files = [found for found in outcomes if isinstance(found, UserFile)]
    unread = {
        file: error
        for file, error in zip(listed, outcomes, strict=True)
        if isinstance(error, NotDataError)
    }
    _leave_out_side_files(unread, files, encoder, key, note)
    _note_plain_quotes(files, note)
    return files


def _leave_out_side_files(
    unread: dict[Listed, NotDataError],
    files: list[UserFile],
    encoder: Encoder,
    key: str,
    note: Note,
) -> None:
    """Raise unless every file that could not be read is evidently a side file of `files`."""
    data = DataFiles(files, encoder.names)
    # With no data at all, a file of a known format has the more telling message.
    for file in sorted(unread, key=lambda file: not format_by_name(file.path)):
        if file.outright or not files:
            raise unread[file]
        if not data.is_side_file(file.path, unread[file]):
            raise UserError(
                f"{unread[file]} If it is no data, move it away, or name the others by a glob."
            )
    if unread:
        note(f"{key} leaves out {some_of([file.path for file in unread])}: it is not data.")


def _note_plain_quotes(files: list[UserFile], note: Note) -> None:
    """Tell the user of the first text file whose quoting has been turned off."""
    for file in files:
        if isinstance(file, TextFile) and file.dialect.open_quote_at:
            note(
                f"{file.path}, line {file.dialect.open_quote_at}: a quote does not enclose a "
                "field, and each line is a whole row. Quotes are read as plain text."
            )
            return


def format_of(listed: Listed, options: ReadOptions) -> Format | None:
    """Return the format that a file is read as, if the options or its name tell."""
    if listed.table:
        return "parquet"
    return options.format or format_by_name(listed.path) or options.default_format


def inspect(
    listed: Listed, options: ReadOptions, encoder: Encoder, may_omit: bool = False
) -> UserFile | None:
    """Check a file's columns. Return None if it shows already that it has no rows.

    Under `may_omit`, a column that JSON Lines lack is taken to be all null.
    """
    path = listed.path
    by_name = format_by_name(listed.path)
    kind = format_of(listed, options)
    if not kind:
        raise NotDataError(
            f"{path}: its name does not tell its format. Set data.format, or --format."
        )
    version = Version.of(path)
    try:
        file = _inspect_as(kind, listed, options, encoder, may_omit)
    except UserError as error:
        # A file that is not in the declared format, and is not named so, may be a side file.
        if type(error) is UserError and by_name != kind and kind in ("parquet", "orc", "arrow"):
            raise NotDataError(*error.args) from None
        raise
    return file and replace(file, version=version, outright=listed.outright)


def inspect_part(listed: Listed, options: ReadOptions, encoder: Encoder) -> UserFile | None:
    """Like `inspect`, for one part of data that is known to have the columns.

    A writer of JSON may omit nulls, and so a whole column in one small part.
    """
    try:
        return inspect(listed, options, encoder)
    except MissingColumnError as error:
        if isinstance(error, NotDataError) or format_of(listed, options) != "jsonl":
            raise
        return inspect(listed, options, encoder, may_omit=True)


def _inspect_as(
    kind: Format, listed: Listed, options: ReadOptions, encoder: Encoder, may_omit: bool
) -> UserFile | None:
    if kind != "jsonl":  # in which a column may begin on any line, and so is never a constant
        listed = replace(listed, optional=options.optional)
    if kind == "parquet":
        return parquet.inspect(listed, encoder)
    if kind in ("csv", "criteo"):
        return csv.inspect(listed, options, encoder)
    file: StreamedFile
    if kind == "jsonl":
        file = JsonLinesFile(listed.path, encoding_of(listed.path, options.encoding))
    else:
        file = OrcFile(listed.path) if kind == "orc" else ArrowFile(listed.path)
    stored = file.read_schema()
    if not stored.names:
        return None
    file = replace(file, stored=stored, constants=listed.constants(column_names(stored)))
    if isinstance(file, JsonLinesFile):
        file = file.expecting(encoder.names if may_omit else options.optional)
    encoder.check_columns(file.schema(), listed.path)
    return file


def check_rows(
    files: Sequence[UserFile], encoder: Encoder, key: str, entries: list[str] | None
) -> list[UserFile]:
    """Find how the files write their labels, and check the first rows and Parquet's statistics.

    Files with no row at all are refused by their `entries`, unless that is None.
    """
    binary = encoder.labels_of("binary")
    reader = encoder.reading(binary)
    signed = signed_labels((rows for file in files for rows in file.read(reader)), binary)
    files = [replace(file, signed_labels=signed) for file in files]
    with storage_threads(THREADS, "check") as pool:
        tables = (file for file in files if isinstance(file, ParquetSource))
        deque(pool.map(lambda file: file.check_footer(encoder), tables), maxlen=0)
    first = (
        samples for file in files for samples in file.read_beginning(encoder, parquet.PIECE_ROWS)
    )
    if not any(map(len, first)) and entries is not None:
        which = " for which data.where is true" if encoder.filters else ""
        raise UserError(f"{key} is empty: {some_of(entries)} has no rows{which}.")
    return files
