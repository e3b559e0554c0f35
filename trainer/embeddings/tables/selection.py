"""Chooses between FBGEMM and our Triton kernels for a group of shards."""

from collections.abc import Callable, Sequence

import torch

from trainer.core.sections.optimizer import SparseOptimizerConfig
from trainer.embeddings.tables.backend import Backend
from trainer.embeddings.tables.buffers import ShardShape
from trainer.embeddings.tables.fbgemm_backend import FbgemmBackend
from trainer.embeddings.tables.row_layout import RowLayout

MAX_TRITON_WIDTH = 256  # a warp must fit several rows in its registers

# A backend's constructor. `FbgemmBackend` documents the arguments.
BackendType = Callable[
    [Sequence[ShardShape], list[int], SparseOptimizerConfig, torch.device, torch.dtype], Backend
]


def backend_for(layouts: Sequence[RowLayout], device: torch.device) -> BackendType:
    """Return the fastest backend that can train shards with these row layouts."""
    layout = layouts[0]
    suits_triton = (
        device.type == "cuda"
        and len(set(layouts)) == 1
        and layout.optimizer != "adam"
        and layout.dtype == torch.float32
        and layout.width <= MAX_TRITON_WIDTH
    )
    if not suits_triton:
        return FbgemmBackend
    from trainer.embeddings.tables.triton_backend import TritonBackend  # Triton is slow to import

    return TritonBackend
