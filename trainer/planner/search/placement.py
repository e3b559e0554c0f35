"""Gives shards to workers greedily: the largest first, each to the least busy one that has room."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from trainer.planner.search.options import Option


@dataclass(frozen=True)
class Capacity:
    """What the workers can take. Each array is [workers]."""

    node_size: int
    device_bytes: np.ndarray
    host_bytes: np.ndarray  # an even share of what its node has left for the tiers
    busy_seconds: np.ndarray  # with tables that are placed already


def place(options: Sequence[Option], capacity: Capacity) -> list[np.ndarray] | None:
    """Return the worker of each place of each option, or None if they do not fit."""
    everywhere = [option for option in options if option.is_everywhere]
    device_bytes = capacity.device_bytes - sum(option.device_bytes for option in everywhere)
    device_bytes -= sum(option.shared_bytes for option in options)
    if device_bytes.min() < 0:
        return None
    # Whether those fit in RAM is for `tiering` and `cache_sizing` to say, with their remedies.
    host_bytes = (capacity.host_bytes - sum(option.host_bytes for option in everywhere)).clip(0)
    left = Capacity(capacity.node_size, device_bytes, host_bytes, capacity.busy_seconds)
    unplaced = [option for option in options if not option.is_everywhere]
    # The slowest first balances the time best, and the largest first packs memory best.
    sizes: list[Callable[[Option], tuple[float, ...]]] = [
        lambda x: (x.cut.places * x.own_seconds,),
        lambda x: (x.cut.places * x.device_bytes, x.cut.places * x.host_bytes),
    ]
    for size in sizes:
        placed = _place_in_order(sorted(unplaced, key=size, reverse=True), left)
        if placed is not None:
            return [placed.get(option, np.arange(len(device_bytes))) for option in options]
    return None


def _place_in_order(
    options: Sequence[Option], capacity: Capacity
) -> dict[Option, np.ndarray] | None:
    device_bytes = capacity.device_bytes.copy()
    host_bytes = capacity.host_bytes.copy()
    busy = capacity.busy_seconds.astype(float)
    # A choice is a row of workers: one worker, or all of a node. The first of equals is taken, so
    # lone workers are listed by local rank, which spreads their tables over the nodes' RAM.
    nodes = np.arange(len(busy)).reshape(-1, capacity.node_size)
    lone_workers = nodes.T.reshape(-1, 1)
    placed = {}
    for option in options:
        choices = nodes if option.cut.sharding == "table_row_wise" else lone_workers
        chosen = []
        for _ in range(option.cut.places // choices.shape[1]):
            has_room = (device_bytes >= option.device_bytes) & (host_bytes >= option.host_bytes)
            load = np.where(has_room, busy, np.inf)[choices].sum(1)
            if load.min() == np.inf:
                return None
            workers = choices[load.argmin()]
            device_bytes[workers] -= option.device_bytes
            host_bytes[workers] -= option.host_bytes
            busy[workers] += option.own_seconds
            chosen.append(workers)
        placed[option] = np.concatenate(chosen)
    return placed
