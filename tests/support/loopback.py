"""Real Ray nodes on loopback, and short programs that drive them."""

import json
import socket
import subprocess
import sys
import tempfile
import textwrap
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.support.command import environment, started, wait_until
from tests.support.nodes import NOTHING_IDLE


def free_ports(count):
    with ExitStack() as stack:
        servers = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [server.getsockname()[1] for server in servers]


def cluster_environment(home):
    env = environment(home, RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    (home / "ray_bootstrap_config.yaml").write_text("{}")  # or Ray looks for cloud metadata
    env["RES_OPTIONS"] = "attempts:0"  # or torch's TCP store asks the name server about loopback
    return env | NOTHING_IDLE | {"RAY_AUTH_TOKEN": "a-token-for-this-test"}


@contextmanager
def ray_node(env, *options):
    """Run `ray start` with these options, and end it and all its processes afterwards."""
    command = ["ray", "start", "--block", "--node-ip-address=127.0.0.1", *options]
    command += ["--include-log-monitor=false", f"--dashboard-agent-listen-port={free_ports(1)[0]}"]
    command += [f"--object-store-memory={80 * 2**20}", "--min-worker-port=0", "--max-worker-port=0"]
    # The paths of Ray's sockets would be too long under pytest's folders.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as folder:
        log = Path(folder, "start.log")
        env = env | {"PYTHONUNBUFFERED": "1", "RAY_TMPDIR": folder}
        with (
            log.open("w") as out,
            started(command, env=env, stdout=out, stderr=out) as ray,
        ):
            wait_until(lambda: ray.poll() is not None or "Ray runtime started" in log.read_text())
            assert ray.poll() is None, log.read_text()
            yield


def drive(env, program):
    """Run a driver, and return the JSON that it prints last."""
    command = [sys.executable, "-c", textwrap.dedent(program)]
    with started(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        output, errors = process.communicate(timeout=300)
    assert process.returncode == 0, errors
    return json.loads(output.splitlines()[-1])
