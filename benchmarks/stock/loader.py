"""Feeds stock TorchRec from Parquet as its users do: by a `DataLoader` with worker processes."""

import os
from collections.abc import Iterator, Sequence
from itertools import cycle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from trainer.ops import fbgemm  # noqa: F401

# isort: split
from torchrec import KeyedJaggedTensor

from benchmarks.stock.models import StockBatch
from trainer.config import Config
from trainer.core.hashing import hash_rows, text_keys
from trainer.data.transforms.normalize import LIMIT, Scaling

SHUFFLED_BATCHES = 4  # are decoded and shuffled together

_Arrays = tuple[Tensor, Tensor, Tensor, Tensor, list[int]]  # dense, labels, ids, lengths, counts


class _ParquetBatches(IterableDataset[_Arrays]):
    """Each worker process decodes, shuffles and hashes files of its own, over and over."""

    def __init__(self, config: Config, paths: Sequence[Path], scaling: Scaling | None) -> None:
        self._config = config
        self._paths = paths
        self._scaling = scaling

    def __iter__(self) -> Iterator[_Arrays]:
        worker = get_worker_info()
        assert worker
        size = self._config.train.batch_size
        random = np.random.default_rng(worker.id)
        for path in cycle(self._paths[worker.id :: worker.num_workers]):
            file = pq.ParquetFile(path)
            for rows in file.iter_batches(SHUFFLED_BATCHES * size, use_threads=False):
                rows = rows.take(random.permutation(len(rows)))
                for start in range(0, len(rows) - size + 1, size):
                    yield self._arrays(rows.slice(start, size))

    def _arrays(self, rows: pa.RecordBatch) -> _Arrays:
        config = self._config
        dense = np.column_stack([rows[name].to_numpy() for name in config.data.dense])
        if self._scaling:
            logs = np.copysign(np.log1p(np.abs(dense)), dense)
            scaled = np.clip((logs - self._scaling.mean) / self._scaling.std, -LIMIT, LIMIT)
            dense = np.hstack([np.nan_to_num(scaled), np.isnan(dense)])
        ids = []
        lengths = []
        for name, feature in config.features.items():
            column = rows[name]
            is_list = pa.types.is_nested(column.type)
            lengths.append(np.diff(column.offsets) if is_list else np.ones(len(rows)))
            values = column.flatten() if is_list else column
            keys = text_keys(values) if pa.types.is_string(values.type) else values.to_numpy()
            table_rows = config.tables[feature.table].rows
            assert table_rows, "The peer has no keyed tables."
            ids.append(hash_rows(keys, table_rows, np.int32))
        return (
            torch.from_numpy(dense.astype(np.float32)),
            torch.from_numpy(rows[config.data.label[0]].to_numpy().astype(np.float32)),
            torch.from_numpy(np.concatenate(ids)),
            torch.from_numpy(np.concatenate(lengths).astype(np.int32)),
            list(map(len, ids)),
        )


def batches_from(
    config: Config, paths: Sequence[Path], scaling: Scaling | None, pinned: bool
) -> Iterator[StockBatch]:
    """Yield batches without end. Every core but the trainer's has a worker process."""
    workers = max(min(len(os.sched_getaffinity(0)) - 1, len(paths)), 1)
    dataset = _ParquetBatches(config, paths, scaling)
    loader = DataLoader(dataset, None, num_workers=workers, pin_memory=pinned, prefetch_factor=8)
    names = list(config.features)
    for dense, labels, ids, lengths, counts in loader:
        bags = KeyedJaggedTensor(names, ids, lengths=lengths, length_per_key=counts)
        yield StockBatch(dense, labels, bags, unpooled=None)
