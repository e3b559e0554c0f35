"""`Batch`, the tensors that a step takes, and where they lie in its one buffer."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer.pipeline.work import Tensorless

if TYPE_CHECKING:
    from trainer.data.records.id_texts import IdTexts

ALIGNMENT = 64  # bytes, of each tensor within a batch's buffer


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class _Part(NamedTuple):
    start: int  # in bytes, as is `stop`
    stop: int
    dtype: np.dtype[Any]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class BufferLayout(Tensorless):
    """The sizes of a `Batch`'s tensors, which follow one another in its buffer."""

    samples: int
    dense_width: int
    labels: int
    features: int
    id_bytes: int
    ids: int
    weights: int | None

    @cached_property
    def parts(self) -> dict[str, _Part]:
        samples = self.samples
        tensors: dict[str, tuple[str, tuple[int, ...]]] = {
            "dense": ("f4", (samples, self.dense_width)),
            "labels": ("f4", (samples, self.labels)),
            "sample_weights": ("f4", (samples,)),
            "lengths": ("i4", (self.features, samples)),
            "ids": (f"i{self.id_bytes}", (self.ids,)),
        }
        if self.weights is not None:
            tensors["id_weights"] = "f4", (self.weights,)
        parts = {}
        start = 0
        for name, (code, shape) in tensors.items():
            dtype = np.dtype(code)
            parts[name] = _Part(start, start + dtype.itemsize * math.prod(shape), dtype, shape)
            start = _aligned(parts[name].stop)
        return parts

    def with_room_for(self, ids: int, weights: int) -> "BufferLayout":
        return _shared(replace(self, ids=ids, weights=None if self.weights is None else weights))

    def views(self, buffer: Tensor) -> list[Tensor]:
        """Return the `parts` of a buffer on any device."""
        return [
            buffer[start:stop].view(getattr(torch, dtype.name)).view(shape)
            for start, stop, dtype, shape in self.parts.values()
        ]


@lru_cache(maxsize=8)
def _shared(layout: BufferLayout) -> BufferLayout:
    """Return an equal layout whose parts may be worked out already."""
    return layout


class Batch(NamedTuple):
    """One worker's samples for one step: the real ones first, then empty ones as padding.

    `batch` is the same on every worker and step. `lengths` and `ids` are laid out as in TorchRec's
    KeyedJaggedTensor, but the ids are already table rows or, for a keyed table, keys. Views of the
    buffer are made only when asked for, as making and freeing them would hold up a small step.
    """

    buffer: Tensor  # [bytes]
    layout: BufferLayout
    counts: Tensor  # [features], the sum of each feature's lengths
    real: int  # the number of samples that are not padding
    groups: Tensor | None  # [real], each sample's group for GAUC
    id_texts: "IdTexts | None" = None  # unless all ids of keyed tables are integers

    @property
    def dense(self) -> Tensor:
        """[batch, dense width]"""
        return torch.from_numpy(self.array("dense"))

    @property
    def labels(self) -> Tensor:
        """[batch, labels]"""
        return torch.from_numpy(self.array("labels"))

    @property
    def sample_weights(self) -> Tensor:
        """[batch]; 1 unless the data says otherwise, and 0 for padding."""
        return torch.from_numpy(self.array("sample_weights"))

    @property
    def lengths(self) -> Tensor:
        """[features, batch], the size of each bag."""
        return torch.from_numpy(self.array("lengths"))

    @property
    def ids(self) -> Tensor:
        """[ids], by feature and then by sample; int32 if all tables allow."""
        return torch.from_numpy(self.array("ids"))

    @property
    def id_weights(self) -> Tensor | None:
        """[ids of the weighted features]"""
        return None if self.layout.weights is None else torch.from_numpy(self.array("id_weights"))

    def array(self, name: str) -> np.ndarray:
        """Return one of those tensors as a numpy view."""
        start, _, dtype, shape = self.layout.parts[name]
        return np.ndarray(shape, dtype, self.buffer.numpy(), start)

    def bags(self, feature: int) -> tuple[np.ndarray, np.ndarray]:
        """Return one feature's lengths [batch] and its ids, as numpy views."""
        counts = self.counts.numpy()
        ids = self.array("ids")[counts[:feature].sum() :][: counts[feature]]
        return self.array("lengths")[feature], ids

    def copied_to(self, device: torch.device, layout: BufferLayout) -> Tensor:
        """Return the buffer on a device, in a layout that may have room to spare.

        That takes one copy, or two if there are weights. The host does not wait for them. If the
        layout has room for only the first features' ids, the others stay behind.
        """
        if layout == self.layout:
            return self.buffer.to(device, non_blocking=True, copy=True)
        *_, last = layout.parts.values()
        there = torch.empty(_aligned(last.stop), dtype=torch.uint8, device=device)
        ids_stop = min(self.layout.parts["ids"].stop, layout.parts["ids"].stop)
        there[:ids_stop].copy_(self.buffer[:ids_stop], non_blocking=True)
        if self.layout.weights:
            start, stop, *_ = self.layout.parts["id_weights"]
            there[last.start :][: stop - start].copy_(self.buffer[start:stop], non_blocking=True)
        return there

    def texts_of(self, indices: np.ndarray) -> pa.LargeStringArray:
        """Return the text of each of these `ids` of keyed tables, or "" for an integer."""
        assert self.id_texts
        bags = self.array("lengths").cumsum().searchsorted(indices, "right")
        return self.id_texts.find(bags % self.layout.samples, self.array("ids")[indices])

    def cloned(self) -> Self:
        """Return a copy on the host, which is pinned if this batch is."""
        buffer = torch.empty_like(self.buffer, pin_memory=self.buffer.is_pinned())
        buffer.numpy()[:] = self.buffer.numpy()
        return self._replace(buffer=buffer)
