"""Writes a workload's generated samples with random 64-bit ids, of which some may be ever new."""

from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.workloads import Workload
from trainer.core.hashing import hash_rows, mix
from trainer.data.loader.prefetch import cores, prefetch
from trainer.data.synthetic import MAX_THREADS, drawn_groups

SHARES = 10_000  # into which a batch's distinct ids are hashed, to pick those that are new


def write_raw_ids(workload: Workload, new_share: float, folder: Path) -> list[Path]:
    """Write a file for each step, beginning with the workload's distinct batches.

    A later batch is one of those, with that share of its distinct ids replaced by unseen ones.
    """
    config = workload.config()
    assert config.data.generate
    size = config.train.batch_size
    groups = drawn_groups(config.data, workload.batches * size, [config.run.seed, 0])
    samples = pa.Table.from_batches(groups)

    def write(number: int) -> Path:
        batch = samples.slice(number % workload.batches * size, size)
        share = new_share if number >= workload.batches else 0
        for salt, name in enumerate(config.features):
            column = _with_raw_ids(batch[name].combine_chunks(), salt, number, share)
            batch = batch.set_column(batch.column_names.index(name), name, column)
        path = folder / f"{number:05}.parquet"
        pq.write_table(batch, path, use_dictionary=False, compression="none")
        return path

    calls = (partial(write, number) for number in range(workload.steps))
    return list(prefetch(calls, "write", cores(MAX_THREADS)))


def _with_raw_ids(column: pa.Array, salt: int, batch: int, new_share: float) -> pa.Array:
    """Scramble ids below 2^32 one to one. A new one gets the batch's number in its upper bits."""
    is_list = pa.types.is_large_list(column.type)
    ids = (column.flatten() if is_list else column).to_numpy() + (salt << 32)
    renamed = ids + (batch << 40)
    is_new = hash_rows(renamed, SHARES) < new_share * SHARES
    keys = pa.array(mix(np.where(is_new, renamed, ids).view(np.uint64)).view(np.int64))
    if not is_list:
        return keys
    offsets = column.offsets.to_numpy()
    return pa.LargeListArray.from_arrays(offsets - offsets[0], keys)
