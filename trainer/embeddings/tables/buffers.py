"""The weights and optimizer state of a group of shards on one device.

Every backend shows its memory as `TableBuffers`. Initialisation, checkpoints and caches read and
write rows through those, and so need not know which backend trains them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from trainer.embeddings.tables.row_layout import RowLayout


class ShardShape(NamedTuple):
    """What a backend needs to know to allocate a shard."""

    rows: int
    layout: RowLayout


class TableBuffers:
    """Views of each shard's memory. A `shard` is an index into the group's shards.

    The views bypass autograd's version check, so they may be written while an update is pending.
    """

    def __init__(self, layouts: Sequence[RowLayout], memory: Sequence[Sequence[Tensor]]) -> None:
        """`memory[shard]` has the shard's padded weights, and then each optimizer state."""
        self._layouts = layouts
        self._parts = [
            dict(zip(layout.parts, map(_as_floats, tensors), strict=True))
            for layout, tensors in zip(layouts, memory, strict=True)
        ]

    def parts(self, shard: int) -> dict[str, Tensor]:
        """Return the weights and each optimizer state as padded float32 words [rows, floats]."""
        return self._parts[shard]

    def padded_weights(self, shard: int) -> Tensor:
        """Return the weights [rows, padded width], in their own dtype."""
        return self._layouts[shard].typed(self._parts[shard])["weights"]

    def tensors(self, shard: int) -> dict[str, Tensor]:
        """Return the weights and each optimizer state as a checkpoint has them: unpadded."""
        return self._layouts[shard].trim(self._parts[shard])

    def copy_from(self, smaller: "TableBuffers") -> None:
        """Fill the first rows of each shard from buffers that these replace."""
        for parts, old_parts in zip(self._parts, smaller._parts, strict=True):
            for name, old in old_parts.items():
                parts[name][: len(old)] = old


def _as_floats(tensor: Tensor) -> Tensor:
    return tensor.data.view(len(tensor), -1).view(torch.float32)
