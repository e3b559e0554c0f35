"""The memory layout of one embedding row and its optimizer state.

On the device, the weights and each state are separate tensors, the `parts`. In the host and disk
tiers they lie side by side as one `record` of float32 words, so that a row moves in one piece.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import torch
from torch import Tensor

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import Shard, padded

DTYPES = {"fp32": torch.float32, "fp16": torch.float16}

_STATES = {
    "sgd": (),
    "adagrad": ("sum",),
    "rowwise_adagrad": ("sum",),
    "adam": ("exp_avg", "exp_avg_sq"),
}


@dataclass(frozen=True)
class RowLayout:
    """The sizes of a row's parts, and views that convert between parts and records."""

    optimizer: str
    width: int  # without padding
    dtype: torch.dtype = torch.float32  # of the weights; two fp16 values take one float

    @classmethod
    def of(cls, spec: EmbeddingSpec, shard: Shard) -> Self:
        dtype = DTYPES[spec.tables[shard.table].precision]
        return cls(spec.optimizer_of(shard.table).name, len(shard.columns), dtype)

    @property
    def parts(self) -> dict[str, int]:
        """The number of floats in the padded weights and in each optimizer state, in order."""
        width = padded(self.width)
        state = 1 if self.optimizer == "rowwise_adagrad" else width
        weights = width * self.dtype.itemsize // 4
        return {"weights": weights} | dict.fromkeys(_STATES[self.optimizer], state)

    @property
    def padding_gain(self) -> float:
        """The factor that hides the padding from FBGEMM's optimizer.

        Its row-wise Adagrad averages squared gradients over the padded width. Multiplying the
        gradient by this factor and dividing the learning rate by it gives the step and the state of
        the true width. A backend has one learning rate, so its shards must share their gain.
        """
        is_row_wise = self.optimizer == "rowwise_adagrad"
        return math.sqrt(padded(self.width) / self.width) if is_row_wise else 1.0

    @cached_property
    def device_bytes(self) -> int:
        """The size of a row on the device, with its one-byte dirty level."""
        return 4 * sum(self.parts.values()) + 1

    @property
    def floats(self) -> int:
        """The length of a record, padded so that a GPU can move it in aligned 16-byte loads."""
        return padded(sum(self.parts.values()))

    @cached_property
    def bytes(self) -> int:
        return 4 * self.floats

    def split(self, records: Tensor) -> dict[str, Tensor]:
        """Return a view [rows, the part's floats] of each part of `records` [rows, floats]."""
        parts = self.parts
        views = records[:, : sum(parts.values())].split(list(parts.values()), dim=1)
        return dict(zip(parts, views, strict=True))

    def typed(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Return the parts with the weights viewed as their true dtype."""
        return {**parts, "weights": parts["weights"].view(self.dtype)}

    def trim(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Like `typed`, but unpadded: each part is [rows, width], or [rows] if it is row-wise."""
        typed = self.typed(parts).items()
        return {name: t[:, 0] if t.shape[1] == 1 else t[:, : self.width] for name, t in typed}

    def views(self, records: Tensor) -> dict[str, Tensor]:
        """Return the parts of `records` [rows, floats], as `trim` gives them."""
        return self.trim(self.split(records))
