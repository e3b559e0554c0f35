"""Stacks shards into one table, so that a lookup may have any number of ids for each shard.

As separate tables of one TBE, they would all need the same number of bags.
"""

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
    """Return a backend for shards of one row layout, and the store that views its rows.

    The table ends in a spare row, for ids that should have no effect. So do the store's stamps.
    """
    sizes = [*(len(shard.rows) for shard in shards), 1]
    shape = sum(sizes), RowLayout.of(spec, shards[0])
    kernel = FbgemmBackend([shape], [0], spec.optimizer, device)
    parts = {name: tensor.split(sizes) for name, tensor in kernel.tensors(0).items()}
    tensors = {shard: {name: parts[name][n] for name in parts} for n, shard in enumerate(shards)}
    return kernel, Resident(tensors, device)
