"""The settings of NCCL and Gloo that go from a submitter to a job, and on to the workers."""

from collections.abc import Collection, Mapping

PREFIXES = "NCCL_", "TORCH_NCCL_", "GLOO_"

INTERFACES = "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"
# These name a machine's hardware or files, in which a head often differs from the GPU nodes.
_OF_A_MACHINE = *INTERFACES, "NCCL_IB_HCA", "NCCL_IB_GID_INDEX", "NCCL_TOPO_FILE"
# With one machine's value, NCCL would take all nodes for one, or seek its root on that machine.
NEVER_SHARED = "NCCL_HOSTID", "NCCL_COMM_ID"


def settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Return this process's own, and over them those that a job's submitter has sent."""
    own = {name: value for name, value in environment.items() if name.startswith(PREFIXES)}
    sent = {name: environment.get(name_in_job(name)) for name in _OF_A_MACHINE}
    return own | {name: value for name, value in sent.items() if value}


def name_in_job(name: str) -> str:
    """Ray lays a job's variables over every node's, so those that must not win go in disguise."""
    return f"SHARDLINE_{name}" if name in _OF_A_MACHINE else name


def adopted(
    drivers: Mapping[str, str], own: Mapping[str, str], interfaces: Collection[str]
) -> dict[str, str]:
    """Return those of the driver's settings that hold on a node with its `own` environment."""

    def holds(name: str, value: str) -> bool:
        if name in NEVER_SHARED or (name in _OF_A_MACHINE and name in own):
            return False
        return name not in INTERFACES or _selects_any(name, value, interfaces)

    return {name: value for name, value in drivers.items() if holds(name, value)}


def _selects_any(name: str, value: str, interfaces: Collection[str]) -> bool:
    """Gloo needs each interface that it is given. NCCL takes prefixes, =names or ^exclusions."""
    listed = tuple(value.lstrip("^=").split(","))
    if name.startswith("GLOO_"):
        return set(listed) <= set(interfaces)
    is_exact = value.removeprefix("^").startswith("=")
    matches = (found in listed if is_exact else found.startswith(listed) for found in interfaces)
    return any(match != value.startswith("^") for match in matches)
