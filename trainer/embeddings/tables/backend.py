"""Chooses the backend that looks a group of tables up and updates them."""

from collections.abc import Sequence

import torch

from trainer.embeddings.tables.fbgemm_backend import FbgemmBackend
from trainer.embeddings.tables.row_layout import RowLayout

MAX_TRITON_WIDTH = 256  # a warp keeps several rows in its registers


def backend_for(records: Sequence[RowLayout], device: torch.device) -> type[FbgemmBackend]:
    """Return the fastest kind of kernel that can train these shards."""
    record = records[0]
    usual = record.optimizer != "adam" and record.dtype == torch.float32
    if device.type != "cuda" or not usual or record.width > MAX_TRITON_WIDTH or len({*records}) > 1:
        return FbgemmBackend
    from trainer.embeddings.tables.triton_backend import TritonBackend  # Triton is slow to import

    return TritonBackend
