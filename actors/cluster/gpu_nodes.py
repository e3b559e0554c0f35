"""Finds which of a cluster's nodes have usable GPUs, and which GPU Ray has given each bundle.

The Ray tasks here are nested functions, which Ray pickles by value. A module-level function would
make the task's process import `actors`, and with it torch. Even so, each takes seconds to start,
and an embedded cluster does without them.
"""

import os
from dataclasses import dataclass
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import (
    NodeAffinitySchedulingStrategy,
    PlacementGroupSchedulingStrategy,
)

from actors.cluster.connection import EMBEDDED_LABEL
from trainer.core.errors import UserError
from trainer.runtime import gpus

TASK_TIMEOUT_SECONDS = gpus.QUERY_SECONDS + 30
# With this, Ray leaves a process's CUDA_VISIBLE_DEVICES as it finds it.
KEEP_VISIBLE = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}

_surveys: dict[str, gpus.Survey] = {}  # cached by node id, as Ray never reuses one


@dataclass(frozen=True)
class GpuNode:
    """A live node that offers GPUs. No GPU actor is placed on one that has any fault."""

    id: str
    address: str
    gpus: int
    faults: tuple[str, ...]


@dataclass(frozen=True, order=True)
class AssignedGpu:
    """The GPU that Ray has assigned to a bundle. These sort in the order of the node's GPUs."""

    position: int  # among those that the node offers
    id: str  # as CUDA_VISIBLE_DEVICES takes it: a number or a UUID


def gpu_nodes() -> list[GpuNode]:
    """Return a joined cluster's live nodes that offer GPUs, each with its faults.

    Ray chooses among a node's GPUs by itself, so one unusable GPU rules out the whole node.
    """
    if _is_embedded():
        return []
    nodes = {
        node["NodeID"]: node
        for node in ray.nodes()
        if node["Alive"] and node["Resources"].get("GPU")
    }
    unanswered = _survey_nodes([node_id for node_id in nodes if node_id not in _surveys])
    found = []
    for node_id, node in nodes.items():
        survey = unanswered.get(node_id) or _surveys[node_id]
        faults = survey.faults
        if not (faults or survey.usable):
            faults = ("Ray counts GPUs there, but CUDA finds none.",)
        elif faults and survey.usable:
            faults += ("To use its other GPUs, list them in CUDA_VISIBLE_DEVICES for `ray start`.",)
        count = int(node["Resources"]["GPU"])
        found.append(GpuNode(node_id, node["NodeManagerAddress"], count, faults))
    return found


def _is_embedded() -> bool:
    return any(EMBEDDED_LABEL in node["Labels"] for node in ray.nodes())


def _survey_nodes(nodes: list[str]) -> dict[str, gpus.Survey]:
    """Check the GPUs of each node, and cache the answers.

    Return a survey with a fault for each node that gave no answer. Those are not cached, so the
    node is asked again next time.
    """

    @ray.remote(num_cpus=0, max_calls=1, max_retries=0)
    def survey() -> gpus.Survey:
        return gpus.survey()

    calls = {
        node: survey.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
        ).remote()
        for node in nodes
    }
    ray.wait(list(calls.values()), num_returns=len(calls), timeout=TASK_TIMEOUT_SECONDS)
    unanswered = {}
    for node, call in calls.items():
        try:
            _surveys[node] = ray.get(call, timeout=0)
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            unanswered[node] = gpus.Survey(faults=(f"Its GPUs cannot be checked: {cause:.300}",))
    return unanswered


def faulty_nodes(needs: dict[str, float]) -> set[str]:
    """Return the nodes on which an actor with these needs could not work."""
    return {node.id for node in gpu_nodes() if node.faults} if "GPU" in needs else set()


def request_placement_group(
    needs: dict[str, float], count: int, excluded: set[str]
) -> PlacementGroup:
    """Request `count` bundles of `needs`, packed on few nodes, and on none of the `excluded`."""
    selector = {"ray.io/node-id": f"!in({','.join(sorted(excluded))})"}
    selectors: Any = [selector] * count if excluded else None
    return ray.util.placement_group([needs] * count, "PACK", bundle_label_selector=selectors)


def assigned_gpus(group: PlacementGroup, share: float) -> list[AssignedGpu] | None:
    """Return the GPU of each bundle, or None if a node is lost meanwhile.

    `share` is the fraction of a GPU in each bundle. A task asks ahead of the actors, which would
    learn it too late: importing FBGEMM fixes which GPUs a process sees.
    """
    if _is_embedded() and (assigned := _all_gpus_here(group.bundle_count, share)):
        return assigned

    @ray.remote(num_cpus=0, num_gpus=share, max_retries=0, runtime_env={"env_vars": KEEP_VISIBLE})
    def find_gpu() -> tuple[int, str, str | None]:
        # A plain tuple, as returning an `AssignedGpu` would import this module.
        (own,) = map(str, ray.get_gpu_ids())
        offered = os.environ.get("CUDA_VISIBLE_DEVICES")
        position = offered.split(",").index(own) if offered else int(own)
        missing = gpus.missing_build_tool()
        return position, own, missing and f"on {ray.util.get_node_ip_address()}, {missing}"

    calls = [
        find_gpu.options(
            scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle)
        ).remote()
        for bundle in range(group.bundle_count)
    ]
    try:
        answers = ray.get(calls, timeout=TASK_TIMEOUT_SECONDS)
    except ray.exceptions.RayTaskError:
        raise
    except RayError:
        return None
    for _, _, missing in answers:
        _refuse_if(missing)
    return [AssignedGpu(position, own) for position, own, _ in answers]


def _all_gpus_here(bundles: int, share: float) -> list[AssignedGpu] | None:
    """Deal this machine's GPUs out to the bundles, unless they leave Ray some to choose from."""
    survey = gpus.survey()
    usable = survey.usable
    each = int(1 / share)
    if len(usable) > 1 and bundles != each * len(usable):
        return None
    _refuse_if(gpus.missing_build_tool())
    offered = os.environ.get("CUDA_VISIBLE_DEVICES")
    ids = offered.split(",") if offered else [str(gpu.index) for gpu in usable]
    if survey.faults:  # as Ray was told
        ids = [gpu.uuid for gpu in usable]
    return [AssignedGpu(n // each, ids[n // each]) for n in range(bundles)]


def _refuse_if(missing_tool: str | None) -> None:
    if missing_tool:
        raise UserError(f"cluster.device: {missing_tool} Or choose the device cpu.")
