"""Writes a workload's rows as Parquet with pyarrow's defaults, and times pyarrow alone on them."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trainer.config import Config
from trainer.core.hashing import hash_rows
from trainer.data.synthetic import TRUE_LOGIT, drawn_groups

FILE_ROWS = 2**20  # one row group of pyarrow's
DISTINCT_ROWS = 2**22  # more rows repeat these, as drawing them takes long
DECODED_ROWS = 2**14  # at a time, by each thread


def write_files(
    config: Config,
    rows: int,
    folder: Path,
    text_ids: bool = False,
    file_rows: int = FILE_ROWS,
) -> list[Path]:
    """Write at least `rows` of the config's generated data, each file as one row group.

    Where rows repeat, each file starts at another one. Copies of a file would be read side by side,
    and the same sample would come several times in a batch.
    """
    file_rows = min(file_rows, rows)
    files = -(-rows // file_rows)
    distinct = min(files * file_rows, DISTINCT_ROWS)
    groups = drawn_groups(config.data, distinct, [0, 0])
    table = pa.Table.from_batches(groups).drop_columns([TRUE_LOGIT])
    with ThreadPoolExecutor() as pool:
        names = list(config.features) if text_ids else []
        for name, ids in zip(names, pool.map(as_hex, table.select(names).columns), strict=True):
            table = table.set_column(table.column_names.index(name), name, ids)
    looped = pa.concat_tables([table] * (file_rows // distinct + 2))

    def write(n: int) -> Path:
        path = folder / f"part-{n:05}.parquet"
        own = looped.slice(n * distinct // files, file_rows)
        pq.write_table(own, path, row_group_size=file_rows)
        return path

    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        paths = list(pool.map(write, range(files)))
    return paths


def as_hex(ids: pa.Array | pa.ChunkedArray) -> pa.Array:
    """Write integer ids as Criteo does, in eight hexadecimal digits."""
    digits = hash_rows(ids.to_numpy(), 2**32, np.uint32).tobytes().hex().encode()
    return pa.array(np.frombuffer(digits, "S8"), pa.string())


def decode_with_pyarrow(paths: Sequence[Path | str]) -> None:
    """Decode the files as fast as pyarrow can: a file to a thread, or else by columns."""
    cores = len(os.sched_getaffinity(0))

    def decode(path: Path | str) -> None:
        for _ in pq.ParquetFile(path).iter_batches(DECODED_ROWS, use_threads=len(paths) < cores):
            pass

    with ThreadPoolExecutor(cores) as pool:
        list(pool.map(decode, paths))


def pyarrow_rate(paths: Sequence[Path]) -> float:
    """Return the rows a second that pyarrow decodes, with two files for each core if there are."""
    paths = paths[: 2 * len(os.sched_getaffinity(0))]
    began = time.perf_counter()
    decode_with_pyarrow(paths)
    seconds = time.perf_counter() - began
    return float(sum(pq.read_metadata(path).num_rows for path in paths) / seconds)
