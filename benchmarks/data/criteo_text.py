"""Writes generated text in the format of Criteo's click logs."""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from benchmarks.data.files import as_hex
from launch.config.loader import load_config
from trainer.data.loader.prefetch import cores, prefetch
from trainer.data.synthetic import MAX_THREADS, drawn_groups

RECIPE = "criteo_kaggle"  # which reads such text
MISSING_COUNT_SHARE = 0.25
MISSING_ID_SHARE = 0.1


def write_text(folder: Path, rows: int) -> Path:
    """Write a file whose lines have a label, 13 counts and 26 ids, with tabs between them.

    The ids follow dcn's power law, and are written as eight hexadecimal digits.
    """
    single_ids = [f"data.generate.columns.C{n}.length=1" for n in range(1, 27)]
    data = load_config("mlperf_dcn_v2", single_ids).data
    options = csv.WriteOptions(include_header=False, delimiter="\t", quoting_style="none")

    def lines(seed: int, group: pa.RecordBatch) -> pa.Buffer:
        assert data.generate
        random = np.random.default_rng(seed)

        def with_gaps(values: pa.Array, share: float) -> pa.Array:
            return pc.if_else(random.random(len(values)) < share, None, values)

        columns = {"label": group["label"]}
        for name in data.dense:
            counts = pa.array((4 * group[name].to_numpy() ** 2).astype(int))
            columns[name] = with_gaps(counts, MISSING_COUNT_SHARE)
        for name in data.generate.columns:
            columns[name] = with_gaps(as_hex(group[name]), MISSING_ID_SHARE)
        text = pa.BufferOutputStream()
        csv.write_csv(pa.record_batch(columns), text, options)
        return text.getvalue()

    path = folder / "day_0"
    calls = (partial(lines, *numbered) for numbered in enumerate(drawn_groups(data, rows, [0, 0])))
    with path.open("wb") as file:
        file.writelines(prefetch(calls, "write", cores(MAX_THREADS)))
    return path
