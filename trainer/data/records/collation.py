"""Collates records into a `Batch`, and scales their dense values, in one compiled call."""

from math import prod
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from trainer.data.batch import ALIGNMENT, Batch, aligned
from trainer.data.records.dense import dense_slots, write_dense
from trainer.data.records.layout import RecordLayout
from trainer.data.records.pointers import compiled, copy_bytes, kernel, load, prefetch, store
from trainer.data.records.records import Records
from trainer.data.transforms.normalize import Scaling

_LIST = np.dtype([("offset", "i8"), ("value_bytes", "i8"), ("feature", "i8")])  # -1: weights

_TILE_ROWS = 64
_LINE_BYTES = 64
_PREFETCHED_BYTES = 2048  # of each record; the CPU follows a longer one by itself


class Collator:
    """Makes batches of records. With `pinned`, they are ready for an asynchronous copy to a GPU."""

    def __init__(self, layout: RecordLayout, scaling: Scaling | None, pinned: bool) -> None:
        self._pinned = pinned
        self._header_bytes = layout.header_bytes
        self._labels = np.array([slot.offset for slot in layout.of_kind("label")], np.int64)
        self._weight = next((slot.offset for slot in layout.of_kind("sample_weight")), -1)
        self._group = next((slot.offset for slot in layout.of_kind("group")), -1)

        dense = layout.of_kind("dense")
        self._is_scaled = scaling is not None
        self._dense = dense_slots(dense, scaling)
        self._dense_width = sum(slot.width + self._is_scaled for slot in dense)

        bags = layout.of_kind("bags")
        feature_of = {slot.field.name: n for n, slot in enumerate(bags)}
        lists = [
            (slot.offset, slot.values.byte_width, feature_of.get(name, -1))
            for name, slot in layout.slots.items()
            if not slot.width
        ]
        self._lists = np.array(lists, _LIST)
        self._features = len(bags)
        self._id_type = np.int32 if all(slot.values == pa.int32() for slot in bags) else np.int64

    def __call__(self, records: Records, size: int) -> Batch:
        """Return the records as a batch, padded to `size` samples."""
        real = len(records)
        spans = np.ascontiguousarray(records.spans)
        shapes = (
            (size, self._dense_width),
            (size, len(self._labels)),
            (size,),
            (self._features, size),
        )
        starts = [0]
        for shape in shapes:
            starts.append(starts[-1] + aligned(4 * prod(shape)))
        most_list_bytes = int(spans[:, 1].sum()) - real * self._header_bytes
        capacity = starts[-1] + aligned(most_list_bytes) + ALIGNMENT
        buffer = torch.empty(capacity, dtype=torch.uint8, pin_memory=self._pinned)

        # Views are made through numpy, as each of torch's would give up the GIL and wait for it.
        memory = buffer.numpy()
        dense, labels, sample_weights, lengths = (
            np.ndarray(shape, dtype, memory, start)
            for shape, dtype, start in zip(shapes, ("f4", "f4", "f4", "i4"), starts, strict=False)
        )
        counts = np.empty(self._features, np.int64)
        groups = np.empty(real if self._group >= 0 else 0, np.int64)
        ids, id_weights = _collate(
            spans,
            self._header_bytes,
            (self._labels, self._weight, self._group, self._dense, self._is_scaled, self._lists),
            (labels, sample_weights, groups, dense, lengths, counts),
            buffer.data_ptr() + starts[-1],
            ALIGNMENT,
        )
        id_values = np.ndarray(ids, self._id_type, memory, starts[-1])
        weights_start = starts[-1] + aligned(id_values.nbytes)
        weights = np.ndarray(id_weights, np.float32, memory, weights_start)
        return Batch(
            dense=torch.from_numpy(dense),
            labels=torch.from_numpy(labels),
            sample_weights=torch.from_numpy(sample_weights),
            lengths=torch.from_numpy(lengths),
            ids=torch.from_numpy(id_values),
            id_weights=torch.from_numpy(weights) if len(self._lists) > self._features else None,
            counts=torch.from_numpy(counts),
            real=torch.from_numpy(np.array(real)),
            groups=torch.from_numpy(groups) if self._group >= 0 else None,
            buffer=buffer,
        )


@kernel
def _collate(
    spans: np.ndarray, header_bytes: int, slots: Any, outputs: Any, ids_address: int, alignment: int
) -> tuple[int, int]:
    """Fill the `outputs`, and write the ids and then their weights. Return how many of each."""
    label_offsets, weight_offset, group_offset, dense_columns, is_scaled, lists = slots
    labels, sample_weights, groups, dense, lengths, counts = outputs
    real = len(spans)
    totals = np.zeros(len(lists), np.int64)
    scratch = np.empty(_TILE_ROWS)
    for first in range(0, real, _TILE_ROWS):
        stop = min(first + _TILE_ROWS, real)
        for sample in range(first, stop):
            _prefetch_ahead(spans, sample, header_bytes)
            record = spans[sample, 0]
            for n in range(len(label_offsets)):
                labels[sample, n] = load(record + label_offsets[n], np.float32)
            has_weight = weight_offset >= 0
            sample_weights[sample] = load(record + weight_offset, np.float32) if has_weight else 1
            if group_offset >= 0:
                groups[sample] = load(record + group_offset, np.int64)
        write_dense(spans[first:stop], dense_columns, is_scaled, dense[first:stop], scratch)
        for n in range(len(lists)):
            offset = lists[n].offset
            total = 0
            for sample in range(first, stop):
                total += load(spans[sample, 0] + offset, np.int32)
            totals[n] += total
    labels[real:] = 0
    sample_weights[real:] = 0
    dense[real:] = 0
    lengths[:, real:] = 0

    ends = np.empty(len(lists), np.int64)  # where each list's next values go
    ids = 0
    id_bytes = 0
    for n in range(len(lists)):
        if lists[n].feature >= 0:
            counts[lists[n].feature] = totals[n]
            ends[n] = ids_address + id_bytes
            ids += totals[n]
            id_bytes += totals[n] * lists[n].value_bytes
    weights_address = ids_address + -(-id_bytes // alignment) * alignment
    weights = 0
    for n in range(len(lists)):
        if lists[n].feature < 0:
            ends[n] = weights_address + 4 * weights
            weights += totals[n]

    # A list at a time for a few samples. Writing to all features in turn would have them evict each
    # other from the cache, as their rows lie a power of two apart.
    sources = np.empty(_TILE_ROWS, np.int64)
    for first in range(0, real, _TILE_ROWS):
        stop = min(first + _TILE_ROWS, real)
        for sample in range(first, stop):
            _prefetch_ahead(spans, sample, _PREFETCHED_BYTES)
            sources[sample - first] = spans[sample, 0] + header_bytes
        for n in range(len(lists)):
            offset = lists[n].offset
            feature = lists[n].feature
            value_bytes = lists[n].value_bytes
            end = ends[n]
            for sample in range(first, stop):
                length = load(spans[sample, 0] + offset, np.int32)
                size = length * value_bytes
                if size == 4:
                    store(end, load(sources[sample - first], np.int32))
                else:
                    copy_bytes(end, sources[sample - first], size)
                sources[sample - first] += size
                end += size
                if feature >= 0:
                    lengths[feature, sample] = length
            ends[n] = end
    return ids, weights


@compiled
def _prefetch_ahead(spans: np.ndarray, sample: int, most_bytes: int) -> None:
    """Start to fetch a record of the next tile, as shuffled ones lie all over the memory."""
    later = sample + _TILE_ROWS
    if later < len(spans):
        for offset in range(0, min(spans[later, 1], most_bytes) + _LINE_BYTES - 1, _LINE_BYTES):
            prefetch(spans[later, 0] + offset)
