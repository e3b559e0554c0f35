"""Collates records into `Batch` tensors, and scales their dense values, in one compiled call."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch

from trainer.data.batch import ALIGNMENT, Batch, BufferLayout
from trainer.data.records.collation_kernels import (
    BUFFERED_TENSORS,
    EXTENT,
    LIST,
    collate,
    collate_inputs,
)
from trainer.data.records.dense import dense_slots
from trainer.data.records.id_texts import IdTexts
from trainer.data.records.layout import RecordLayout
from trainer.data.records.records import Records
from trainer.data.transforms.normalize import Scaling


class InputArrays(NamedTuple):
    """What a model needs of a `Batch`, laid out in the same way."""

    dense: np.ndarray  # [samples, dense width]
    lengths: np.ndarray  # [features, samples], int32
    ids: np.ndarray  # int64, by feature and then by sample
    weights: np.ndarray  # of the weighted features' ids

    def of_feature(self, feature: int) -> np.ndarray:
        """Return one feature's ids."""
        return self.ids[self.lengths[:feature].sum() :][: self.lengths[feature].sum()]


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
        self._lists = np.array(lists, LIST)
        self._features = len(bags)
        self._id_bytes = 4 if all(slot.values == pa.int32() for slot in bags) else 8
        sizes = self._header_bytes, self._dense_width, self._is_scaled, self._features
        self._numbers = np.array([*sizes, self._id_bytes, ALIGNMENT])

    def inputs(self, data: np.ndarray, offsets: np.ndarray) -> InputArrays:
        """Collate the bytes of records that have no labels. For a few, a `Batch` is far slower."""
        return InputArrays._make(
            collate_inputs(data, offsets, self._numbers, self._dense, self._lists)
        )

    def __call__(self, records: Records, counts: Sequence[int], min_size: int) -> list[Batch]:
        """Cut the records into batches of so many, each padded if it has fewer than `min_size`.

        The batches share one allocation and one compiled call. The Python around those holds the
        GIL, and is slow on the caches that a long call leaves behind.
        """
        sizes = [max(count, min_size) for count in counts]
        fixed_bytes = 4 * (self._dense_width + len(self._labels) + 1 + self._features) * sum(sizes)
        list_bytes = records.bytes() - len(records) * self._header_bytes
        gaps = BUFFERED_TENSORS * ALIGNMENT * len(sizes)
        capacity = fixed_bytes + list_bytes + gaps
        buffer = torch.empty(capacity, dtype=torch.uint8, pin_memory=self._pinned)
        extents = np.empty(len(sizes), EXTENT)
        extents["real"] = counts
        extents["size"] = sizes
        id_counts = np.empty((len(sizes), self._features), np.int64)
        groups = np.empty(len(records) if self._group >= 0 else 0, np.int64)
        collate(
            np.ascontiguousarray(records.spans),
            (self._header_bytes, self._weight, self._group, self._dense_width, ALIGNMENT),
            (self._labels, self._dense, self._is_scaled, self._lists),
            (extents, buffer.numpy(), id_counts, groups),
        )
        buffers = buffer.tensor_split(extents["end"].tolist())
        is_weighted = len(self._lists) > self._features
        sizes_of_ids = extents[["id_count", "weight_count"]].tolist()
        has_texts = list_bytes != sum(self._id_bytes * ids + 4 * x for ids, x in sizes_of_ids)
        widths = self._dense_width, len(self._labels), self._features, self._id_bytes
        batches = []
        for n, (first, real) in enumerate(extents[["first", "real"]].tolist()):
            ids, weights = sizes_of_ids[n]
            own = slice(first, first + real)
            batches.append(
                Batch(
                    buffers[n],
                    BufferLayout(sizes[n], *widths, ids, weights if is_weighted else None),
                    torch.from_numpy(id_counts[n]),
                    real,
                    torch.from_numpy(groups[own]) if self._group >= 0 else None,
                    IdTexts(records[own], self._header_bytes, self._lists) if has_texts else None,
                )
            )
        return batches
