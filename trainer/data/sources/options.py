"""How files are read, where their names and first lines leave it open. It imports no torch."""

import codecs
from dataclasses import dataclass
from typing import Literal

Format = Literal["parquet", "csv", "criteo", "jsonl", "orc", "arrow"]
Quoting = Literal["standard", "none"]
DecimalSign = Literal["point", "comma"]


@dataclass(frozen=True)
class ReadOptions:
    """The keys of `data` that `init`, `predict` and `evaluate` also take as flags."""

    format: Format | None = None  # of every file, whatever its name
    default_format: Format | None = None  # of the files whose names do not tell
    encoding: str | None = None
    columns: tuple[str, ...] = ()
    quoting: Quoting | None = None
    decimal: DecimalSign | None = None
    skips_bad_rows: bool = False


def checked_encoding(name: str) -> str:
    """Return the name of a text encoding as it was given, or raise a ValueError."""
    try:
        "".encode(codecs.lookup(name).name)  # some codecs, such as hex, are not for text
    except (LookupError, ValueError):
        raise ValueError(f"{name!r} is not an encoding such as latin-1, cp1252 or gbk.") from None
    return name
