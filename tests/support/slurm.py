"""A real Slurm cluster of two machines, on the loopback of a network namespace of its own.

Each daemon is the first process of a PID namespace, so all that it has started ends with it.
"""

import os
import random
import re
import secrets
import shutil
import subprocess
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
import pytest

from benchmarks.harness.nodes import NOTHING_IDLE
from tests.support.command import ROOT, environment, started, wait_until

MACHINES = ("m1", "m2")
CONFIG = """
ClusterName=test
SlurmctldHost=controller(127.0.0.1)
SlurmUser=root
JobRequeue=0  # the script must ask for it
JobFileAppend=0  # and for this
AuthInfo=socket={folder}/munge.socket,cred_expire=5  # a requeued job waits for that long
StateSaveLocation={folder}/state
SlurmctldPidFile={folder}/controller.pid
SlurmdSpoolDir={folder}/%n
SlurmdPidFile={folder}/%n.pid
FirstJobId={first_job}
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SchedulerParameters=sched_interval=1,batch_sched_delay=0
SlurmdParameters=config_overrides
MessageTimeout=60
MailProg=/bin/true
ReturnToService=2
GresTypes=gpu
NodeName=m1 NodeAddr=127.0.0.1 Port=7001 CPUs=2 Gres=gpu:4
NodeName=m2 NodeAddr=127.0.0.1 Port=7002 CPUs=2 Gres=gpu:4
PartitionName=all Nodes=ALL Default=YES
"""
HOSTS = "127.0.0.1 localhost\n127.0.0.2 controller munge m1 m2\n"
SETTINGS = NOTHING_IDLE | {
    "RES_OPTIONS": "attempts:0",  # a name lookup fails at once
    "no_proxy": "*",
}


class Slurm:
    def __init__(self, folder, stack):
        self._folder = folder
        self._stack = stack
        self._daemons = {}
        self._env = environment(folder / "home", SLURM_CONF=str(folder / "slurm.conf"), **SETTINGS)
        (folder / "home/ray_bootstrap_config.yaml").write_text("{}")  # or Ray seeks cloud metadata
        # Jobs' folders in /tmp go by their ids, which must not be those of another test.
        first_job = random.SystemRandom().randrange(10**6, 10**7)
        (folder / "slurm.conf").write_text(CONFIG.format(folder=folder, first_job=first_job))
        # No cgroup is used, but slurmd would seek their file system to choose a plugin.
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")
        # Slurm only needs a GPU's file to exist.
        (folder / "gres.conf").write_text(f"Name=gpu File={folder}/gpu[0-3]\n")
        for number in range(4):
            (folder / f"gpu{number}").symlink_to("/dev/null")
        (folder / "hosts").write_text(HOSTS)
        (folder / "munge.key").touch(0o600)
        (folder / "munge.key").write_bytes(secrets.token_bytes(128))

        subprocess.run(["ip", "netns", "add", folder.name], check=True)
        stack.callback(subprocess.run, ["ip", "netns", "delete", folder.name], check=True)
        self.run("ip", "link", "set", "lo", "up")
        # Slurm resolves no address, not even this one, where 127.0.0.1 is the only one.
        self.run("ip", "address", "add", "127.0.0.2/8", "dev", "lo")
        files = [f"--{kind}-file={folder}/munge.{kind}" for kind in ("key", "pid", "seed")]
        self._start("munge", "munged", "--foreground", f"--socket={folder}/munge.socket", *files)
        wait_until((folder / "munge.socket").exists)
        self._start("controller", "slurmctld", "-D")
        for machine in MACHINES:
            self._start(machine, "slurmd", "-D", "-N", machine)

    def run(self, *command, **options):
        inside = ["ip", "netns", "exec", self._folder.name, *map(str, command)]
        return subprocess.check_output(inside, env=self._env, text=True, timeout=120, **options)

    def crash(self, name):
        """End a daemon and all that it has started, with no warning."""
        daemon = self._daemons.pop(name)
        for first in psutil.Process(daemon.pid).children():
            first.kill()
        daemon.wait()

    def processes(self, words=""):
        """Return those on the machines, Slurm's own aside, whose command line has these words."""
        found = []
        for machine in set(MACHINES) & set(self._daemons):
            for process in psutil.Process(self._daemons[machine].pid).children(recursive=True):
                with suppress(psutil.NoSuchProcess):
                    line = " ".join(process.cmdline())  # empty for a zombie
                    is_slurms = process.name() == "slurmstepd" or " -D -N " in line
                    if line and words in line and not is_slurms:
                        found.append(process)
        return found

    def process(self, words):
        """Return the eldest such process. One that has just forked shows up twice."""
        return self.processes(words)[0]

    @contextmanager
    def job(self, folder, *arguments, options=()):
        """Submit the script as it is shipped."""
        command = ["sbatch", "--parsable", *options, ROOT / "launch/slurm.sh", *arguments]
        job = Job(self, self.run(*command, cwd=folder).strip(), folder)
        try:
            yield job
        finally:
            print(job.output())
            self.run("scancel", "--quiet", job.id)

    def _start(self, name, *command):
        setup = 'hostname "$0" && mount --bind "$1" /etc/hosts && shift && "$@"'
        inside = ["ip", "netns", "exec", self._folder.name]
        inside += ["unshare", "--uts", "--pid", "--fork", "--mount-proc", "sh", "-c", setup]
        inside += [name, self._folder / "hosts", *command]
        with (self._folder / f"{name}.log").open("a") as log:
            daemon = started(inside, env=self._env, stdout=log, stderr=log)
            self._daemons[name] = self._stack.enter_context(daemon)
        self._stack.callback(lambda: name in self._daemons and self.crash(name))


class Job:
    def __init__(self, slurm, id, folder):
        self.id = id
        self._slurm = slurm
        self._output = folder / f"slurm-{id}.out"

    def field(self, name):
        shown = self._slurm.run("scontrol", "show", "job", self.id)
        return re.search(rf"\b{name}=(\S*)", shown)[1]

    def output(self):
        return self._output.read_text() if self._output.exists() else ""

    def has_ended(self):
        return not self._slurm.run("squeue", "--noheader", f"--jobs={self.id}")

    def wait_for(self, condition):
        wait_until(lambda: condition() or self.has_ended())
        assert condition()

    def finish(self):
        """Return the exit code and the number of requeues."""
        wait_until(self.has_ended)
        return int(self.field("ExitCode").partition(":")[0]), int(self.field("Restarts"))


@contextmanager
def slurm_cluster():
    if not all(map(shutil.which, ("ip", "munged", "slurmctld", "slurmd", "sbatch"))):
        pytest.skip("needs Debian's iproute2, munge, slurmctld, slurmd and slurm-client")
    probe = subprocess.run(["unshare", "--net", "--mount", "true"], capture_output=True, text=True)
    if probe.returncode or os.geteuid():
        pytest.skip(f"needs to be root, with the right to make namespaces. {probe.stderr}".strip())
    with tempfile.TemporaryDirectory(prefix="slurm-") as folder, ExitStack() as stack:
        Path(folder).chmod(0o755)  # munge insists that all can reach its socket
        yield Slurm(Path(folder), stack)
