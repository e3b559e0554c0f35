"""Chooses between FBGEMM and our Triton kernels for a group of shards."""

from collections.abc import Sequence

import torch

from trainer.embeddings.tables.fbgemm_backend import FbgemmBackend
from trainer.embeddings.tables.row_layout import RowLayout

MAX_TRITON_WIDTH = 256  # a warp must fit several rows in its registers


def backend_for(records: Sequence[RowLayout], device: torch.device) -> type[FbgemmBackend]:
    """Return the fastest backend that can train shards with these row layouts.

    Triton's needs a GPU, fp32 rows of one modest width, and an optimizer other than Adam.
    """
    record = records[0]
    usual = record.optimizer != "adam" and record.dtype == torch.float32
    if device.type != "cuda" or not usual or record.width > MAX_TRITON_WIDTH or len({*records}) > 1:
        return FbgemmBackend
    from trainer.embeddings.tables.triton_backend import TritonBackend  # Triton is slow to import

    return TritonBackend
