"""Gives shards to workers with TorchRec's partitioner, by Shardline's own costs and sizes.

It takes the largest shards first, and gives each to the least busy worker or node that has room.
No other module of the trainer imports TorchRec.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

import trainer.ops.fbgemm  # noqa: F401

# isort: split
from torchrec.distributed.planner import types as torchrec
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner, SortBy

from trainer.planner.search.options import Option

# The partitioner wants a module and a tensor for each table, but does not look at them.
_NO_MODULE = "tables", torch.nn.Module()
_NO_TENSOR = torch.empty(0)


@dataclass(frozen=True)
class Capacity:
    """What the workers can take. Each array is [workers]."""

    node_size: int
    device_bytes: np.ndarray
    host_bytes: np.ndarray  # an even share of what its node has left for the tiers
    busy_seconds: np.ndarray  # with tables that are placed already


def place(options: Sequence[Option], capacity: Capacity) -> list[np.ndarray] | None:
    """Return the worker of each place of each option, or None if they do not fit."""
    workers = np.arange(len(capacity.device_bytes))
    everywhere = [option for option in options if option.is_everywhere]
    device_bytes = capacity.device_bytes - sum(option.device_bytes for option in everywhere)
    device_bytes -= sum(option.shared_bytes for option in options)
    if device_bytes.min() < 0:
        return None
    # Whether those fit in RAM is for `tiering` and `cache_sizing` to say, with their remedies.
    host_bytes = (capacity.host_bytes - sum(option.host_bytes for option in everywhere)).clip(0)
    topology = torchrec.Topology(len(workers), "cuda", local_world_size=capacity.node_size)
    for worker, device in enumerate(topology.devices):
        device.storage = torchrec.Storage(int(device_bytes[worker]), int(host_bytes[worker]))
        device.perf = _perf(float(capacity.busy_seconds[worker]))

    proposal = {option: _for_torchrec(option) for option in options if not option.is_everywhere}
    # The slowest first balances the time best, and the largest first packs memory best.
    for order in (SortBy.PERF, SortBy.STORAGE):
        try:
            GreedyPerfPartitioner(order).partition([*proposal.values()], topology)
        except torchrec.PlannerError:
            continue
        placed = {option: [s.rank for s in theirs.shards] for option, theirs in proposal.items()}
        return [np.asarray(placed.get(option, workers)) for option in options]
    return None


def _for_torchrec(option: Option) -> torchrec.ShardingOption:
    cut = option.cut
    storage = torchrec.Storage(option.device_bytes, option.host_bytes)
    perf = _perf(option.own_seconds)
    return torchrec.ShardingOption(
        name=cut.name,
        tensor=_NO_TENSOR,
        module=_NO_MODULE,
        input_lengths=[],
        batch_size=0,
        sharding_type=cut.sharding,
        partition_by="host" if cut.sharding == "table_row_wise" else "device",
        compute_kernel="fused",
        shards=[torchrec.Shard([], [], storage, perf) for _ in range(cut.places)],
        is_pooled=True,
    )


def _perf(seconds: float) -> torchrec.Perf:
    """The partitioner goes by the total alone."""
    return torchrec.Perf(fwd_compute=seconds, fwd_comms=0, bwd_compute=0, bwd_comms=0)
