"""Converts a file that can only be read from its start, once, to one that can be read anywhere."""

import hashlib
from pathlib import Path

from trainer.data.loader.prefetch import in_order
from trainer.data.sources.arrow_cache import Converted, write
from trainer.data.sources.csv import TextFile
from trainer.data.sources.csv_checks import Misshapen
from trainer.data.sources.file_slice import FileSlice
from trainer.data.sources.source import UserFile
from trainer.data.transforms.encoder import Encoder
from trainer.io.folder import Folder

VERSION = 5


def convert(file: UserFile, encoder: Encoder, cache: str | Path) -> FileSlice:
    """Return the file's cached samples, making them first if need be."""
    features = [
        (
            name,
            f.model_dump(exclude={"table", "pooling"}),
            f.is_weighted and f.pooling,
            t.rows,
            t.ids,
        )
        for name, f, t in encoder.features
    ]
    key = (VERSION, file, encoder.without_features(), features)
    folder = Folder(cache)
    name = f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.arrow"
    if not folder.has(name):
        misshapen = Misshapen(isinstance(file, TextFile) and file.skips_bad_rows)
        if isinstance(file, TextFile):
            pieces = file.pieces(encoder, threaded=True, misshapen=misshapen)
        else:
            pieces = file.pieces(encoder, threaded=True)
        with folder.making(name) as partial:
            write(partial, encoder.schema, in_order(pieces, "encode"), misshapen)
    return Converted.open(folder.path(name))
