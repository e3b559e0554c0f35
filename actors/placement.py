"""How many workers a run gets, and where they go."""

import time
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup

from actors import cluster
from trainer.config import ClusterConfig
from trainer.errors import RunError, UserError

RETRY_SECONDS = 3


@dataclass(frozen=True)
class Seat:
    """One worker's place: a bundle of the placement group."""

    bundle: int
    node: str
    neighbours: int  # the workers on its node, itself included


def resolve(config: ClusterConfig, gpus: int) -> ClusterConfig:
    """Fill in the device and the number of workers, for a cluster with this many GPUs."""
    device = config.device
    if device == "auto":
        device = "cuda" if gpus else "cpu"
    workers = config.workers or max(gpus if device == "cuda" else 1, config.min_workers or 1)
    return config.model_copy(update={"device": device, "workers": workers})


def bundle(config: ClusterConfig) -> dict[str, float]:
    return {"CPU": 1, "GPU": config.gpus_per_worker} if config.device == "cuda" else {"CPU": 1}


def seats(node_of_bundle: Sequence[str]) -> list[Seat]:
    """Return the seats by rank. A node's workers get consecutive ranks, as the planner assumes."""
    counts = Counter(node_of_bundle)
    unordered = (Seat(index, node, counts[node]) for index, node in enumerate(node_of_bundle))
    return sorted(unordered, key=lambda seat: seat.node)


@contextmanager
def reserve(config: ClusterConfig, recovering: bool) -> Iterator[tuple[PlacementGroup, list[Seat]]]:
    """Reserve room for the workers that can be had. Ray itself would wait for it forever."""
    for workers, seconds in _offers(config, recovering):
        group = ray.util.placement_group([bundle(config)] * workers, strategy="PACK")
        try:
            if group.wait(seconds):
                nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
                yield group, seats([nodes[index] for index in range(workers)])
                return
        finally:
            ray.util.remove_placement_group(group)
    if not recovering:
        raise UserError(_no_room(config))
    raise RunError(
        f"cluster.min_workers: for {config.timeout_seconds:g} s there has been no room for "
        f"{config.min_workers or 1}."
    )


def _offers(config: ClusterConfig, recovering: bool) -> Iterator[tuple[int, float]]:
    """Yield numbers of workers to ask for in turn, each with how long to wait for them."""
    assert config.workers
    # Another job may be about to end, or an autoscaler to add nodes; an embedded cluster has all
    # that it ever will.
    alive = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    if cluster.address(config) or _room(config, alive) >= config.workers:
        yield config.workers, config.wait_seconds
    if not (recovering or config.min_workers):
        return
    # Ray may take a minute to give up on a node, and until then it can place nothing.
    deadline = time.monotonic() + (config.timeout_seconds if recovering else 0)
    while True:
        free = _room(config, available_resources_per_node().values())
        yield min(max(free, config.min_workers or 1), config.workers), RETRY_SECONDS
        if time.monotonic() >= deadline:
            return


def _room(config: ClusterConfig, nodes: Iterable[dict[str, float]]) -> int:
    """Return how many workers nodes with these resources hold."""
    needs = bundle(config).items()
    return sum(min(int(node.get(k, 0)) * int(1 / need) for k, need in needs) for node in nodes)


def _no_room(config: ClusterConfig) -> str:
    total, free = ray.cluster_resources(), ray.available_resources()
    needs = bundle(config)
    each = " and ".join(f"{amount:g} {kind}" for kind, amount in needs.items())
    has = " and ".join(f"{total.get(k, 0):g} {k} ({free.get(k, 0):g} free)" for k in needs)
    key = "cluster.min_workers" if config.min_workers else "cluster.workers"
    remedy = f"Lower {key}"
    if config.device == "cuda":
        remedy += ", or set cluster.device=cpu"
    if cluster.address(config):
        remedy += ". If the cluster is busy or growing, raise cluster.wait_seconds"
    return (
        f"{key}: no room for {config.min_workers or config.workers} workers of {each} each. "
        f"The cluster has {has}. {remedy}."
    )
