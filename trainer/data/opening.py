"""From listed files to checked ones: each by its format's reader, without side files and copies."""

import re
from collections import defaultdict, deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import PurePosixPath

import pyarrow as pa

from trainer.data import parquet, text
from trainer.data.decoding import encoding_of
from trainer.data.encoder import Encoder
from trainer.data.files import compression_of, format_by_name
from trainer.data.json_lines import JsonLinesFile
from trainer.data.listing import Listed, Lister, Note, some_of
from trainer.data.options import Format, ReadOptions
from trainer.data.overlap import without_repeats
from trainer.data.parquet import Source
from trainer.data.recut import recut
from trainer.data.streamed import ArrowFile, OrcFile, StreamedFile
from trainer.data.survey import HEAD_ROWS, as_stored, signed_labels
from trainer.data.text import TextFile
from trainer.data.user_file import UserFile
from trainer.data.version import Version
from trainer.errors import NotData, UserError

THREADS = 8


def checked_files(
    entries: list[str], options: ReadOptions, encoder: Encoder, key: str, note: Note
) -> list[UserFile]:
    """List the files that `key` names, having checked the columns of all and the first rows."""
    files = found_files(entries, options, encoder, key, note)
    return check_rows(files, encoder, key, note, entries)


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

    def attempt(file: Listed) -> UserFile | NotData | None:
        try:
            return inspect(file, options, encoder)
        except NotData as error:
            return error

    with ThreadPoolExecutor(THREADS) as pool:
        outcomes = list(zip(listed, pool.map(attempt, listed), strict=True))
    data = _DataNames([file.path for file, found in outcomes if isinstance(found, UserFile)])
    side = [(file, found) for file, found in outcomes if isinstance(found, NotData)]
    # With no data at all, a file of a known format has the more telling message.
    for file, error in sorted(side, key=lambda pair: not format_by_name(pair[0].path)):
        if file.outright or not data.has_beside(file.path):
            raise error
    if side:
        note(f"{key} leaves out {some_of([file.path for file, _ in side])}: it is not data.")
    files = [found for _, found in outcomes if isinstance(found, UserFile)]
    unquoted = (x for x in files if isinstance(x, TextFile) and x.dialect.open_quote_at)
    if first := next(unquoted, None):
        note(
            f"{first.path}, line {first.dialect.open_quote_at}: a quote is left open, though each "
            "line is a whole row. Quotes are read as plain text."
        )
    return files


class _DataNames:
    """The names of the files that are data, by which a side file is told from a faulty part."""

    def __init__(self, paths: list[str]) -> None:
        self._stems = set(map(_stem, paths))
        self._patterns = set(map(_pattern, paths))
        self._endings = set(map(_ending, paths))

    def has_beside(self, path: str) -> bool:
        """Return whether a file that is not data, by its content, is none by its name either."""
        is_further_part = _pattern(path) in self._patterns and _stem(path) not in self._stems
        return bool(self._stems) and _ending(path) not in self._endings and not is_further_part


def _stem(path: str) -> str:
    name = PurePosixPath(path)
    return f"{name.parent}/{name.name.partition('.')[0]}"


def _pattern(path: str) -> str:
    return re.sub(r"\d+", "0", PurePosixPath(_stem(path)).name)


def _ending(path: str) -> str:
    name = PurePosixPath(path.lower())
    return PurePosixPath(name.stem).suffix if compression_of(path) else name.suffix


def inspect(listed: Listed, options: ReadOptions, encoder: Encoder) -> UserFile | None:
    """Check a file's columns. Return None if it shows already that it has no rows."""
    path, by_name = listed.path, format_by_name(listed.path)
    kind = "parquet" if listed.table else options.format or by_name or options.default_format
    if not kind:
        raise NotData(f"{path}: its name does not tell its format. Set data.format, or --format.")
    version = Version.of(path)
    try:
        file = _inspect_as(kind, listed, options, encoder)
    except UserError as error:
        if type(error) is UserError and by_name != kind and kind in ("parquet", "orc", "arrow"):
            raise NotData(*error.args) from None
        raise
    return file and replace(file, version=version)


def _inspect_as(
    kind: Format, listed: Listed, options: ReadOptions, encoder: Encoder
) -> UserFile | None:
    if kind == "parquet":
        return parquet.inspect(listed, encoder)
    if kind in ("csv", "criteo"):
        return text.inspect(listed, options, encoder)
    file: StreamedFile
    if kind == "jsonl":
        file = JsonLinesFile(listed.path, encoding_of(listed.path, options.encoding))
    else:
        file = OrcFile(listed.path) if kind == "orc" else ArrowFile(listed.path)
    if not (stored := file.stored_schema().names):
        return None
    constants = listed.constants(stored)
    encoder.locate([*stored, *(name for name, _ in constants)], listed.path)
    return replace(file, constants=constants)


def check_rows(
    files: Sequence[UserFile], encoder: Encoder, key: str, note: Note, entries: list[str] | None
) -> list[UserFile]:
    """Find how the files write their labels, and check the first rows and Parquet's statistics.

    Files with no row at all are refused by their `entries`, unless that is None.
    """
    labels = (rows for file in files for rows in as_stored(file, encoder.labels))
    signed = signed_labels(labels, encoder.labels)
    files = [replace(file, signed_labels=signed) for file in files]
    with ThreadPoolExecutor(THREADS) as pool:
        tables = (file for file in files if isinstance(file, Source))
        deque(pool.map(lambda file: file.check_footer(encoder), tables), maxlen=0)
    if not any(len(x) for file in files for x in file.read(encoder)) and entries is not None:
        raise UserError(f"{key} is empty: {some_of(entries)} has no rows.")
    return _without_copies(files, encoder, key, note)


def _without_copies(
    files: list[UserFile], encoder: Encoder, key: str, note: Note
) -> list[UserFile]:
    """Leave out clicks.csv beside clicks.parquet, if their first labels and ids are the same."""
    namesakes: dict[str, dict[str, UserFile]] = defaultdict(dict)
    for file in files:
        namesakes[_without_endings(file.path)][file.path] = file
    exact = replace(encoder, dense=(), vectors=(), sample_weight=None, kept=())
    copies = []
    for group in (group for group in namesakes.values() if len(group) > 1):
        original, *others = sorted(group.values(), key=lambda file: not isinstance(file, Source))
        first = _first_ids(original, exact)
        copies += [file.path for file in others if _first_ids(file, exact) == first]
    if copies:
        note(f"{key} leaves out {some_of(copies)}: a file of the same name has the same rows.")
    return [file for file in files if file.path not in copies]


def _without_endings(path: str) -> str:
    return re.sub(r"(\.[A-Za-z][A-Za-z2]*)+$", "", path)


def _first_ids(file: UserFile, encoder: Encoder) -> pa.RecordBatch | None:
    """Return the first samples without their ids' weights, which text may have rounded."""
    samples = next(recut(file.read(encoder), HEAD_ROWS), None)
    return samples and samples.select([x for x in samples.column_names if "weights" not in x])
