"""How many workers a run gets, and where they go."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import ray
from ray.util.placement_group import PlacementGroup

from actors import cluster
from trainer.config import ClusterConfig
from trainer.errors import UserError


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
    workers = config.workers or (max(gpus, 1) if device == "cuda" else 1)
    return config.model_copy(update={"device": device, "workers": workers})


def bundle(config: ClusterConfig) -> dict[str, float]:
    return {"CPU": 1, "GPU": config.gpus_per_worker} if config.device == "cuda" else {"CPU": 1}


def seats(node_of_bundle: Sequence[str]) -> list[Seat]:
    """Return the seats by rank. A node's workers get consecutive ranks, as the planner assumes."""
    counts = Counter(node_of_bundle)
    unordered = (Seat(index, node, counts[node]) for index, node in enumerate(node_of_bundle))
    return sorted(unordered, key=lambda seat: seat.node)


@contextmanager
def reserve(config: ClusterConfig) -> Iterator[tuple[PlacementGroup, list[Seat]]]:
    """Reserve room for all workers or none. Ray itself would wait for it forever."""
    assert config.workers
    group = ray.util.placement_group([bundle(config)] * config.workers, strategy="PACK")
    try:
        # Another job may be about to end, or an autoscaler to add nodes; an embedded cluster
        # has all that it ever will.
        hopeless = not cluster.address(config) and _room(config) < config.workers
        if hopeless or not ray.wait([group.ready()], timeout=config.wait_seconds)[0]:
            raise UserError(_no_room(config))
        nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        yield group, seats([nodes[index] for index in range(config.workers)])
    finally:
        ray.util.remove_placement_group(group)


def _room(config: ClusterConfig) -> int:
    """Return how many workers the cluster could hold if it ran nothing else."""
    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    needs = bundle(config).items()
    return sum(min(int(node.get(k, 0)) * int(1 / need) for k, need in needs) for node in nodes)


def _no_room(config: ClusterConfig) -> str:
    total, free = ray.cluster_resources(), ray.available_resources()
    needs = bundle(config)
    each = " and ".join(f"{amount:g} {kind}" for kind, amount in needs.items())
    has = " and ".join(f"{total.get(k, 0):g} {k} ({free.get(k, 0):g} free)" for k in needs)
    remedy = "Lower cluster.workers"
    if config.device == "cuda":
        remedy += ", or set cluster.device=cpu"
    if cluster.address(config):
        remedy += ". If the cluster is busy or growing, raise cluster.wait_seconds"
    return (
        f"cluster.workers: no room for {config.workers} workers of {each} each. "
        f"The cluster has {has}. {remedy}."
    )
