"""TorchRec's two kinds of collision-free table, as modules that turn raw ids into rows.

Both have a fixed size. They are used unsharded, which spares a lone worker their exchanges.
"""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import nn

from benchmarks.stock.models import StockBatch  # it loads FBGEMM, as TorchRec needs

# isort: split
from torchrec.modules.hash_mc_modules import HashZchManagedCollisionModule
from torchrec.modules.mc_modules import (
    LRU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)

from trainer.config import Config
from trainer.ops.initializer import initial_rows

# Steps between admissions to a sorted table. Each sorts all of it, so this favours the peer.
SORTED_INTERVAL = 64


def collision_free(kind: str, tables: Sequence[Any], device: torch.device) -> nn.Module:
    """`kind` is `mpzch`, a hash table with linear probing, or `zch`, a sorted list of the ids."""

    def module(rows: int) -> nn.Module:
        if kind == "mpzch":
            return HashZchManagedCollisionModule(rows, device, total_num_buckets=1)
        return MCHManagedCollisionModule(rows, device, LRU_EvictionPolicy(), SORTED_INTERVAL)

    return ManagedCollisionCollection({x.name: module(x.num_embeddings) for x in tables}, tables)


@torch.no_grad()
def admit(config: Config, model: Any, batches: Iterable[StockBatch], device: torch.device) -> None:
    """Give the batches' ids their rows in a sharded model, with Shardline's initial values."""
    state = model.state_dict()
    for batch in batches:
        keys = batch.to(device).bags
        rows = model.module.remap(keys)
        for name, feature in config.features.items():
            table = config.tables[feature.table]
            (shard,) = state[f"bags.embedding_bags.{feature.table}.weight"].local_shards()
            arguments = table.init_scale, keys[name].values(), range(table.dim)
            initial = initial_rows(config.run.seed, feature.table, *arguments)
            shard.tensor[rows[name].values()] = initial
