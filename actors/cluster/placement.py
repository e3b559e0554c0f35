"""How many workers a run gets, and where they go."""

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
from actors.cluster.gpu_nodes import KEEP_VISIBLE, Slot, ask_for, gpu_nodes, slots, unfit_nodes
from trainer.config import ClusterConfig
from trainer.core import network
from trainer.core.errors import RunError, UserError
from trainer.io.outage import trust_address
from trainer.runtime import gpus

RETRY_SECONDS = 3

Needs = dict[str, float]


@dataclass(frozen=True)
class Bundle:
    """One actor's place: a bundle of the placement group."""

    rank: int
    index: int  # in the placement group
    node: str
    neighbours: int  # the actors on its node, itself included
    visible: tuple[str, ...] = ()  # the GPUs of all of those, if they exchange with each other
    gpu: int = 0  # which of them is its own
    network: dict[str, str] = field(default_factory=dict)  # the driver's settings of NCCL and Gloo


@dataclass(frozen=True)
class Reservation:
    """A placement group that Ray has found room for."""

    group: PlacementGroup
    needs: Needs  # of each actor
    bundles: list[Bundle]

    def start(self, kind: type, threads: dict[str, int], *arguments: Any) -> list[Any]:
        """Start an actor in each bundle, which gets that bundle and then the `arguments`."""
        actor = ray.remote(  # type: ignore[call-overload]
            num_cpus=self.needs["CPU"],
            num_gpus=self.needs.get("GPU", 0),
            concurrency_groups=threads,  # which Ray's annotations leave out
        )(kind)
        settings = network.settings(os.environ)
        return [
            actor.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(self.group, bundle.index),
                runtime_env={"env_vars": variables(bundle)},
            ).remote(replace(bundle, network=settings), *arguments)
            for bundle in self.bundles
        ]


def variables(bundle: Bundle) -> dict[str, str]:
    """Return what an actor's process must have in its environment before it imports torch."""
    # Threads that spin while they wait can make a busy machine twenty times slower, and even a
    # bounded spin nine times.
    found = {"OMP_WAIT_POLICY": os.environ.get("OMP_WAIT_POLICY") or "PASSIVE"}
    if bundle.visible:
        found |= KEEP_VISIBLE | {"CUDA_VISIBLE_DEVICES": ",".join(bundle.visible)}
    return found


def set_up_process(bundle: Bundle, embedded: connection.Embedded | None) -> None:
    """Give an actor's process the user's home, and its share of the node's cores."""
    trust_address()  # the driver has been there
    if embedded:
        os.environ["HOME"] = str(embedded.user_home)
    node = next(node for node in ray.nodes() if node["NodeID"] == bundle.node)
    cores = min(int(node["Resources"]["CPU"]), len(os.sched_getaffinity(0)))
    # Both libraries have gone by Ray's OMP_NUM_THREADS=1.
    torch.set_num_threads(share := max(cores // bundle.neighbours, 1))
    pa.set_cpu_count(share)


def resolve(config: ClusterConfig, usable: int) -> ClusterConfig:
    """Fill in the device and the number of workers, for a cluster with so many usable GPUs."""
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
    """Count the GPUs, once an autoscaler has added those that it can, and explain any others.

    `key` is what the user knows the device by.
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
    gpus.explain(usable, faults, key if config.device == "cuda" else None, warn)
    return usable


def usable_gpus_here(config: ClusterConfig, key: str, warn: Callable[[str], None]) -> int:
    """As `usable_gpus`, for this machine, and with no need of Ray."""
    if config.device == "cpu":
        return 0
    found = gpus.survey()
    gpus.explain(len(found.usable), found.faults, key if config.device == "cuda" else None, warn)
    return len(found.usable)


def _grow(config: ClusterConfig, say: Callable[[str], None]) -> None:
    """With no number of workers, ask for one: nothing tells how far the cluster could grow."""
    most = config.workers or config.min_workers or 1
    if connection.address(config) and _room(config, available_resources_per_node()) < most:
        autoscaler.grow(
            worker_needs(config), most, config.min_workers or most, config.wait_seconds, say
        )


def worker_needs(config: ClusterConfig) -> Needs:
    return {"CPU": 1, "GPU": config.gpus_per_worker} if config.device == "cuda" else {"CPU": 1}


def bundles(node_of_bundle: Sequence[str], gpu_of_bundle: Sequence[Slot] = ()) -> list[Bundle]:
    """Return the bundles by rank. A node's workers get consecutive ranks, as the planner assumes.

    They all see the same GPUs, their own and each other's, and ranks follow the GPUs' order. That
    is what NCCL gets from torchrun and Ray Train. It has crashed and hung where each process sees
    only its own GPU, and has mixed up results where the order is another.
    """
    counts = Counter(node_of_bundle)
    in_use = defaultdict(set)
    for node, slot in zip(node_of_bundle, gpu_of_bundle, strict=False):
        in_use[node].add(slot)

    def place(index: int) -> tuple[str, int]:
        node = node_of_bundle[index]
        return node, sorted(in_use[node]).index(gpu_of_bundle[index]) if gpu_of_bundle else 0

    found = []
    for rank, index in enumerate(sorted(range(len(node_of_bundle)), key=place)):
        node, gpu = place(index)
        visible = tuple(slot.id for slot in sorted(in_use[node]))
        found.append(Bundle(rank, index, node, counts[node], visible, gpu))
    return found


@contextmanager
def reserved(
    needs: Needs, count: int, seconds: float, as_peers: bool = True
) -> Iterator[Reservation | None]:
    """Yield room for so many actors, or None. Ray itself would wait for it forever.

    Giving it up ends them. Actors that are not peers in a process group see only their own GPUs.
    """
    group = ask_for(needs, count, unfit_nodes(needs))
    try:
        yield _reservation(group, needs, as_peers) if group.wait(seconds) else None
    finally:
        ray.util.remove_placement_group(group)


def _reservation(group: PlacementGroup, needs: Needs, as_peers: bool) -> Reservation | None:
    """None: one of its nodes is lost, or has only just joined and is unfit."""
    table = ray.util.placement_group_table(group)["bundles_to_node_id"]
    nodes = [table[index] for index in range(group.bundle_count)]
    if unfit_nodes(needs).intersection(nodes):
        return None
    of_bundle = slots(group, needs["GPU"]) if as_peers and "GPU" in needs else []
    return None if of_bundle is None else Reservation(group, needs, bundles(nodes, of_bundle))


@contextmanager
def reserve(config: ClusterConfig, recovering: bool) -> Iterator[Reservation]:
    """Reserve room for the workers that can be had."""
    for workers, seconds in _offers(config, recovering):
        with reserved(worker_needs(config), workers, seconds) as reservation:
            if reservation:
                yield reservation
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
    alive = {node["NodeID"]: node["Resources"] for node in ray.nodes() if node["Alive"]}
    if connection.address(config) or _room(config, alive) >= config.workers:
        yield config.workers, config.wait_seconds
    if not (recovering or config.min_workers):
        return
    # Ray may take a minute to give up on a node, and until then it can place nothing.
    deadline = time.monotonic() + (config.timeout_seconds if recovering else 0)
    while True:
        free = _room(config, available_resources_per_node())
        yield min(max(free, config.min_workers or 1), config.workers), RETRY_SECONDS
        if time.monotonic() >= deadline:
            return


def _room(config: ClusterConfig, resources: Mapping[str, Needs]) -> int:
    """Return how many workers the nodes hold, given the resources of each."""
    needs = worker_needs(config)
    fit = (resources[node] for node in resources.keys() - unfit_nodes(needs))
    return sum(min(int(has.get(k, 0)) * int(1 / n) for k, n in needs.items()) for has in fit)


def shortage(needs: Needs, who: str) -> str:
    total = ray.cluster_resources()
    free = ray.available_resources()
    each = " and ".join(f"{amount:g} {kind}" for kind, amount in needs.items())
    has = " and ".join(f"{total.get(k, 0):g} {k} ({free.get(k, 0):g} free)" for k in needs)
    if unfit := unfit_nodes(needs):
        has += f", but the GPUs of {len(unfit)} of its nodes cannot be used"
    return f"no room for {who} of {each} each. The cluster has {has}."


def _no_room(config: ClusterConfig) -> str:
    key = "cluster.min_workers" if config.min_workers else "cluster.workers"
    remedy = f"Lower {key}"
    if config.device == "cuda":
        remedy += ", or set cluster.device=cpu"
    if connection.address(config):
        remedy += ". If the cluster is busy or growing, raise cluster.wait_seconds"
    workers = f"{config.min_workers or config.workers} workers"
    return f"{key}: {shortage(worker_needs(config), workers)} {remedy}."
