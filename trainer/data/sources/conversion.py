"""Converts a sequential file, such as CSV, to a cached one that can be read from any row.

Shuffling and resuming need random access. The cache holds encoded samples, so its key covers the
file and all of the config that affects the encoding.
"""

import hashlib
from pathlib import Path

from trainer.data.loader.prefetch import prefetch
from trainer.data.sources.arrow_cache import Converted, write
from trainer.data.sources.csv import TextFile
from trainer.data.sources.csv_checks import BadRowHandler
from trainer.data.sources.file_slice import FileSlice
from trainer.data.sources.source import UserFile
from trainer.data.transforms.encoder import Encoder
from trainer.io.folder import Folder

VERSION = 5  # part of the cache key: raise it whenever the encoding of samples changes


def convert(file: UserFile, encoder: Encoder, cache: str | Path) -> FileSlice:
    """Return the file's cached samples, making them first if need be."""
    folder = Folder(cache)
    name = _cache_name(file, encoder)
    if not folder.has(name):
        bad_rows = BadRowHandler(isinstance(file, TextFile) and file.skips_bad_rows)
        if isinstance(file, TextFile):
            pieces = file.pieces(encoder, threaded=True, bad_rows=bad_rows)
        else:
            pieces = file.pieces(encoder, threaded=True)
        with folder.making(name) as partial:
            write(partial, encoder.schema, prefetch(pieces, "encode"), bad_rows)
    return Converted.open(folder.path(name))


def _cache_name(file: UserFile, encoder: Encoder) -> str:
    """Settings that leave the samples as they are, such as a table's dim, are not in the key."""
    features = [
        (
            name,
            feature.model_dump(exclude={"table", "pooling"}),
            feature.is_weighted and feature.pooling,  # a mean's weights are stored normalised
            table.rows,
            table.ids,
        )
        for name, feature, table in encoder.features
    ]
    key = (VERSION, file, encoder.without_features(), features)
    return f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.arrow"
