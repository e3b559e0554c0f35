"""How files are read: the format and compression that a name implies, and the user's options.

It imports no torch.
"""

import codecs
import re
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

Format = Literal["parquet", "csv", "criteo", "jsonl", "orc", "arrow"]
Quoting = Literal["standard", "none"]
DecimalSign = Literal["point", "comma"]

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd", ".zstd": "zstd"}
# Whether text has Criteo's format shows only in its first lines.
_ENDINGS: dict[Format, tuple[str, ...]] = {
    "parquet": (".parquet", ".parquet.gzip", ".parq", ".pq"),
    "csv": (".csv", ".tsv", ".txt"),
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "orc": (".orc",),
    "arrow": (".arrow", ".arrows", ".feather", ".ipc"),
}


@dataclass(frozen=True)
class ReadOptions:
    """The keys of `data` that say how to read a file. Most are flags of other commands too."""

    format: Format | None = None  # of every file, whatever its name
    default_format: Format | None = None  # of the files whose names do not tell
    encoding: str | None = None
    columns: tuple[str, ...] = ()
    quoting: Quoting | None = None
    decimal: DecimalSign | None = None
    skips_bad_rows: bool = False
    optional: tuple[str, ...] = ()  # columns that a file may lack


def checked_encoding(name: str) -> str:
    """Return the name of a text encoding as it was given, or raise a ValueError."""
    try:
        "".encode(codecs.lookup(name).name)  # some codecs, such as hex, are not for text
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not an encoding such as latin-1, cp1252 or gbk.") from None
    return name


def compression_of(path: str) -> str | None:
    return COMPRESSIONS.get(PurePosixPath(path.lower()).suffix)


def format_by_name(path: str) -> Format | None:
    name = PurePosixPath(path.lower())
    plain = name.stem if compression_of(path) else name.name
    if re.fullmatch(r"day_\d+", plain):  # the names of Criteo's terabyte logs
        return "csv"
    return next((kind for kind, endings in _ENDINGS.items() if plain.endswith(endings)), None)
