"""A real Ray cluster on this machine, each node in a network namespace that has no route out."""

import ctypes
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from itertools import count
from pathlib import Path

import psutil
import pytest
import ray

from benchmarks.harness.nodes import NOTHING_IDLE
from tests.support.command import ROOT, Finished, Running, environment, started, wait_until

SUBNET = "198.51.100"  # reserved for documentation, so no name server of the host lies in it
CLONE_NEWNET = 0x40000000
GCS_PORT, JOBS_URL = 6379, "http://127.0.0.1:8265"
SETTINGS = NOTHING_IDLE | {
    "PYTHONUNBUFFERED": "1",
    "RES_OPTIONS": "attempts:0",  # a name lookup fails at once
    "no_proxy": "*",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_NUM_REDIS_GET_RETRIES": "100",  # how long a node waits for a head that is still starting
    # Four misses in a row: a killed node refuses at once, but a busy one may be silent for 5 s.
    "RAY_health_check_initial_delay_ms": "1000",
    "RAY_health_check_period_ms": "250",
    "RAY_health_check_timeout_ms": "1000",
    "RAY_health_check_failure_threshold": "4",
}


def _ip(line):
    return subprocess.check_output(["ip", *line.split()], text=True)


class Node:
    def __init__(self, folder, number):
        self.id = ray.NodeID.from_random().hex()
        self.address = f"{SUBNET}.{number}"
        self.namespace = f"{folder.name}-{number}"
        self.inside = ["ip", "netns", "exec", self.namespace]
        self.temp = folder / str(number)
        self.log = folder / f"{number}.log"
        self.process = None
        self.lost = False

    def processes(self):
        found = []
        for pid in _ip(f"netns pids {self.namespace}").split():
            with suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(int(pid)))
        return found

    def running(self, words):
        """Return the processes that have these words in their command line."""
        found = []
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                found += [process] * (words in " ".join(process.cmdline()))
        return found

    def listen(self):
        """Return a listening socket at the node's address, for a server in this process."""

        def inside():
            with Path("/run/netns", self.namespace).open() as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), CLONE_NEWNET) == 0
            return socket.create_server((self.address, 0), backlog=128)

        with ThreadPoolExecutor(1) as thread:  # only that thread enters the namespace
            return thread.submit(inside).result()

    def wait(self):
        """Return once the node has joined the cluster."""
        wait_until(
            lambda: self.process.poll() is not None or "Ray runtime started" in self.log.read_text()
        )
        assert self.process.poll() is None, self.log.read_text()

    def kill(self):
        """Crash all of the node's processes. Its peers' connections to them are reset."""
        self.lost = True
        while processes := self.processes():
            # All stop before any dies, or the last ones would have time to report the first.
            for end in (psutil.Process.suspend, psutil.Process.kill):
                for process in processes:
                    with suppress(psutil.NoSuchProcess):
                        end(process)

    def cut(self):
        """Pull the node's cable. Its peers hear nothing, and its processes keep their files."""
        self.lost = True
        _ip(f"-n {self.namespace} link set eth0 down")


class Job(Running):
    def __init__(self, process, folder, log):
        super().__init__(process, folder)
        self.log = log

    def finish(self):
        """The job's own exit code and output. Ray merges the output, so both streams hold it."""
        client = super().finish()
        failed = re.search(r"Job entrypoint command failed with exit code (-?\d+)", client.stderr)
        assert failed or client.code == 0, client.stderr
        output = self.log.read_text()
        return Finished(int(failed[1]) if failed else 0, output, output, self.folder)


class Cluster:
    def __init__(self, folder, stack):
        self._folder, self._stack, self._numbers, self._added = folder, stack, count(1), []
        self._env = environment(folder / "home", RAY_AUTH_TOKEN=secrets.token_hex(32), **SETTINGS)
        self._env["TMPDIR"] = str(folder)  # killed processes leave their temporary files behind
        (folder / "home/ray_bootstrap_config.yaml").write_text("{}")  # or Ray seeks cloud metadata
        for package in ("launch", "actors", "trainer", "configs"):
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(ROOT / package, folder / "code" / package, ignore=ignore)

        self.head = self._new_node()
        # A bridge with no address of its own takes that of a port, and changes it as nodes come.
        _ip(f"-n {self.head.namespace} link add eth0 address 02:00:00:00:00:01 type bridge")
        options = ["--head", f"--port={GCS_PORT}", "--num-cpus=0", "--include-dashboard=true"]
        self._start(self.head, [*options, "--no-monitor"])

    @property
    def nodes(self):
        """The nodes for workers that have been neither killed nor cut."""
        return [node for node in self._added if not node.lost]

    def add_node(self, hide=None):
        """Start a node of one CPU, which sees `hide` as an empty folder. Do not wait for it."""
        node, head, port = self._new_node(), self.head, f"port{len(self._added)}"
        _ip(f"-n {head.namespace} link add {port} type veth peer name eth0 netns {node.namespace}")
        _ip(f"-n {head.namespace} link set {port} master eth0 up")
        prefix = []
        if hide:
            hide.mkdir(parents=True, exist_ok=True)
            prefix = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs none "$0" && "$@"', hide]
        self._start(node, [f"--address={head.address}:{GCS_PORT}", "--num-cpus=1"], prefix)
        self._added.append(node)
        return node

    @contextmanager
    def submit(self, folder, config, *overrides, variables=None, ships_code=False):
        """Like `training`, but as a job. Paths must be absolute.

        Code that is shipped comes without its compiled kernels, and takes each node far longer.
        """
        self.head.wait()
        name, jobs = secrets.token_hex(4), [*self.head.inside, "ray", "job"]
        options = {"cwd": self._folder / "code", "env": self._env | {"RAY_ADDRESS": JOBS_URL}}
        # `Running` explains a failure with stderr, but Ray's client writes to stdout.
        command = ["sh", "-c", 'exec "$@" >&2', "sh", *jobs, "submit", f"--submission-id={name}"]
        command += ["--runtime-env-json", json.dumps({"env_vars": variables or {}})]
        command += ["--working-dir=."] * ships_code
        command += ["--", "python", "-m", "launch", "train", config]
        command += [f"run.dir={folder / 'run'}", *overrides]
        log = self.head.temp / f"session_latest/logs/job-driver-{name}.log"
        with started(command, stderr=subprocess.PIPE, **options) as client:
            try:
                for node in self.nodes:  # they join long before the driver has imported torch
                    node.wait()
                yield Job(client, folder / "run", log)
            finally:
                if client.poll() is None:  # the job would outlive it, and keep the CPUs
                    subprocess.run(
                        [*jobs, "stop", name], capture_output=True, timeout=60, **options
                    )

    def _new_node(self):
        node = Node(self._folder, next(self._numbers))
        _ip(f"netns add {node.namespace}")
        self._stack.callback(_ip, f"netns delete {node.namespace}")
        return node

    def _start(self, node, options, prefix=()):
        _ip(f"-n {node.namespace} address add {node.address}/24 dev eth0")
        for link in ("lo", "eth0"):
            _ip(f"-n {node.namespace} link set {link} up")
        command = [*node.inside, *prefix, "ray", "start", "--block", *options, "--num-gpus=0"]
        command += [f"--node-ip-address={node.address}", f"--temp-dir={node.temp}"]
        command += [f"--object-store-memory={80 * 2**20}", "--include-log-monitor=false"]
        env = self._env | {"RAY_OVERRIDE_NODE_ID_FOR_TESTING": node.id}
        with node.log.open("w") as log:
            node.process = self._stack.enter_context(
                started(command, env=env, stdout=log, stderr=log)
            )
        self._stack.callback(node.kill)
        # Until it has entered the namespace, `kill` would not find it.
        wait_until(lambda: node.processes() or node.process.poll() is not None)


@contextmanager
def ray_cluster():
    """Start a head that has no CPU for workers, and remove it and all its nodes afterwards."""
    if not shutil.which("ip"):
        pytest.skip("needs the ip command, from iproute2")
    probe = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True, text=True)
    if probe.returncode or os.geteuid():
        pytest.skip(f"needs to be root, with the right to make namespaces. {probe.stderr}".strip())
    # The paths of Ray's sockets would be too long under pytest's folders.
    with tempfile.TemporaryDirectory(prefix="nodes-") as folder, ExitStack() as stack:
        yield Cluster(Path(folder), stack)
