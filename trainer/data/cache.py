"""Converts a file that can only be read from its start, once, to one that can be read anywhere."""

import hashlib
from pathlib import Path

import pyarrow.parquet as pq

from trainer.data.dataset import File
from trainer.data.encoder import Encoder
from trainer.data.files import locate, reading
from trainer.data.parquet import Source
from trainer.data.recut import recut
from trainer.folder import Folder

VERSION = 1
GROUP_ROWS = 65_536


def convert(file: File, encoder: Encoder, cache: str | Path) -> Source:
    """Return the file's cached samples, making them first if need be."""
    with reading(file.path):
        system, inner = locate(file.path)
        info = system.get_file_info(inner)
    features = [
        (name, feature.separator, feature.max_length, table.rows, table.ids)
        for name, feature, table in encoder.features
    ]
    key = (VERSION, file, info.size, info.mtime_ns, encoder.label, encoder.dense, features)
    folder, name = Folder(cache), f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.parquet"
    if not folder.has(name):
        with (
            folder.making(name) as partial,
            pq.ParquetWriter(partial, encoder.schema, use_dictionary=False) as writer,
        ):
            for samples in recut(file.read(encoder), GROUP_ROWS):
                writer.write_batch(samples)
    system, inner = locate(folder.path(name))
    rows = pq.read_metadata(inner, filesystem=system).num_rows
    return Source(folder.path(name), rows, encoded=True)
