"""Connects the driver to Ray, by joining an existing cluster or by starting an embedded one.

An embedded cluster listens only on loopback, and its processes and files go away when the run ends,
even if the driver is killed.
"""

import ctypes
import logging
import os
import secrets
import shutil
import signal
import site
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

import psutil
import ray
from ray._private import node, ray_constants, services
from ray._private.utils import get_num_cpus

from trainer.core.errors import RunError, UserError
from trainer.core.sections.cluster import ClusterConfig
from trainer.runtime import gpus

MAX_WORKERS_PER_CORE = 4
EMBEDDED_LABEL = "shardline/embedded"  # of the node, which offers just this process's usable GPUs

_PR_SET_CHILD_SUBREAPER = 36
# A socket's path has at most 107 bytes. Ray's session takes 64 of them, and our folder's name 19.
_MAX_TEMP_PATH_BYTES = 107 - 64 - 19
_LOCAL_ONLY_VARIABLES = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Despite its name, this is what keeps Ray from swapping loopback for the outward address.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    # Under `uv run`, Ray would otherwise download a second environment for its workers.
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}
_SYSTEM_CONFIG = {
    # Workers have a runtime environment, and so cannot use processes started ahead of them.
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    # Or each worker would leave Ray's process group, and outlive a driver that dies as it starts.
    "process_group_cleanup_enabled": False,
    "enable_metrics_collection": False,
    # Only a dashboard would show these, and a run that never ends would keep adding to them.
    "task_events_report_interval_ms": 0,
    "event_stats_print_interval_ms": 24 * 3600 * 1000,
}


class _MinimalNode(node.Node):
    """A Ray node without three processes that a run never uses and `ray.init` cannot turn off."""

    def start_monitor(self) -> None:
        """Skip the autoscaler, which has no machine to add."""

    def start_log_monitor(self) -> None:
        """Skip the log monitor, as the workers' logs stay in their files."""

    def start_api_server(self, **options: object) -> None:
        """Skip the API server. With no dashboard it only reports usage, yet Ray waits for it."""


@dataclass(frozen=True)
class Embedded:
    """What the workers of an embedded cluster need to know about it."""

    user_home: Path  # Ray gets another HOME, but workers need the user's credentials and caches
    scratch: Path  # a temporary folder that all workers share


def address(config: ClusterConfig) -> str | None:
    """Return the cluster to join, if any. `ray job submit` sets RAY_ADDRESS."""
    given = config.address or os.environ.get("RAY_ADDRESS")
    return given if given not in ("", "local") else None


def in_job() -> bool:
    """Return whether this process was started as a Ray job."""
    return "RAY_JOB_CONFIG_JSON_ENV_VAR" in os.environ


def check_working_directory() -> None:
    """Refuse a working directory with a module that would shadow one of Shardline's packages.

    Ray puts the working directory first on the workers' path, whatever the driver's own path is.
    """
    for package in ("actors", "trainer"):
        for path in (Path(f"{package}.py"), Path(package, "__init__.py")):
            if path.exists() and not path.samefile(str(sys.modules[package].__file__)):
                raise UserError(
                    f"{path.absolute()} would hide Shardline's own {package!r} from the workers. "
                    "Rename it, or run from another folder."
                )


@contextmanager
def connect(
    config: ClusterConfig, keys: tuple[str, str] = ("cluster.address", "cluster.workers")
) -> Iterator[Embedded | None]:
    """Connect to Ray for the duration of the block. Yield None if an existing cluster is joined.

    `keys` are the config keys or flags for the address and for the number of actors, which error
    messages name.
    """
    cluster_address = address(config)
    address_key, workers_key = keys
    # Or Ray would print the errors of workers that the driver has already given up on.
    os.environ["RAY_IGNORE_UNHANDLED_ERRORS"] = "1"
    if cluster_address:
        with _joined(cluster_address, address_key):
            yield None
    else:
        with _embedded(config, workers_key) as embedded:
            yield embedded


@contextmanager
def _joined(address: str, key: str) -> Iterator[None]:
    if "://" in address:
        raise UserError(
            f"{key} or RAY_ADDRESS is a URL. Give a head node's HOST:PORT, or send the "
            "run there with `ray job submit`."
        )
    try:
        host, _, port = address.rpartition(":")
        if host:  # Ray itself would go on trying for a quarter of an hour
            socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, ValueError, ray.exceptions.AuthenticationError) as error:
        raise UserError(f"{key}: cannot join Ray at {address}. {error}") from None
    try:
        yield
    finally:
        ray.shutdown()


@contextmanager
def _embedded(config: ClusterConfig, key: str) -> Iterator[Embedded]:
    workers = config.workers or config.min_workers or 1
    cores = max(int(get_num_cpus(override_docker_cpu_warning=True)), 1)
    if config.readers > MAX_WORKERS_PER_CORE * cores:
        raise UserError(
            f"cluster.readers: this machine's {cores} cores hold at most "
            f"{MAX_WORKERS_PER_CORE * cores} readers. Lower it, or use a cluster."
        )
    if workers > MAX_WORKERS_PER_CORE * cores:
        raise UserError(
            f"{key}: this machine's {cores} cores hold at most "
            f"{MAX_WORKERS_PER_CORE * cores} workers, not {workers}. Lower it, or use a cluster."
        )
    os.environ.update(_LOCAL_ONLY_VARIABLES)
    os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
    # Ray read these two when it was imported.
    ray_constants.ENABLE_RAY_CLUSTER = False
    ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV = False
    survey = gpus.Survey() if config.device == "cpu" else gpus.survey()
    with _scratch_folder() as home, _killing_new_processes():
        # A signal to the driver's process group must not end the workers before they have saved,
        # so Ray gets a group of its own. When the driver dies, the pipe closes and the leader kills
        # that group. Otherwise Ray's agents would try for a minute to report their node's death.
        leader = Popen("read _; kill -9 0", shell=True, stdin=PIPE, process_group=0)
        services.ConsolePopen = partial(services.ConsolePopen, process_group=leader.pid)  # type: ignore
        node.Node = _MinimalNode  # type: ignore[misc]
        # Without this file, Ray asks the clouds' metadata addresses where it is running.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        # Ray's processes get another home, and see only the GPUs that can be used.
        ray_variables = {"HOME": home}
        # Or Ray's agent would log each second, for ever, that there is no dashboard.
        ray_variables["RAY_LOGGER_LEVEL"] = os.environ.get("RAY_LOGGER_LEVEL", "critical")
        if survey.faults:
            ray_variables["CUDA_VISIBLE_DEVICES"] = ",".join(gpu.uuid for gpu in survey.usable)
        os.environ["PYTHONUSERBASE"] = site.getuserbase()  # where `pip install --user` put Ray
        with _environment(ray_variables):
            _start_ray(max(cores, workers + config.readers), len(survey.usable), home)
        yield Embedded(Path.home(), Path(home))


def _start_ray(cpus: int, usable_gpus: int, scratch: str) -> None:
    """Start Ray. Its session and logs go in the scratch folder, unless RAY_TMPDIR is set."""
    keeps_logs = bool(os.environ.get("RAY_TMPDIR"))
    try:
        ray.init(
            "local",
            num_cpus=cpus,
            num_gpus=usable_gpus,
            object_store_memory=2**29,
            include_dashboard=False,
            labels={EMBEDDED_LABEL: "true"},
            logging_level=logging.ERROR,
            log_to_driver=False,
            _temp_dir=None if keeps_logs else scratch,
            _system_config=dict(_SYSTEM_CONFIG),  # Ray adds to it
        )
    except Exception as error:  # Ray also raises bare `Exception`s
        remedy = (
            "Its logs are under ray/session_latest/logs in RAY_TMPDIR, which must be a short path."
            if keeps_logs
            else "To keep its logs, set RAY_TMPDIR=/tmp."
        )
        raise RunError(f"Ray does not start on this machine: {error}\n{remedy}") from None


@contextmanager
def _scratch_folder() -> Iterator[str]:
    """Yield a folder with a short path, which is removed even if this process is killed."""
    is_short = len(os.fsencode(tempfile.gettempdir())) <= _MAX_TEMP_PATH_BYTES
    folder = tempfile.mkdtemp(prefix="shardline-", dir=None if is_short else "/tmp")
    # The pipe closes when this process dies. The shell then gives Ray a second to die too.
    command = ["sh", "-c", 'read _; sleep 1; rm -rf -- "$0"', folder]
    with Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, process_group=0) as cleaner:
        try:
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)
            cleaner.kill()


@contextmanager
def _environment(variables: dict[str, str]) -> Iterator[None]:
    """Set variables for the processes that are started meanwhile."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables:
            os.environ.pop(name, None)
        os.environ.update(before)


@contextmanager
def _killing_new_processes() -> Iterator[None]:
    """On exit, shut Ray down, then kill and wait for every process started inside the block."""
    # Orphans, such as a killed worker's compilers, become children of this process, not of init.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    me = psutil.Process()
    earlier = set(me.children(recursive=True))
    try:
        yield
    finally:
        handler = signal.signal(signal.SIGINT, signal.SIG_IGN)  # a second Ctrl-C must not skip this
        ray.shutdown()
        left = set(me.children(recursive=True)) - earlier
        for process in left:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(left, timeout=30)
        signal.signal(signal.SIGINT, handler)
