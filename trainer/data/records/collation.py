"""Collates records into `Batch` tensors, and scales their dense values, in one compiled call."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer.data.batch import ALIGNMENT, Batch
from trainer.data.records.collation_kernels import BUFFERED_TENSORS, EXTENT, LIST, collate
from trainer.data.records.dense import dense_slots
from trainer.data.records.id_texts import IdTexts
from trainer.data.records.layout import RecordLayout
from trainer.data.records.records import Records
from trainer.data.transforms.normalize import Scaling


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
        self._id_type = np.int32 if all(slot.values == pa.int32() for slot in bags) else np.int64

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
        memory = buffer.numpy()
        extents = np.empty(len(sizes), EXTENT)
        extents["real"] = counts
        extents["size"] = sizes
        id_counts = np.empty((len(sizes), self._features), np.int64)
        groups = np.empty(len(records) if self._group >= 0 else 0, np.int64)
        collate(
            np.ascontiguousarray(records.spans),
            (self._header_bytes, self._weight, self._group, self._dense_width, ALIGNMENT),
            (self._labels, self._dense, self._is_scaled, self._lists),
            (extents, memory, id_counts, groups),
        )
        buffers = buffer.tensor_split(extents["end"].tolist())
        named = [dict(zip(EXTENT.names or (), extent, strict=True)) for extent in extents.tolist()]
        batches = [
            self._batch(extent, memory, groups, id_counts[n], buffers[n])
            for n, extent in enumerate(named)
        ]
        id_bytes = np.dtype(self._id_type).itemsize
        if list_bytes == sum(id_bytes * x["id_count"] + 4 * x["weight_count"] for x in named):
            return batches  # the records hold no texts
        of_batches = (records[x["first"] : x["first"] + x["real"]] for x in named)
        texts = (IdTexts(own, self._header_bytes, self._lists) for own in of_batches)
        return [batch._replace(id_texts=own) for batch, own in zip(batches, texts, strict=True)]

    def _batch(
        self,
        extent: dict[str, int],
        memory: np.ndarray,
        groups: np.ndarray,
        id_counts: np.ndarray,
        buffer: Tensor,
    ) -> Batch:
        # Views are made through numpy, as each of torch's would give up the GIL and wait for it.
        def view(name: str, dtype: Any, *shape: int) -> Tensor:
            return torch.from_numpy(np.ndarray(shape, dtype, memory, extent[name]))

        size = extent["size"]
        is_weighted = len(self._lists) > self._features
        own_groups = groups[extent["first"] :][: extent["real"]]
        return Batch(
            dense=view("dense", np.float32, size, self._dense_width),
            labels=view("labels", np.float32, size, len(self._labels)),
            sample_weights=view("sample_weights", np.float32, size),
            lengths=view("lengths", np.int32, self._features, size),
            ids=view("ids", self._id_type, extent["id_count"]),
            id_weights=view("weights", np.float32, extent["weight_count"]) if is_weighted else None,
            counts=torch.from_numpy(id_counts),
            real=torch.from_numpy(np.array(extent["real"])),
            groups=torch.from_numpy(own_groups) if self._group >= 0 else None,
            buffer=buffer,
        )
