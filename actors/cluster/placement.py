"""Decides how many workers a run gets, reserves their resources and starts them.

Resources are reserved as one Ray placement group, with a bundle for each actor. The bundle fixes
the actor's rank, its node and the GPUs that it sees.
"""

import os
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import pyarrow as pa
import ray
import torch
from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors.cluster import autoscaler, connection
from actors.cluster.gpu_nodes import (
    KEEP_VISIBLE,
    AssignedGpu,
    assigned_gpus,
    faulty_nodes,
    gpu_nodes,
    request_placement_group,
)
from trainer.core import network
from trainer.core.environment import ARROW, OPENMP, unless_set
from trainer.core.errors import RunError, UserError
from trainer.core.sections.cluster import ClusterConfig
from trainer.io.outage import trust_address
from trainer.runtime import gpus

RETRY_SECONDS = 3

Needs = dict[str, float]  # Ray resources, such as {"CPU": 1, "GPU": 0.5}


@dataclass(frozen=True)
class Bundle:
    """Where one actor runs: its bundle of the placement group, its rank and its GPUs."""

    rank: int
    index: int  # in the placement group
    node: str  # Ray's node id
    neighbours: int  # the number of actors on its node, itself included
    visible: tuple[str, ...] = ()  # the GPUs of all those actors, if they form a process group
    gpu: int = 0  # the index of its own GPU in `visible`
    network: dict[str, str] = field(default_factory=dict)  # the driver's NCCL and Gloo variables


@dataclass(frozen=True)
class Reservation:
    """A placement group that Ray has scheduled, with its bundles in rank order."""

    group: PlacementGroup
    needs: Needs  # of each actor
    bundles: list[Bundle]

    def start(self, kind: type, threads: dict[str, int], *arguments: Any) -> list[Any]:
        """Start `kind(bundle, *arguments)` as an actor in each bundle, and return the handles.

        `threads` gives the number of threads in each of the actor's concurrency groups.
        """
        actor = ray.remote(  # type: ignore[call-overload]
            num_cpus=self.needs["CPU"],
            num_gpus=self.needs.get("GPU", 0),
            concurrency_groups=threads,  # which Ray's annotations leave out
        )(kind)
        settings = network.settings(os.environ)
        return [
            actor.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(self.group, bundle.index),
                runtime_env={"env_vars": actor_environment(bundle)},
            ).remote(replace(bundle, network=settings), *arguments)
            for bundle in self.bundles
        ]


def actor_environment(bundle: Bundle) -> dict[str, str]:
    """Return what an actor's process must have in its environment before it imports torch."""
    found = unless_set(ARROW | OPENMP)
    if bundle.visible:
        found |= KEEP_VISIBLE | {"CUDA_VISIBLE_DEVICES": ",".join(bundle.visible)}
    return found


def set_up_process(node_id: str, neighbours: int, embedded: connection.Embedded | None) -> int:
    """Give an actor's process the user's home, and its share of the node's cores. Return that."""
    trust_address()  # the driver has already reached the object store
    if embedded:
        os.environ["HOME"] = str(embedded.user_home)
    node = next(node for node in ray.nodes() if node["NodeID"] == node_id)
    cores = min(int(node["Resources"]["CPU"]), len(os.sched_getaffinity(0)))
    share = max(cores // neighbours, 1)
    # Both libraries have sized their thread pools by Ray's OMP_NUM_THREADS=1.
    torch.set_num_threads(share)
    pa.set_cpu_count(share)
    return share


def resolve(config: ClusterConfig, usable: int) -> ClusterConfig:
    """Fill in the device and the number of workers, given the number of `usable` GPUs."""
    device = config.device
    if device == "auto":
        device = "cuda" if usable else "cpu"
    workers = config.workers or max(usable if device == "cuda" else 1, config.min_workers or 1)
    return config.model_copy(update={"device": device, "workers": workers})


def resolve_on_cluster(config: ClusterConfig, warn: Callable[[str], None]) -> ClusterConfig:
    """Fill in the device and the number of workers, for the cluster that has been joined."""
    resolved = resolve(config, usable_gpus(config, "cluster.device", warn))
    if resolved.device == "cpu":
        _grow(resolved, warn)
    return resolved


def usable_gpus(config: ClusterConfig, key: str, warn: Callable[[str], None]) -> int:
    """Count the usable GPUs, after an autoscaler has added what it can, and explain the others.

    `key` is the config key or flag for the device, which error messages name.
    """
    if config.device == "cpu":
        return 0
    if not connection.address(config):
        return usable_gpus_here(config, key, warn)
    _grow(config.model_copy(update={"device": "cuda"}), warn)
    nodes = gpu_nodes()
    addresses = defaultdict(list)
    for node in nodes:
        if node.faults:
            addresses[" ".join(node.faults)].append(node.address)
    faults = [f"On {', '.join(where)}: {fault}" for fault, where in addresses.items()]
    usable = sum(node.gpus for node in nodes if not node.faults)
    gpus.report_unusable(usable, faults, key if config.device == "cuda" else None, warn)
    return usable


def usable_gpus_here(config: ClusterConfig, key: str, warn: Callable[[str], None]) -> int:
    """Count this machine's usable GPUs as `usable_gpus` does, but without Ray."""
    if config.device == "cpu":
        return 0
    found = gpus.survey()
    gpus.report_unusable(
        len(found.usable), found.faults, key if config.device == "cuda" else None, warn
    )
    return len(found.usable)


def _grow(config: ClusterConfig, say: Callable[[str], None]) -> None:
    """Ask the autoscaler for nodes, if the cluster's free resources do not hold the workers."""
    # Without a number in the config, ask for one: nothing tells how far the cluster could grow.
    wanted = config.workers or config.min_workers or 1
    if connection.address(config) and _capacity(config, available_resources_per_node()) < wanted:
        minimum = config.min_workers or wanted
        autoscaler.grow(worker_needs(config), wanted, minimum, config.wait_seconds, say)


def worker_needs(config: ClusterConfig) -> Needs:
    return {"CPU": 1, "GPU": config.gpus_per_worker} if config.device == "cuda" else {"CPU": 1}


def bundles(
    node_of_bundle: Sequence[str], gpu_of_bundle: Sequence[AssignedGpu] = ()
) -> list[Bundle]:
    """Return the bundles by rank. A node's workers get consecutive ranks, as the planner assumes.

    They all see the same GPUs, their own and each other's, and ranks follow the GPUs' order. That
    is what NCCL gets from torchrun and Ray Train. It has crashed and hung where each process sees
    only its own GPU, and has mixed up results where the order is another.
    """
    counts = Counter(node_of_bundle)
    in_use = defaultdict(set)
    for node, assigned in zip(node_of_bundle, gpu_of_bundle, strict=False):
        in_use[node].add(assigned)

    def node_and_gpu(index: int) -> tuple[str, int]:
        node = node_of_bundle[index]
        gpu = sorted(in_use[node]).index(gpu_of_bundle[index]) if gpu_of_bundle else 0
        return node, gpu

    by_rank = []
    for rank, index in enumerate(sorted(range(len(node_of_bundle)), key=node_and_gpu)):
        node, gpu = node_and_gpu(index)
        visible = tuple(assigned.id for assigned in sorted(in_use[node]))
        by_rank.append(Bundle(rank, index, node, counts[node], visible, gpu))
    return by_rank


@contextmanager
def reserved(
    needs: Needs, count: int, seconds: float, as_peers: bool = True
) -> Iterator[Reservation | None]:
    """Yield a reservation for `count` actors, or None if Ray cannot place it within `seconds`.

    Leaving the block releases it, which kills its actors. With `as_peers`, the actors will form a
    process group and see each other's GPUs. Otherwise each sees only its own.
    """
    group = request_placement_group(needs, count, faulty_nodes(needs))
    try:
        yield _reservation(group, needs, as_peers) if group.wait(seconds) else None
    finally:
        ray.util.remove_placement_group(group)


def _reservation(group: PlacementGroup, needs: Needs, as_peers: bool) -> Reservation | None:
    """Describe a placed group. Return None if a node is lost, or has just joined and is faulty."""
    table = ray.util.placement_group_table(group)["bundles_to_node_id"]
    nodes = [table[index] for index in range(group.bundle_count)]
    if faulty_nodes(needs).intersection(nodes):
        return None
    assigned = assigned_gpus(group, needs["GPU"]) if as_peers and "GPU" in needs else []
    if assigned is None:
        return None
    return Reservation(group, needs, bundles(nodes, assigned))


@contextmanager
def reserve(config: ClusterConfig, recovering: bool) -> Iterator[Reservation]:
    """Reserve resources for all the training workers, or for fewer if that is allowed.

    Fewer are accepted if `cluster.min_workers` is set, or while `recovering` from a lost worker.
    """
    for workers, seconds in _attempts(config, recovering):
        with reserved(worker_needs(config), workers, seconds) as reservation:
            if reservation:
                yield reservation
                return
    if not recovering:
        raise UserError(_shortage_message(config))
    raise RunError(
        f"cluster.min_workers: for {config.timeout_seconds:g} s there has been no room for "
        f"{config.min_workers or 1}."
    )


def _attempts(config: ClusterConfig, recovering: bool) -> Iterator[tuple[int, float]]:
    """Yield numbers of workers to ask for in turn, each with how long to wait for them."""
    assert config.workers
    # Another job may be about to end, or an autoscaler to add nodes; an embedded cluster has all
    # that it ever will.
    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    if connection.address(config) or _capacity(config, alive) >= config.workers:
        yield config.workers, config.wait_seconds
    if not (recovering or config.min_workers):
        return
    # Ray may take a minute to give up on a node, and until then it can place nothing.
    deadline = time.monotonic() + (config.timeout_seconds if recovering else 0)
    while True:
        free = _capacity(config, available_resources_per_node())
        yield min(max(free, config.min_workers or 1), config.workers), RETRY_SECONDS
        if time.monotonic() >= deadline:
            return


def _capacity(config: ClusterConfig, resources: Mapping[str, Needs]) -> int:
    """Return how many workers the nodes hold, given the resources of each."""
    needs = worker_needs(config)
    workers = 0
    for node in resources.keys() - faulty_nodes(needs):
        has = resources[node]
        # A fractional need must be met from a single unit, such as one GPU.
        workers += min(int(has.get(kind, 0)) * int(1 / amount) for kind, amount in needs.items())
    return workers


def shortage(needs: Needs, who: str) -> str:
    """Describe, for an error message, what `who` needs and what the cluster has."""
    total = ray.cluster_resources()
    free = ray.available_resources()
    each = " and ".join(f"{amount:g} {kind}" for kind, amount in needs.items())
    has = " and ".join(
        f"{total.get(kind, 0):g} {kind} ({free.get(kind, 0):g} free)" for kind in needs
    )
    if faulty := faulty_nodes(needs):
        has += f", but the GPUs of {len(faulty)} of its nodes cannot be used"
    return f"no room for {who} of {each} each. The cluster has {has}."


def _shortage_message(config: ClusterConfig) -> str:
    key = "cluster.min_workers" if config.min_workers else "cluster.workers"
    remedy = f"Lower {key}"
    if config.device == "cuda":
        remedy += ", or set cluster.device=cpu"
    if connection.address(config):
        remedy += ". If the cluster is busy or growing, raise cluster.wait_seconds"
    workers = f"{config.min_workers or config.workers} workers"
    return f"{key}: {shortage(worker_needs(config), workers)} {remedy}."
