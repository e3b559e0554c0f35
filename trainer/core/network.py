"""Passes the environment variables of NCCL and Gloo from a job's submitter to the workers.

They travel in two hops: `shardline submit` sends them to the driver, under `name_in_job`, and the
driver sends its `settings` to the workers, each of which takes those that are `adopted`.
"""

from collections.abc import Collection, Mapping

PREFIXES = "NCCL_", "TORCH_NCCL_", "GLOO_"

INTERFACES = "NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"
# These name a machine's hardware or files, in which a head often differs from the GPU nodes.
_MACHINE_SPECIFIC = *INTERFACES, "NCCL_IB_HCA", "NCCL_IB_GID_INDEX", "NCCL_TOPO_FILE"
# If all nodes had one machine's value, NCCL would take them for a single host, or look for its root
# on that machine.
NEVER_SHARED = "NCCL_HOSTID", "NCCL_COMM_ID"


def settings(environment: Mapping[str, str]) -> dict[str, str]:
    """Return this process's settings, overridden by those that a job's submitter has sent."""
    own = {name: value for name, value in environment.items() if name.startswith(PREFIXES)}
    sent = {name: environment.get(name_in_job(name)) for name in _MACHINE_SPECIFIC}
    return own | {name: value for name, value in sent.items() if value}


def name_in_job(name: str) -> str:
    """Return the name under which a variable is sent to a job.

    Ray lets a job's variables override every node's own. A machine-specific one must not, so it
    travels under another name.
    """
    return f"SHARDLINE_{name}" if name in _MACHINE_SPECIFIC else name


def adopted(
    drivers: Mapping[str, str], own: Mapping[str, str], interfaces: Collection[str]
) -> dict[str, str]:
    """Return those of the driver's settings that apply on a node.

    `own` is the node's environment, and `interfaces` has the names of its network interfaces.
    """

    def applies(name: str, value: str) -> bool:
        if name in NEVER_SHARED or (name in _MACHINE_SPECIFIC and name in own):
            return False
        return name not in INTERFACES or _selects_any(name, value, interfaces)

    return {name: value for name, value in drivers.items() if applies(name, value)}


def _selects_any(name: str, value: str, interfaces: Collection[str]) -> bool:
    """Return whether the value of a `*_SOCKET_IFNAME` variable works with these interfaces.

    Gloo needs every interface that it is given. NCCL needs one match, and takes prefixes, exact
    names after `=`, or exclusions after `^`.
    """
    listed = tuple(value.lstrip("^=").split(","))
    if name.startswith("GLOO_"):
        return set(listed) <= set(interfaces)
    is_exact = value.removeprefix("^").startswith("=")
    matches = (found in listed if is_exact else found.startswith(listed) for found in interfaces)
    is_exclusion = value.startswith("^")
    return any(match != is_exclusion for match in matches)
