"""Generated text in Criteo's format, and the first pass over it through `shardline train`."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyarrow import csv

from benchmarks import command
from launch.config.loader import load_config
from trainer.core.hashing import hash_rows
from trainer.data.synthetic import generate

RECIPE = "criteo_kaggle"
DENSE_GAPS = 0.25
ID_GAPS = 0.1


def write_text(folder: Path, rows: int) -> Path:
    """Each column has one id of dcn's power law, as eight hexadecimal digits."""
    single = [f"data.generate.columns.C{n}.length=1" for n in range(1, 27)]
    data = load_config("mlperf_dcn_v2", [*single, f"data.generate.train_rows={rows}"]).data
    (drawn,), random = generate(data, 0, folder).train, np.random.default_rng(0)
    assert data.generate

    def with_gaps(values: pa.Array, share: float) -> pa.Array:
        return pc.if_else(random.random(len(values)) < share, None, values)

    def count(values: pa.Array) -> pa.Array:
        return with_gaps(pa.array((4 * values.to_numpy() ** 2).astype(int)), DENSE_GAPS)

    def digits(ids: pa.Array) -> pa.Array:
        text = hash_rows(ids.to_numpy(), 2**32, np.uint32).tobytes().hex().encode()
        return with_gaps(pa.array(np.frombuffer(text, "S8"), pa.string()), ID_GAPS)

    options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")
    with (path := folder / "day_0").open("wb") as file:
        for piece in pq.ParquetFile(drawn).iter_batches():
            columns = {"label": piece["label"]} | {name: count(piece[name]) for name in data.dense}
            columns |= {name: digits(piece[name]) for name in data.generate.columns}
            csv.write_csv(pa.record_batch(columns), file, options)
    Path(drawn).unlink()
    return path


def first_pass(rows: int, batch_size: int, overrides: list[str], scratch: Path) -> str:
    cache = scratch / "cache"
    folder = scratch / "run"
    files = [f"data.train={write_text(scratch, rows)}", "data.valid=null", "data.test=null"]
    settings = [f"data.cache_dir={cache}", f"train.batch_size={batch_size}", "cluster.workers=1"]
    began, ended = command.watch(
        command.started(RECIPE, folder, [*files, *settings, *overrides]),
        cache.exists,
        lambda: any(cache.glob("*.arrow")),
    )
    lines = command.metrics(folder, "loss")
    samples = np.diff([0, *(line["samples"] for line in lines)])
    trained = float(sum(samples / [line["samples_per_second"] for line in lines]))
    converted = ended - began
    return (
        f"Criteo text, {rows:,} rows: {rows / (converted + trained):,.0f} a second in the first "
        f"pass. They are converted at {rows / converted:,.0f} and trained on at "
        f"{rows / trained:,.0f}."
    )
