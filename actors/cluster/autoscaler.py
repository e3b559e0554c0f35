"""Has a cluster's autoscaler start the machines that a run needs, and waits for them.

Neither version of Ray's autoscaler publishes its node types. So a driver can only ask for what it
needs, and read from the autoscaler's reports whether machines are on their way.
"""

import json
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ray
from ray._private.ray_constants import DEBUG_AUTOSCALING_STATUS
from ray.autoscaler._private.util import format_readonly_node_type
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.core.generated import autoscaler_pb2
from ray.experimental.internal_kv import _internal_kv_get, internal_kv_get_gcs_client
from ray.util.placement_group import PlacementGroup

from actors.cluster.gpu_nodes import ask_for, unfit_nodes
from trainer.core.errors import UserError

BOOT_SECONDS = 1800  # a cloud's machine also has to pull an image of several GB
SILENCE_SECONDS = 60  # an autoscaler reports every 5 s
REMINDER_SECONDS = 60
POLL_SECONDS = 0.5
# The first report after a request may have been begun before it.
IDLE_REPORTS = 2


@dataclass(frozen=True)
class AutoscalerReport:
    """What an autoscaler has last said."""

    stamp: float  # differs from one report to the next
    is_launching: bool  # or is trying to, as when the cloud has no machine to spare
    refuses: bool = False  # no node type would help; only version 2 says so


def grow(
    needs: dict[str, float], most: int, least: int, seconds: float, say: Callable[[str], None]
) -> None:
    """Return once there is room for `most` actors, or no more is coming.

    After `seconds`, room for `least` will do.
    """
    if not (last := _report([])):
        return
    unfit = unfit_nodes(needs)
    # One group each, as a single group that is too large would get nothing at all.
    groups = [ask_for(needs, 1, unfit) for _ in range(most)]
    kind = "GPU" if "GPU" in needs else "CPU"
    # Version 1 does not tell of which kind the nodes are that it cannot get.
    way_out = " To do without GPUs, set the device to cpu." if "GPU" in needs else ""
    began = heard_at = time.monotonic()
    remind_at = began
    idle_reports = 0
    try:
        while waiting := [group for group in groups if not _is_placed(group)]:
            now = time.monotonic()
            if not (report := _report(waiting)):  # it had only just started, and only watches
                return
            if report.stamp != last.stamp:
                last = report
                heard_at = now
                idle_reports = 0 if report.is_launching else idle_reports + 1
            if last.refuses or idle_reports >= IDLE_REPORTS:
                return
            if not last.is_launching and now - heard_at > SILENCE_SECONDS:
                return
            if most - len(waiting) >= least and now - began > seconds:
                return
            if now - began > (limit := max(seconds, BOOT_SECONDS)):
                raise UserError(
                    f"cluster.wait_seconds: the autoscaler has not brought up {kind} nodes in "
                    f"{limit:g} s. `ray status` says why. If they are only slow, raise it.{way_out}"
                )
            if last.is_launching and now >= remind_at:
                say(
                    f"Waiting for the autoscaler to start {kind} nodes: there is room for "
                    f"{most - len(waiting)} of {most} after {now - began:.0f} s, of at most "
                    f"{limit:g} s.{way_out}"
                )
                remind_at = now + REMINDER_SECONDS
            time.sleep(POLL_SECONDS)
    finally:
        for group in groups:
            ray.util.remove_placement_group(group)


def _is_placed(group: PlacementGroup) -> bool:
    return bool(ray.util.placement_group_table(group)["state"] == "CREATED")


def _report(waiting: Sequence[PlacementGroup]) -> AutoscalerReport | None:
    """None: the cluster has no autoscaler."""
    return _report_of_v2(waiting) if is_autoscaler_v2(fetch_from_server=True) else _report_of_v1()


def _report_of_v1() -> AutoscalerReport | None:
    if not (stored := _internal_kv_get(DEBUG_AUTOSCALING_STATUS)):
        return None
    status = json.loads(stored)
    summary = status.get("autoscaler_report")
    if not summary:  # it has only just started
        return AutoscalerReport(status["time"], is_launching=False)
    # A plain `ray start` runs an autoscaler that only watches, and makes up a type for each node.
    if any(format_readonly_node_type(n["NodeID"]) in summary["active_nodes"] for n in ray.nodes()):
        return None
    types = summary["node_availability_summary"]["node_availabilities"].values()
    is_retrying = not all(node_type["is_available"] for node_type in types)
    is_starting = bool(summary["pending_nodes"] or any(summary["pending_launches"].values()))
    return AutoscalerReport(status["time"], is_starting or is_retrying)


def _report_of_v2(waiting: Sequence[PlacementGroup]) -> AutoscalerReport | None:
    reply = internal_kv_get_gcs_client().get_cluster_status(timeout_s=SILENCE_SECONDS)
    status = autoscaler_pb2.GetClusterStatusReply.FromString(reply)  # type: ignore[attr-defined]
    state = status.autoscaling_state
    if not state.last_seen_cluster_resource_state_version:
        return None
    refused = " ".join(request.details for request in state.infeasible_gang_resource_requests)
    return AutoscalerReport(
        state.last_seen_cluster_resource_state_version,
        any(
            (
                state.pending_instance_requests,
                state.pending_instances,
                state.failed_instance_requests,
            )
        ),
        refuses=bool(waiting) and all(group.id.hex() in refused for group in waiting),
    )
