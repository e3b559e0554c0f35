"""CSV and Criteo text. A file is converted once to Parquet, which can be read from any row."""

import csv
import hashlib
import io
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as arrow_csv
import pyarrow.parquet as pq

from trainer.data.encoder import Encoder, fold
from trainer.data.files import locate, reading
from trainer.data.parquet import Source
from trainer.data.recut import recut
from trainer.data.values import blaming, refuse
from trainer.errors import UserError

CRITEO_COLUMNS = ["label", *(f"I{i}" for i in range(1, 14)), *(f"C{i}" for i in range(1, 27))]
BLOCK_BYTES = 2**22  # also the longest line
CACHE_VERSION = 1
CACHE_GROUP_ROWS = 65_536


@dataclass(frozen=True)
class TextFile:
    path: str
    header: list[str]
    delimiter: str
    skip_lines: int  # up to and with the header; none in Criteo's format

    def read(self, encoder: Encoder) -> Iterator[pa.RecordBatch]:
        """Yield the file's samples from its first row on."""
        names = encoder.locate(self.header, self.path)
        misshapen: list[arrow_csv.InvalidRow] = []

        def stop_at(row: arrow_csv.InvalidRow) -> str:
            if not row.text.strip():
                return "skip"
            misshapen.append(row)
            return "error"

        has_header = self.skip_lines > 0
        reader = arrow_csv.ReadOptions(
            column_names=self.header,
            skip_rows=self.skip_lines,
            block_size=BLOCK_BYTES,
            use_threads=False,  # or a bad row's number is not known
        )
        parser = arrow_csv.ParseOptions(
            delimiter=self.delimiter,
            quote_char='"' if has_header else False,
            newlines_in_values=has_header,
            invalid_row_handler=stop_at,
        )
        # Everything is read as text: inferring types would make 007 and 7 one id.
        types = dict.fromkeys(self.header, pa.binary()) | dict.fromkeys(names.values(), pa.string())
        converter = arrow_csv.ConvertOptions(column_types=types)
        row = 0
        with reading(self.path), _open(self.path) as stream:
            try:
                for raw in arrow_csv.open_csv(stream, reader, parser, converter):
                    yield self._encode(raw, encoder, names, row)
                    row += len(raw)
            except pa.ArrowInvalid as error:
                if misshapen:
                    raise UserError(self._describe(misshapen[0])) from None
                if "UTF8" in str(error):
                    raise UserError(f"{self.path} is not UTF-8. Save it as UTF-8.") from None
                raise

    def convert(self, encoder: Encoder, cache: Path) -> Source:
        """Return the file's cached samples, making them first if need be."""
        with reading(self.path):
            system, inner = locate(self.path)
            info = system.get_file_info(inner)
        features = [
            (name, feature.separator, feature.max_length, table.rows, table.ids)
            for name, feature, table in encoder.features
        ]
        key = (
            CACHE_VERSION,
            self,
            info.size,
            info.mtime_ns,
            encoder.label,
            encoder.dense,
            features,
        )
        target = cache / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.parquet"
        if not target.exists():
            cache.mkdir(parents=True, exist_ok=True)
            partial = target.with_suffix(f".{uuid.uuid4().hex}.partial")
            try:
                with pq.ParquetWriter(partial, encoder.schema, use_dictionary=False) as writer:
                    for samples in recut(self.read(encoder), CACHE_GROUP_ROWS):
                        writer.write_batch(samples)
                partial.replace(target)
            finally:
                partial.unlink(missing_ok=True)
        return Source(str(target), pq.read_metadata(target).num_rows, encoded=True)

    def _encode(
        self, raw: pa.RecordBatch, encoder: Encoder, names: dict[str, str], first_row: int
    ) -> pa.RecordBatch:
        if self.skip_lines:
            for column in names.values():
                with blaming(self.path, first_row, column):
                    problem = "spans several lines. Is a closing quote missing?"
                    refuse(pc.match_substring(raw[column], "\n"), raw[column], problem)
        # Spreadsheets save empty rows as bare delimiters. They go last, to keep rows' numbers.
        empty = reduce(pc.and_, (pc.equal(pc.binary_length(column), 0) for column in raw.columns))
        label = names[encoder.label]
        raw = raw.set_column(self.header.index(label), label, pc.if_else(empty, "0", raw[label]))
        samples = encoder.encode(raw, names, self.path, first_row)
        return samples.filter(pc.invert(empty)) if empty.true_count else samples

    def _describe(self, row: arrow_csv.InvalidRow) -> str:
        expected = "the header has" if self.skip_lines else "Criteo's format has"
        return (
            f"{self.path}, row {row.number - self.skip_lines}: it has {row.actual_columns} "
            f"fields, but {expected} {row.expected_columns}. Mend or remove it: {row.text!r:.80}"
        )


def inspect(path: str, declared: str | None, encoder: Encoder) -> TextFile | None:
    """Read a file's header and check its first rows. Return None if it has no rows."""
    with reading(path), _open(path) as stream:
        head = stream.read(BLOCK_BYTES).decode("utf-8-sig", errors="replace")
    if "\0" in head:
        raise UserError(f"{path} is not UTF-8 text. Save it as UTF-8, or set data.format.")
    lines = ((n, line) for n, line in enumerate(io.StringIO(head, newline=""), 1) if line.strip())
    number, first = next(lines, (0, ""))
    if not first:
        return None
    file = _with_header(path, first, number, encoder.label) if declared != "criteo" else None
    if file is None and (declared == "criteo" or (not declared and _is_criteo(first))):
        file = TextFile(path, CRITEO_COLUMNS, "\t", 0)
    if file is None:
        delimiter = max(",;\t|", key=first.count)
        file = TextFile(path, _fields(first, delimiter), delimiter, number)
    encoder.locate(file.header, path)
    if file.skip_lines and next(lines, None) is None:
        return None
    return file if any(map(len, file.read(encoder))) else None


def _with_header(path: str, line: str, number: int, label: str) -> TextFile | None:
    """The delimiter is the one that makes the label a column of the header."""
    for delimiter in ",;\t|":
        header = _fields(line, delimiter)
        if fold(label) in map(fold, header):
            return TextFile(path, header, delimiter, number)
    return None


def _is_criteo(line: str) -> bool:
    return line.count("\t") >= len(CRITEO_COLUMNS) - 2 and not line[0].isalpha()


def _fields(line: str, delimiter: str) -> list[str]:
    try:
        return next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    except csv.Error:  # a field of over 128 KiB, so not a header under this delimiter
        return [line]


def _open(path: str) -> pa.NativeFile:
    system, inner = locate(path)
    return system.open_input_stream(inner, "gzip" if path.lower().endswith(".gz") else None)
