"""Decides when a keyed table evicts, and which ids: by the global batch and step alone."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from trainer.core.schema import TableConfig
from trainer.embeddings.keyed.vocabulary import MAX_KEY, Entries, Horizon, Vocabulary
from trainer.runtime.comm import Communicator

COUNT_STEPS = 10_000  # that a count lasts in a table without `ttl_steps`
# An eviction passes over all ids, so there are only this many in `ttl_steps`, or in as many samples
# as `max_rows`.
EVICTIONS = 16
NEVER = 2**31 - 1
PROBES = 256  # values that one all-reduce of a search tries


def eviction_interval(table: TableConfig, batch_size: int) -> int:
    """Return n such that the table evicts after every nth step."""
    steps = table.ttl_steps or COUNT_STEPS
    if table.max_rows:
        steps = min(steps, table.max_rows // batch_size)
    return max(steps // EVICTIONS, 1)


def next_horizon(
    table: TableConfig,
    horizon: Horizon,
    step: int,
    vocabulary: Vocabulary | None,
    comm: Communicator,
) -> Horizon:
    """Return the horizon after `step`. All workers call this, with their shard's ids if any."""
    limits = [(horizon.step, horizon.key)]
    if table.ttl_steps:
        limits.append((step - table.ttl_steps, MAX_KEY))
    if table.max_rows:
        (rows,) = _summed(np.array([vocabulary.rows if vocabulary else 0]), comm)
        if rows > table.max_rows:
            limits.append(_nth_oldest(int(rows) - table.max_rows, vocabulary, comm))
    count_step = horizon.count_step
    if not table.ttl_steps:
        count_step = max(count_step, step - COUNT_STEPS)
    return Horizon(*max(limits), count_step)


def _nth_oldest(n: int, vocabulary: Vocabulary | None, comm: Communicator) -> tuple[int, int]:
    """Return the nth least pair of a last step and a key, among all shards' ids with rows."""

    def counter(pick: Callable[[Entries], Tensor]) -> Callable[[list[int]], np.ndarray]:
        """Return what counts, over all workers, the picked values up to each of some limits."""
        parts = list(map(pick, vocabulary.blocks())) if vocabulary else []
        values = _sorted(torch.cat(parts or [torch.zeros(0, dtype=torch.int64)]))

        def count(limits: list[int]) -> np.ndarray:
            found = torch.searchsorted(values, values.new_tensor(limits), right=True)
            return _summed(found.cpu().numpy(), comm)

        return count

    # Giving the other buckets an age that no step reaches is faster than leaving them out.
    ages = counter(lambda x: torch.where(x.values > 0, x.last_seen, NEVER))
    step = _least_reaching(n, ages, 0, NEVER - 1)
    (older,) = ages([step - 1])
    keys = counter(lambda x: x.keys[(x.last_seen == step) & (x.values > 0)])
    return step, _least_reaching(n - int(older), keys, -MAX_KEY - 1, MAX_KEY)


def _sorted(values: Tensor) -> Tensor:
    """On a CPU, numpy sorts many times as fast as torch, and in place."""
    if not values.is_cpu:
        return values.sort().values
    values.numpy().sort()
    return values


def _least_reaching(n: int, count: Callable[[list[int]], np.ndarray], low: int, high: int) -> int:
    """Return the least limit from `low` to `high` whose `count` is at least n."""
    while low < high:
        stride = -(-(high - low + 1) // PROBES)
        limits = [*range(low + stride - 1, high, stride), high]
        high = limits[int(count(limits).searchsorted(n))]
        low = max(low, high - stride + 1)
    return low


def _summed(counts: np.ndarray, comm: Communicator) -> np.ndarray:
    if comm.size == 1:
        return counts
    total = torch.from_numpy(counts).to(comm.device)
    comm.all_reduce(total)
    return total.cpu().numpy()
