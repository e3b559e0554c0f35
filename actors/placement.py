"""How many workers a run gets, and where they go."""

import os
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import pyarrow as pa
import ray
import torch
from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors import cluster
from trainer.config import ClusterConfig
from trainer.errors import RunError, UserError

RETRY_SECONDS = 3

Needs = dict[str, float]


@dataclass(frozen=True)
class Seat:
    """One actor's place: a bundle of the placement group."""

    rank: int
    bundle: int
    node: str
    neighbours: int  # the actors on its node, itself included


@dataclass(frozen=True)
class Room:
    group: PlacementGroup
    needs: Needs  # of each actor
    seats: list[Seat]

    def start(self, kind: type, threads: dict[str, int], *arguments: Any) -> list[Any]:
        """Start an actor on each seat, which gets that seat and then the `arguments`."""
        actor = ray.remote(  # type: ignore[call-overload]
            num_cpus=self.needs["CPU"],
            num_gpus=self.needs.get("GPU", 0),
            runtime_env={"env_vars": variables()},
            concurrency_groups=threads,  # which Ray's annotations leave out
        )(kind)
        return [
            actor.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(self.group, seat.bundle)
            ).remote(seat, *arguments)
            for seat in self.seats
        ]


def variables() -> dict[str, str]:
    """Threads that spin while they wait can make a busy machine twenty times slower."""
    return {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY") or "PASSIVE"}


def take_seat(seat: Seat, embedded: cluster.Embedded | None) -> None:
    """Give an actor's process the user's home, and its share of the node's cores."""
    if embedded:
        os.environ["HOME"] = str(embedded.user_home)
    node = next(node for node in ray.nodes() if node["NodeID"] == seat.node)
    cores = min(int(node["Resources"]["CPU"]), len(os.sched_getaffinity(0)))
    # Both libraries have gone by Ray's OMP_NUM_THREADS=1.
    torch.set_num_threads(share := max(cores // seat.neighbours, 1))
    pa.set_cpu_count(share)


def resolve(config: ClusterConfig, gpus: int) -> ClusterConfig:
    """Fill in the device and the number of workers, for a cluster with this many GPUs."""
    device = config.device
    if device == "auto":
        device = "cuda" if gpus else "cpu"
    workers = config.workers or max(gpus if device == "cuda" else 1, config.min_workers or 1)
    return config.model_copy(update={"device": device, "workers": workers})


def resolve_on_cluster(config: ClusterConfig, warn: Callable[[str], None]) -> ClusterConfig:
    """Fill in the device and the number of workers, for the cluster that has been joined."""
    return resolve(config, cluster.gpus())


def bundle(config: ClusterConfig) -> Needs:
    return {"CPU": 1, "GPU": config.gpus_per_worker} if config.device == "cuda" else {"CPU": 1}


def seats(node_of_bundle: Sequence[str]) -> list[Seat]:
    """Return the seats by rank. A node's workers get consecutive ranks, as the planner assumes."""
    counts = Counter(node_of_bundle)
    by_node = sorted(enumerate(node_of_bundle), key=lambda pair: pair[1])
    return [Seat(rank, index, node, counts[node]) for rank, (index, node) in enumerate(by_node)]


@contextmanager
def reserved(needs: Needs, count: int, seconds: float) -> Iterator[Room | None]:
    """Yield room for so many actors, or None. Ray itself would wait for it forever.

    Giving it up ends them.
    """
    group = ray.util.placement_group([needs] * count, strategy="PACK")
    try:
        if not group.wait(seconds):
            yield None
            return
        nodes = ray.util.placement_group_table(group)["bundles_to_node_id"]
        yield Room(group, needs, seats([nodes[index] for index in range(count)]))
    finally:
        ray.util.remove_placement_group(group)


@contextmanager
def reserve(config: ClusterConfig, recovering: bool) -> Iterator[Room]:
    """Reserve room for the workers that can be had."""
    for workers, seconds in _offers(config, recovering):
        with reserved(bundle(config), workers, seconds) as room:
            if room:
                yield room
                return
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


def shortage(needs: Needs, who: str) -> str:
    total, free = ray.cluster_resources(), ray.available_resources()
    each = " and ".join(f"{amount:g} {kind}" for kind, amount in needs.items())
    has = " and ".join(f"{total.get(k, 0):g} {k} ({free.get(k, 0):g} free)" for k in needs)
    return f"no room for {who} of {each} each. The cluster has {has}."


def _no_room(config: ClusterConfig) -> str:
    key = "cluster.min_workers" if config.min_workers else "cluster.workers"
    remedy = f"Lower {key}"
    if config.device == "cuda":
        remedy += ", or set cluster.device=cpu"
    if cluster.address(config):
        remedy += ". If the cluster is busy or growing, raise cluster.wait_seconds"
    workers = f"{config.min_workers or config.workers} workers"
    return f"{key}: {shortage(bundle(config), workers)} {remedy}."
