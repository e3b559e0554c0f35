"""Real Ray nodes that keep to loopback."""

import secrets
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path

from benchmarks.harness import command

START_SECONDS = 300
STORE_BYTES = 80 * 2**20
STARTED = "Ray runtime started"
# `ray start` refuses to join a cluster that keeps to loopback.
_JOIN = f"""
import signal, sys
from ray._private.node import Node
from ray._private.parameter import RayParams

options = RayParams(
    gcs_address=sys.argv[1], node_ip_address="127.0.0.1", num_cpus=1, include_log_monitor=False,
    object_store_memory={STORE_BYTES}, min_worker_port=0, max_worker_port=0,
    dashboard_agent_listen_port=int(sys.argv[2]),
)
node = Node(options, head=False)
print({STARTED!r})
signal.pause()
"""
NOTHING_IDLE = {
    # A job has a runtime environment, and so no use for processes that were started ahead of it.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_metrics_collection": "0",
}

Process = subprocess.Popen[bytes]


def free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def loopback_variables(home: Path) -> dict[str, str]:
    """Return the variables that a cluster's nodes and drivers need. `home` becomes their home."""
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray looks for cloud metadata
    return NOTHING_IDLE | {
        "HOME": str(home),
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        "RES_OPTIONS": "attempts:0",  # or torch's TCP store asks the name server about loopback
    }


def ray_node(env: Mapping[str, str], *options: str) -> AbstractContextManager[Process]:
    """Run `ray start` with these options, and end it and all its processes afterwards."""
    start = [str(Path(sys.executable).with_name("ray")), "start", "--block", *options]
    start += ["--node-ip-address=127.0.0.1", "--include-log-monitor=false"]
    start += [f"--dashboard-agent-listen-port={free_ports(1)[0]}"]
    start += [f"--object-store-memory={STORE_BYTES}", "--min-worker-port=0", "--max-worker-port=0"]
    return _node(start, env)


def joined_node(env: Mapping[str, str], head: str) -> AbstractContextManager[Process]:
    """Like `ray_node`, for a node of one CPU that joins the head at this address."""
    return _node([sys.executable, "-c", _JOIN, head, str(free_ports(1)[0])], env)


@contextmanager
def _node(start: list[str], env: Mapping[str, str]) -> Iterator[Process]:
    # The paths of Ray's sockets would be too long under a caller's folder.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        log = Path(folder, "start.log")
        env = {**env, "PYTHONUNBUFFERED": "1", "RAY_TMPDIR": folder}
        with service(start, env, log, lambda: STARTED in log.read_text()) as node:
            yield node


@contextmanager
def service(
    arguments: list[str], env: Mapping[str, str], log: Path, is_ready: Callable[[], bool]
) -> Iterator[Process]:
    """Start a program and wait until it is ready. Kill it and its processes after the block."""
    with log.open("w") as output:
        process = subprocess.Popen(arguments, env=env, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + START_SECONDS
        while not is_ready():
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{arguments[0]} does not start:\n{log.read_text()}")
            time.sleep(0.1)
        yield process
    finally:
        if process.poll() is None:
            command.kill(process)
