"""Writes generated text in the format of Criteo's click logs."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks.data.files import as_hex
from launch.config.loader import load_config
from trainer.data.synthetic import generate

RECIPE = "criteo_kaggle"  # which reads such text
MISSING_COUNT_SHARE = 0.25
MISSING_ID_SHARE = 0.1


def write_text(folder: Path, rows: int) -> Path:
    """Write a file whose lines have a label, 13 counts and 26 ids, with tabs between them.

    The ids follow dcn's power law, and are written as eight hexadecimal digits.
    """
    single_ids = [f"data.generate.columns.C{n}.length=1" for n in range(1, 27)]
    data = load_config("mlperf_dcn_v2", [*single_ids, f"data.generate.train_rows={rows}"]).data
    assert data.generate
    (parquet,) = generate(data, 0, folder).train
    random = np.random.default_rng(0)

    def with_gaps(values: pa.Array, share: float) -> pa.Array:
        return pc.if_else(random.random(len(values)) < share, None, values)

    def as_counts(values: pa.Array) -> pa.Array:
        return with_gaps(pa.array((4 * values.to_numpy() ** 2).astype(int)), MISSING_COUNT_SHARE)

    path = folder / "day_0"
    options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with path.open("wb") as file:
        for piece in pq.ParquetFile(parquet).iter_batches():
            columns = {"label": piece["label"]}
            columns |= {name: as_counts(piece[name]) for name in data.dense}
            columns |= {
                name: with_gaps(as_hex(piece[name]), MISSING_ID_SHARE)
                for name in data.generate.columns
            }
            csv.write_csv(pa.record_batch(columns), file, options)
    Path(parquet).unlink()
    return path
