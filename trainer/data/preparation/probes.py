"""Reads short runs of rows from all over a data set, to tell what order it is in.

The work is bounded, whatever the data's size, and the rows depend on the data alone.
"""

from collections import defaultdict
from dataclasses import replace
from functools import partial
from itertools import chain
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.dataset import PROBE_THREADS, Dataset
from trainer.data.loader.prefetch import prefetch
from trainer.data.sources.parquet import ParquetSource
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.labels import as_two_classes

PROBES = 64
PROBE_ROWS = 2048
ODD_BLOCKS = 8  # further probes, for row groups of one class
# A row inside a block is reached by decoding all before it. So many values may go to that.
SKIPPED_VALUES = 2**26
SHORT_BAG = 2  # longer bags are left out, as they take most of the decoding
LENGTH_PROBES = 8
LENGTH_ROWS = 1024


class Probes(NamedTuple):
    """Runs of consecutive rows, in the data's order. The arrays are [probes, rows of each]."""

    labels: dict[str, np.ndarray]  # as 0 and 1, whatever their kind
    dense: dict[str, np.ndarray]
    ids: dict[str, np.ndarray]  # each bag's last table row, or -1


def read_probes(dataset: Dataset, encoder: Encoder, bag_lengths: dict[str, float]) -> Probes:
    """Probe the labels, the dense numbers, and the features with few ids."""
    shortest = max(SHORT_BAG, min(bag_lengths.values()))
    vectors = dict(encoder.vectors)
    encoder = replace(
        encoder,
        dense=tuple(name for name in encoder.dense if name not in vectors),
        features=tuple(x for x in encoder.features if bag_lengths[x[0]] <= shortest),
        labels=tuple(x for x in encoder.labels if x not in encoder.labels_of("item")),
        vectors=(),
        carried=(),
        sample_weight=None,
        group=None,
    )
    size = min(PROBE_ROWS, dataset.rows)
    by_block = _starts_by_block(dataset, size, SKIPPED_VALUES // max(len(encoder.names), 1))
    calls = (partial(_read_block, dataset, encoder, starts, size) for starts in by_block)
    blocks = prefetch(calls, "probe", PROBE_THREADS)
    samples = pa.concat_batches(list(chain.from_iterable(blocks)))

    def by_name(kind: str, names: list[str]) -> dict[str, np.ndarray]:
        columns = (samples[f"{kind}{n}"] for n in range(len(names)))
        arrays = map(_last_ids if kind == "bags" else np.asarray, columns)
        return {name: x.reshape(-1, size) for name, x in zip(names, arrays, strict=True)}

    return Probes(
        labels={name: as_two_classes(x) for name, x in by_name("label", [*encoder.labels]).items()},
        dense=by_name("dense", list(encoder.dense)),
        ids=by_name("bags", [name for name, *_ in encoder.features]),
    )


def longest_bags(dataset: Dataset, encoder: Encoder) -> dict[str, float]:
    """Return each feature's mean number of ids, at the start of the block where that is highest."""
    blocks = dataset.blocks()[:-1]
    starts = np.unique(blocks[np.linspace(0, len(blocks) - 1, LENGTH_PROBES).astype(int)])
    ranges = (range(x, min(x + LENGTH_ROWS, dataset.rows)) for x in starts.tolist())
    found = [mean_lengths(encoder, samples) for samples in dataset.read_short(encoder, ranges)]
    return {name: max(lengths[name] for lengths in found) for name, *_ in encoder.features}


def mean_lengths(encoder: Encoder, samples: pa.RecordBatch) -> dict[str, float]:
    """Return each feature's mean number of ids in these samples."""
    return {
        name: pc.mean(pc.list_value_length(samples[f"bags{n}"])).as_py()
        for n, (name, *_) in enumerate(encoder.features)
    }


def _starts_by_block(dataset: Dataset, size: int, budget: int) -> list[list[int]]:
    """Return the probes' first rows, block by block. No two probes overlap.

    They are evenly spread, as far as a `budget` of skipped rows allows. The others move to the
    start of their block.
    """
    blocks = dataset.blocks()
    last = dataset.rows - size
    wanted = np.linspace(0, last, min(PROBES, dataset.rows // size)).astype(np.int64).tolist()
    by_block = defaultdict(list)
    for row in sorted([*wanted, *(min(row, last) for row in _odd_rows(dataset))]):
        by_block[int(blocks[np.searchsorted(blocks, row, "right") - 1])].append(row)
    found = []
    end = 0
    for first, rows in by_block.items():
        rows = [row for row in rows if row - first <= budget] or [first]
        budget -= rows[-1] - first
        starts = []
        for row in rows:
            if row >= end:
                starts.append(row)
                end = row + size
        found.append(starts)
    return list(filter(None, found))


def _odd_rows(dataset: Dataset) -> list[int]:
    """Return where the largest row groups begin that have only one class, by their footers.

    They may be too few for evenly spread probes to meet.
    """
    found = []
    start = 0
    for source in dataset.sources:
        if isinstance(source, ParquetSource):
            found += [(len(rows), start + rows.start) for rows in source.one_class_rows]
        start += source.rows
    return [row for _, row in sorted(found, reverse=True)[:ODD_BLOCKS]]


def _read_block(
    dataset: Dataset, encoder: Encoder, starts: list[int], size: int
) -> list[pa.RecordBatch]:
    """Read the probes that begin in one block, in one pass."""
    samples = list[pa.RecordBatch]()
    base = starts[0]
    for source in dataset.between(base, starts[-1] + size):  # the last may run into other files
        ranges = (range(max(x - base, 0), min(x + size - base, source.rows)) for x in starts)
        samples += source.read_ranges(encoder, list(filter(None, ranges)))
        base += source.rows
    return samples


def _last_ids(bags: pa.LargeListArray) -> np.ndarray:
    offsets = bags.offsets.to_numpy()
    values = np.append(bags.values.to_numpy(), -1)
    return np.where(np.diff(offsets) > 0, values[offsets[1:] - 1], -1)
