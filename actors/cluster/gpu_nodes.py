"""Which of a cluster's GPUs can be used, and which of them each actor gets.

The tasks here are nested functions, which Ray sends by value. A function of this module would make
its process import `actors`, and with it torch.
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

from trainer.core.errors import UserError
from trainer.runtime import gpus

ANSWER_SECONDS = gpus.ASK_SECONDS + 30
# With this, Ray leaves a process's CUDA_VISIBLE_DEVICES as it finds it.
KEEP_VISIBLE = {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}

_surveys: dict[str, gpus.Survey] = {}  # by node id, which no later node has again


@dataclass(frozen=True)
class GpuNode:
    """A live node that offers GPUs. It is unfit if it has any fault."""

    id: str
    address: str
    gpus: int
    faults: tuple[str, ...]


@dataclass(frozen=True, order=True)
class Slot:
    """The GPU that Ray has set aside for a bundle."""

    position: int  # among those that the node offers
    id: str  # as CUDA_VISIBLE_DEVICES takes it: a number or a UUID


def gpu_nodes() -> list[GpuNode]:
    """Ray picks among a node's GPUs, so one that cannot be used rules the whole node out."""
    nodes = {n["NodeID"]: n for n in ray.nodes() if n["Alive"] and n["Resources"].get("GPU")}
    unanswered = _survey([node for node in nodes if node not in _surveys])
    found = []
    for name, node in nodes.items():
        survey = unanswered.get(name) or _surveys[name]
        faults = survey.faults
        if not (faults or survey.usable):
            faults = ("Ray counts GPUs there, but CUDA finds none.",)
        elif faults and survey.usable:
            faults += ("To use its other GPUs, list them in CUDA_VISIBLE_DEVICES for `ray start`.",)
        found.append(
            GpuNode(name, node["NodeManagerAddress"], int(node["Resources"]["GPU"]), faults)
        )
    return found


def _survey(nodes: list[str]) -> dict[str, gpus.Survey]:
    """Remember the nodes' answers. Return a fault for each that gives none, to be asked again."""

    @ray.remote(num_cpus=0, max_calls=1, max_retries=0)
    def survey() -> gpus.Survey:
        return gpus.survey()

    calls = {
        node: survey.options(
            scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=False)
        ).remote()
        for node in nodes
    }
    ray.wait(list(calls.values()), num_returns=len(calls), timeout=ANSWER_SECONDS)
    unanswered = {}
    for node, call in calls.items():
        try:
            _surveys[node] = ray.get(call, timeout=0)
        except RayError as error:
            cause = str(error).strip().splitlines()[-1]
            unanswered[node] = gpus.Survey(faults=(f"Its GPUs cannot be checked: {cause:.300}",))
    return unanswered


def unfit_nodes(needs: dict[str, float]) -> set[str]:
    """Return the nodes on which an actor with these needs could not work."""
    return {node.id for node in gpu_nodes() if node.faults} if "GPU" in needs else set()


def ask_for(needs: dict[str, float], count: int, unfit: set[str]) -> PlacementGroup:
    """Ask Ray for so many bundles, on as few nodes as may be, and on none of the `unfit`."""
    selector = {"ray.io/node-id": f"!in({','.join(sorted(unfit))})"}
    selectors: Any = [selector] * count if unfit else None
    return ray.util.placement_group([needs] * count, "PACK", bundle_label_selector=selectors)


def slots(group: PlacementGroup, share: float) -> list[Slot] | None:
    """Return the GPU of each bundle, or None if a node is lost meanwhile.

    An actor would learn its own too late: importing FBGEMM fixes which GPUs a process sees.
    """

    @ray.remote(num_cpus=0, num_gpus=share, max_retries=0, runtime_env={"env_vars": KEEP_VISIBLE})
    def look() -> tuple[int, str, str | None]:
        (own,) = map(str, ray.get_gpu_ids())
        offered = os.environ.get("CUDA_VISIBLE_DEVICES")
        position = offered.split(",").index(own) if offered else int(own)
        missing = gpus.missing_build_tool()
        return position, own, missing and f"on {ray.util.get_node_ip_address()}, {missing}"

    calls = [
        look.options(scheduling_strategy=PlacementGroupSchedulingStrategy(group, bundle)).remote()
        for bundle in range(group.bundle_count)
    ]
    try:
        answers = ray.get(calls, timeout=ANSWER_SECONDS)
    except ray.exceptions.RayTaskError:
        raise
    except RayError:
        return None
    for _, _, missing in answers:
        if missing:
            raise UserError(f"cluster.device: {missing} Or choose the device cpu.")
    return [Slot(position, own) for position, own, _ in answers]
