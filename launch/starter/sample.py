"""Some rows of the training data, with all their columns as they are."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from trainer.data.cells import BLOCK_BYTES
from trainer.data.dataset import Dataset, File
from trainer.data.encoder import Encoder
from trainer.data.files import locate, reading
from trainer.data.order import cut
from trainer.data.parquet import Source
from trainer.data.span import Span
from trainer.data.text import TextFile
from trainer.data.values import fold
from trainer.scoring.columns import keeping

PLACES = 16
ROWS, BYTES = 2**18, 2**28  # at most


@dataclass(frozen=True)
class Sample:
    columns: dict[str, pa.Array]
    labels: np.ndarray  # [labels, rows]
    total: int  # rows of the whole data; for large text files, an estimate
    unusable: list[str]  # notes on the columns that cannot be named
    text: TextFile | None  # the first, if there are text files

    @property
    def rows(self) -> int:
        return self.labels.shape[1]


def take_sample(files: Sequence[File], labels: Encoder) -> Sample:
    """Parquet is read at places spread over all its rows, and text from its files' starts."""
    texts = [file for file in files if isinstance(file, TextFile)]
    tables = Dataset(file for file in files if isinstance(file, Source))
    stretches = (cut(tables.rows, PLACES, n) for n in range(PLACES if tables.rows else 0))
    places: list[list[Span | TextFile]] = [[*tables.between(s.start, s.stop)] for s in stretches]
    places += [[text] for text in texts[:: -(-len(texts) // PLACES) or 1]]

    whole = {file.path: file for file in files}
    read = {place[0].path: whole[place[0].path] for place in places if place}
    names, unusable = _shared_columns(read.values(), labels)
    encoder = keeping(labels, names, read.values())
    parts = [part for place in places for part in _head(place, encoder, len(places))]
    rows = pa.concat_batches(parts)
    columns = {name: rows[f"kept{n}"] for n, name in enumerate(names)}
    total = max(tables.rows + _text_rows(texts), len(rows))
    targets = np.stack([rows[f"label{n}"].to_numpy() for n in range(len(labels.labels))])
    return Sample(columns, targets, total, unusable, next(iter(texts), None))


def _shared_columns(files: Iterable[File], labels: Encoder) -> tuple[list[str], list[str]]:
    headers = [file.schema().names for file in files]
    counts = [Counter(map(fold, header)) for header in headers]
    names, notes = [], []
    for name in dict.fromkeys(headers[0]):
        if not name.strip():
            notes.append("The column with no name is left out: it is an index.")
        elif re.fullmatch(r"Unnamed: \d+(\.\d+)?|__index_level_\d+__", name):
            notes.append(f"{name!r} is left out: it is an index that pandas has saved.")
        elif any(count[fold(name)] != 1 for count in counts):
            notes.append(f"{name!r} is left out: not every file has exactly one such column.")
        elif fold(name) not in map(fold, labels.labels):
            names.append(name.strip())
    return names, notes


def _head(files: list[Span | TextFile], encoder: Encoder, shares: int) -> Iterator[pa.RecordBatch]:
    rows, size = ROWS // shares, BYTES // shares
    for piece in (piece for file in files for piece in file.read(encoder)):
        yield piece.slice(0, rows)
        rows, size = rows - len(piece), size - piece.nbytes
        if min(rows, size) <= 0:
            return


def _text_rows(files: Sequence[TextFile]) -> int:
    """Go by the lines to each stored byte, at the start of the largest."""
    if not files:
        return 0
    system, path = locate(largest := max(files, key=lambda file: file.bytes).path)
    with reading(largest), system.open_input_file(path) as stored:
        text = pa.input_stream(stored, "gzip" if largest.lower().endswith(".gz") else None)
        lines = text.read(4 * BLOCK_BYTES).count(b"\n")
        return lines * sum(f.bytes for f in files) // stored.tell() - sum(
            f.skip_lines for f in files
        )
