"""Which shard of a keyed table holds which ids.

A shard's `rows` are a range of the keys' hashes, as if the table were hashed into `HASHES` rows. In
a batch, row n of the shard's store is the id `rows.start + n`. Checkpoints record such ranges, so
`HASHES` can never change.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor

from trainer.core.hashing import hash_rows
from trainer.embeddings.plan import Plan, Shard
from trainer.ops.initializer import id_hashes

HASHES = 2**44


def hashes_of(keys: Tensor) -> Tensor:
    return id_hashes(keys).bitwise_and_(HASHES - 1)


def is_held(shard: Shard, keys: np.ndarray) -> np.ndarray:
    """Return a mask [keys] of those that belong to a shard."""
    hashes = hash_rows(keys, HASHES)
    return (hashes >= shard.rows.start) & (hashes < shard.rows.stop)


def by_shard(numbers: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each number of a shard that occurs, with the indices at which it does."""
    counts = np.bincount(numbers)
    order = numbers.astype(np.min_scalar_type(len(counts))).argsort(kind="stable")  # by radix
    present = np.flatnonzero(counts)
    return zip(present.tolist(), np.split(order, counts[present].cumsum()), strict=False)


def with_hash_ranges(plan: Plan) -> Plan:
    """Return the plan with hashes in place of the rows that the planner has made room for."""
    replaced = {}
    for name in plan.keyed:
        shards = plan.tables[name].shards
        size = -(-HASHES // len(shards))
        for n, shard in enumerate(shards):
            replaced[shard] = replace(shard, rows=range(HASHES)[n * size : (n + 1) * size])

    def updated(shards: tuple[Shard, ...]) -> tuple[Shard, ...]:
        return tuple(replaced.get(shard, shard) for shard in shards)

    tables = {name: replace(x, shards=updated(x.shards)) for name, x in plan.tables.items()}
    caches = tuple(replace(cache, shards=updated(cache.shards)) for cache in plan.caches)
    return replace(plan, tables=tables, caches=caches)
