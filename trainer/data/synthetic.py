"""A generated click log with a planted signal, for the recipes that need no download."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trainer.core.hashing import hash_rows
from trainer.data.config import SPLITS, DataConfig, GeneratedColumn
from trainer.data.loader.prefetch import cores, prefetch
from trainer.data.sources.streamed import StreamedFile
from trainer.io.folder import Folder

TRUE_LOGIT = "true_logit"
GROUP_ROWS = 65_536
MAX_THREADS = 16
SCATTER = 4_294_967_311  # a prime above any column's count of values


class _Drawn(NamedTuple):
    """One generated column."""

    values: pa.Array
    effect: np.ndarray  # on each sample's logit, with a variance of about 1


@dataclass(frozen=True)
class DrawnFile(StreamedFile):
    """The first training rows of `data.generate`, to look at before the files are written."""

    data: DataConfig
    seed: int

    @classmethod
    def of(cls, data: DataConfig, seed: int) -> Self:
        file = cls("data.generate", data, seed)
        return replace(file, stored=file.read_schema())

    def read_schema(self) -> pa.Schema:
        return _draw_group(self.data, 1, [self.seed]).schema

    def batches(self, columns: list[str]) -> Iterator[pa.RecordBatch]:
        assert self.data.generate
        rows = min(self.data.generate.train_rows, GROUP_ROWS)
        yield _draw_group(self.data, rows, [self.seed, 0, 0]).select(columns)


def generate(data: DataConfig, seed: int, folder: str | Path, reuse: bool = False) -> DataConfig:
    """Write the splits of `data.generate` as Parquet, and return `data` reading from them."""
    assert data.generate
    target = Folder(folder)
    paths = {}
    for index, split in enumerate(SPLITS):
        if rows := getattr(data.generate, f"{split}_rows"):
            name = f"{split}.parquet"
            if not (reuse and target.has(name)):
                with target.making(name) as path:
                    _write(path, drawn_groups(data, rows, [seed, index]))
            paths[split] = [target.path(name)]
    return data.model_copy(update=paths | {"generate": None, "format": "parquet"})


def drawn_groups(data: DataConfig, rows: int, key: list[int]) -> Iterator[pa.RecordBatch]:
    """Yield so many rows of `data.generate`, a row group at a time. `key` seeds them."""
    calls = (
        partial(_draw_group, data, min(GROUP_ROWS, rows - start), [*key, start])
        for start in range(0, rows, GROUP_ROWS)
    )
    return prefetch(calls, "draw", cores(MAX_THREADS))


def _write(path: Path, groups: Iterator[pa.RecordBatch]) -> None:
    first = next(groups)
    with pq.ParquetWriter(path, first.schema, use_dictionary=False) as writer:
        writer.write_batch(first)
        for group in groups:
            writer.write_batch(group)


def _draw_group(data: DataConfig, rows: int, key: list[int]) -> pa.RecordBatch:
    """Draw a row group. A logit is the sum of the columns' effects and the first two's product."""
    assert data.generate
    specs = data.generate.columns
    exponent = data.generate.exponent
    rng = np.random.default_rng(key)

    own_rngs = rng.spawn(len(specs))
    columns = {
        name: _draw_ids(spec, exponent, salt, rows, own_rngs[salt])
        for salt, (name, spec) in enumerate(specs.items())
    }
    for name in data.dense:
        normal = rng.standard_normal(rows)
        columns[name] = _Drawn(pa.array(np.exp(normal).astype(np.float32)), normal / 2)

    effects = [column.effect for column in columns.values()]
    effects.append(effects[0] * effects[1 % len(effects)])
    logit = 2 * np.sum(effects, axis=0) / np.sqrt(len(effects)) - 1
    # Each further label is rarer than the one before.
    labels = {
        name: (rng.random(rows) < 1 / (1 + np.exp(n - logit))).astype(np.int8)
        for n, name in enumerate(data.label)
    }
    values = {name: column.values for name, column in columns.items()}
    return pa.record_batch(labels | values | {TRUE_LOGIT: logit.astype(np.float32)})


def _draw_ids(
    spec: GeneratedColumn, exponent: float, salt: int, rows: int, rng: np.random.Generator
) -> _Drawn:
    """Draw a column of ids from a power law. An id's effect is a hash of it and of `salt`."""
    lengths = (
        rng.integers(spec.length + 1, size=rows) if spec.ragged else np.full(rows, spec.length)
    )
    offsets = np.concatenate([[0], np.cumsum(lengths)])

    # Invert the power law's distribution function, then scatter the ranks over the values.
    uniform = rng.random(offsets[-1])
    power = 1 - exponent
    if power == 0:
        ranks = (spec.values + 1) ** uniform
    else:
        ranks = (1 + uniform * ((spec.values + 1) ** power - 1)) ** (1 / power)
    ranks = np.minimum(ranks.astype(np.uint64), spec.values) - np.uint64(1)
    ids = (ranks * np.uint64(SCATTER % spec.values) % np.uint64(spec.values)).view(np.int64)

    # Uniform, with a mean of 0 and a variance of 1. A bag's effect is the mean of its ids'.
    effects = (hash_rows(ids + (salt << 32), 2**20) / 2**20 - 0.5) * np.sqrt(12)
    sums = np.diff(np.concatenate([[0], np.cumsum(effects)])[offsets])
    single = spec.length == 1 and not spec.ragged
    values = pa.array(ids) if single else pa.LargeListArray.from_arrays(offsets, ids)
    return _Drawn(values, sums / np.maximum(lengths, 1))
