"""Chooses a device's backend, and says which shards can share one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch

from trainer.core.sections.optimizer import SparseOptimizerConfig
from trainer.embeddings.plan import Shard
from trainer.embeddings.tables.backend import Backend
from trainer.embeddings.tables.buffers import ShardShape
from trainer.embeddings.tables.row_layout import RowLayout

# A backend's constructor. `FbgemmBackend` documents the arguments.
BackendType = Callable[
    [Sequence[ShardShape], list[int], SparseOptimizerConfig, torch.device, torch.dtype], Backend
]


def backend_for(device: torch.device) -> BackendType:
    """Return FBGEMM's backend for a CPU, and our own Triton kernels for a GPU.

    Both libraries are slow to import, and the driver needs neither.
    """
    if device.type == "cpu":
        from trainer.embeddings.tables.fbgemm_backend import FbgemmBackend

        return FbgemmBackend
    from trainer.embeddings.tables.triton_backend import TritonBackend

    return TritonBackend


class GroupKey(NamedTuple):
    """Shards under one optimizer can share a backend if their keys are equal."""

    gain: float  # FBGEMM's, on a CPU
    itemsize: int
    width: int  # 0 on a CPU, where a backend takes any mix of widths


def group_key(layout: RowLayout, shard: Shard, device_type: str) -> GroupKey:
    if device_type == "cpu":
        return GroupKey(layout.padding_gain, layout.dtype.itemsize, 0)
    return GroupKey(1.0, layout.dtype.itemsize, len(shard.columns))
