"""Shards that lie end to end as one table, so that a kernel takes any number of ids for each."""

from collections.abc import Sequence

import torch

from trainer.embeddings.config import EmbeddingSpec
from trainer.embeddings.plan import Shard
from trainer.embeddings.storage.store import Resident
from trainer.embeddings.tables.fbgemm_backend import FbgemmBackend
from trainer.embeddings.tables.row_layout import RowLayout


def stacked(
    spec: EmbeddingSpec, shards: Sequence[Shard], device: torch.device
) -> tuple[FbgemmBackend, Resident]:
    """The shards have one record. The table has a spare row at its end, as the stamps do."""
    sizes = [*(len(shard.rows) for shard in shards), 1]
    shape = sum(sizes), RowLayout.of(spec, shards[0])
    kernel = FbgemmBackend([shape], [0], spec.optimizer, device)
    parts = {name: tensor.split(sizes) for name, tensor in kernel.tensors(0).items()}
    tensors = {shard: {name: parts[name][n] for name in parts} for n, shard in enumerate(shards)}
    return kernel, Resident(tensors, device)
