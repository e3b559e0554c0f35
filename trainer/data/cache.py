"""Converts a file that can only be read from its start, once, to one that can be read anywhere."""

import hashlib
from pathlib import Path

from trainer.data.ahead import in_order
from trainer.data.converted import Converted, write
from trainer.data.dataset import File
from trainer.data.encoder import Encoder
from trainer.data.files import locate, reading
from trainer.data.misshapen import Misshapen
from trainer.data.parquet import Source
from trainer.data.span import Span
from trainer.folder import Folder

VERSION = 4


def convert(file: File, encoder: Encoder, cache: str | Path) -> Span:
    """Return the file's cached samples, making them first if need be."""
    with reading(file.path):
        system, inner = locate(file.path)
        info = system.get_file_info(inner)
    features = [
        (name, f.separator, f.max_length, f.weights, f.weights and f.pooling, table.rows, table.ids)
        for name, f, table in encoder.features
    ]
    key = (VERSION, file, info.size, info.mtime_ns, encoder.without_features(), features)
    folder, name = Folder(cache), f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.arrow"
    if not folder.has(name):
        misshapen = Misshapen(encoder.skips_bad_rows)
        pieces = (
            file.pieces(encoder, threaded=True)
            if isinstance(file, Source)
            else file.pieces(encoder, threaded=True, misshapen=misshapen)
        )
        with folder.making(name) as partial:
            write(partial, encoder.schema, in_order(pieces, "encode"), misshapen)
    return Converted.open(folder.path(name))
