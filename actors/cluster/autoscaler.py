"""Asks a cluster's autoscaler for the nodes that a run needs, and waits for them.

Neither version of Ray's autoscaler publishes its node types. So a driver can only request
resources, and read from the autoscaler's reports whether nodes are on their way.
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

from actors.cluster.gpu_nodes import faulty_nodes, request_placement_group
from trainer.core.errors import UserError

BOOT_SECONDS = 1800  # a cloud's machine also has to pull an image of several GB
SILENCE_SECONDS = 60  # an autoscaler reports every 5 s
REMINDER_SECONDS = 60
POLL_SECONDS = 0.5
# Give up after this many reports with nothing launching. The first may predate the request.
IDLE_REPORTS = 2


@dataclass(frozen=True)
class AutoscalerReport:
    """The autoscaler's latest status, in one form for both of its versions."""

    version: float  # differs from one report to the next
    is_launching: bool  # or is trying to, as when the cloud has no machine to spare
    refuses: bool = False  # no node type would help; only version 2 says so


def grow(
    needs: dict[str, float], wanted: int, minimum: int, seconds: float, say: Callable[[str], None]
) -> None:
    """Request resources for `wanted` actors, and wait until they are there or no more will come.

    `needs` is one actor's resources. After `seconds`, resources for `minimum` actors are enough.
    Nothing stays reserved afterwards.
    """
    if not (last := _read_report([])):
        return
    faulty = faulty_nodes(needs)
    # One group each, as a single group that is too large would get nothing at all.
    groups = [request_placement_group(needs, 1, faulty) for _ in range(wanted)]
    kind = "GPU" if "GPU" in needs else "CPU"
    # Version 1 does not report which kind of node it fails to get.
    remedy = " To do without GPUs, set the device to cpu." if "GPU" in needs else ""
    began = time.monotonic()
    heard_at = began
    remind_at = began
    idle_reports = 0
    try:
        while waiting := [group for group in groups if not _is_placed(group)]:
            now = time.monotonic()
            report = _read_report(waiting)
            if not report:  # a newly started autoscaler has turned out to be read-only
                return
            if report.version != last.version:
                last = report
                heard_at = now
                idle_reports = 0 if report.is_launching else idle_reports + 1
            if last.refuses or idle_reports >= IDLE_REPORTS:
                return
            if not last.is_launching and now - heard_at > SILENCE_SECONDS:
                return
            placed = wanted - len(waiting)
            if placed >= minimum and now - began > seconds:
                return
            limit = max(seconds, BOOT_SECONDS)
            if now - began > limit:
                raise UserError(
                    f"cluster.wait_seconds: the autoscaler has not brought up {kind} nodes in "
                    f"{limit:g} s. `ray status` says why. If they are only slow, raise it.{remedy}"
                )
            if last.is_launching and now >= remind_at:
                say(
                    f"Waiting for the autoscaler to start {kind} nodes: there is room for "
                    f"{placed} of {wanted} after {now - began:.0f} s, of at most "
                    f"{limit:g} s.{remedy}"
                )
                remind_at = now + REMINDER_SECONDS
            time.sleep(POLL_SECONDS)
    finally:
        for group in groups:
            ray.util.remove_placement_group(group)


def _is_placed(group: PlacementGroup) -> bool:
    return bool(ray.util.placement_group_table(group)["state"] == "CREATED")


def _read_report(waiting: Sequence[PlacementGroup]) -> AutoscalerReport | None:
    """Return the latest report, or None if the cluster has no autoscaler that can add nodes."""
    if is_autoscaler_v2(fetch_from_server=True):
        return _read_v2_report(waiting)
    return _read_v1_report()


def _read_v1_report() -> AutoscalerReport | None:
    if not (stored := _internal_kv_get(DEBUG_AUTOSCALING_STATUS)):
        return None
    status = json.loads(stored)
    summary = status.get("autoscaler_report")
    if not summary:  # it has only just started
        return AutoscalerReport(status["time"], is_launching=False)
    # A plain `ray start` runs a read-only autoscaler, which makes up a node type for each node.
    if any(format_readonly_node_type(n["NodeID"]) in summary["active_nodes"] for n in ray.nodes()):
        return None
    types = summary["node_availability_summary"]["node_availabilities"].values()
    is_retrying = not all(node_type["is_available"] for node_type in types)
    is_starting = bool(summary["pending_nodes"] or any(summary["pending_launches"].values()))
    return AutoscalerReport(status["time"], is_starting or is_retrying)


def _read_v2_report(waiting: Sequence[PlacementGroup]) -> AutoscalerReport | None:
    reply = internal_kv_get_gcs_client().get_cluster_status(timeout_s=SILENCE_SECONDS)
    status = autoscaler_pb2.GetClusterStatusReply.FromString(reply)  # type: ignore[attr-defined]
    state = status.autoscaling_state
    if not state.last_seen_cluster_resource_state_version:
        return None
    refused = " ".join(request.details for request in state.infeasible_gang_resource_requests)
    is_launching = bool(
        state.pending_instance_requests or state.pending_instances or state.failed_instance_requests
    )
    return AutoscalerReport(
        state.last_seen_cluster_resource_state_version,
        is_launching,
        refuses=bool(waiting) and all(group.id.hex() in refused for group in waiting),
    )
