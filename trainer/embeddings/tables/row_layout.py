"""A row with its optimizer state. Between tiers, it travels as one run of floats."""

from collections.abc import Mapping
from dataclasses import dataclass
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
    optimizer: str
    width: int  # without padding
    dtype: torch.dtype = torch.float32  # of the weights; in fp16, two of them make a float

    @classmethod
    def of(cls, spec: EmbeddingSpec, shard: Shard) -> Self:
        dtype = DTYPES[spec.tables[shard.table].precision]
        return cls(spec.optimizer.name, len(shard.columns), dtype)

    @property
    def parts(self) -> dict[str, int]:
        """The floats of the weights and of each kind of state, in their order."""
        width = padded(self.width)
        state = 1 if self.optimizer == "rowwise_adagrad" else width
        weights = width * self.dtype.itemsize // 4
        return {"weights": weights} | dict.fromkeys(_STATES[self.optimizer], state)

    @property
    def device_bytes(self) -> int:
        """With its stamp."""
        return 4 * sum(self.parts.values()) + 1

    @property
    def floats(self) -> int:
        """A GPU moves 16 bytes at a time, if they are aligned."""
        return padded(sum(self.parts.values()))

    @property
    def bytes(self) -> int:
        return 4 * self.floats

    def split(self, records: Tensor) -> dict[str, Tensor]:
        """Return views [rows, floats] of each part of `records`."""
        parts = self.parts
        views = records[:, : sum(parts.values())].split(list(parts.values()), dim=1)
        return dict(zip(parts, views, strict=True))

    def typed(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """View the weights as what they are."""
        return {**parts, "weights": parts["weights"].view(self.dtype)}

    def trim(self, parts: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """Also drop the padding, and the second dimension of state that is one number a row."""
        typed = self.typed(parts).items()
        return {name: t[:, 0] if t.shape[1] == 1 else t[:, : self.width] for name, t in typed}

    def views(self, records: Tensor) -> dict[str, Tensor]:
        return self.trim(self.split(records))
