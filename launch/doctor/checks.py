"""Checks that this machine can train, and prints each finding with its remedy.

It has to work however broken torch, FBGEMM or Ray are, so it imports none of them. The checks that
need them are in `probes`, and run in a child process.
"""

import json
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from importlib import metadata
from pathlib import Path
from typing import Literal, NamedTuple

from trainer.core.errors import UserError
from trainer.core.formatting import format_bytes
from trainer.io.disks import disk_of
from trainer.runtime import gpus

PINNED = {
    "torch": "2.11.0",
    "fbgemm-gpu": "1.6.0",
    "torchrec": "1.6.1",
    "ray": "2.61",
    "wandb": "0.32",
}
MIN_FREE_BYTES = 10**9
PROBE_SECONDS = 180  # how long a probe may print nothing before it is killed

_REINSTALL = "Install Shardline into a new virtual environment, with `make install` or pip."


class Finding(NamedTuple):
    """One result of a check, which is one line of output. Only a fault makes the doctor fail."""

    level: Literal["ok", "warning", "fault"]
    text: str
    remedy: str = ""


class Trial(NamedTuple):
    """The run to try out: the workers to start, and the folder that they are to share."""

    address: str | None
    workers: int
    device: Literal["auto", "cpu", "cuda"]
    gpus_per_worker: float
    folder: str | None


def doctor(trial: Trial) -> bool:
    """Print each finding as it is made, and return whether there was no fault."""
    if re.match(r"\w+://([^/]*@|.*\?)", trial.folder or ""):
        raise UserError("--dir: give a URI with no password and no query.")
    if re.match("https?://", trial.address or ""):
        raise UserError(
            "--address: that is Ray's dashboard, and the doctor has to run on the cluster. "
            f"Send it there as a job:\n  {_job_command(trial)}"
        )
    is_sound = True
    for topic, finding in _findings(trial):
        line = f"{finding.level:8}{topic:10}{finding.text}"
        if finding.remedy:
            line += f"\n{'':18}{finding.remedy}"
        print(line, flush=True)
        if finding.level == "fault":
            is_sound = False
    return is_sound


def _findings(trial: Trial) -> Iterator[tuple[str, Finding]]:
    """Run all checks in turn, and yield each finding with its topic."""
    here = {
        "Python": check_python(),
        "Packages": check_packages(),
        "GPUs": check_driver(),
        "Compiler": check_compiler(),
        "Disk": check_disk(trial.folder or "runs"),
    }
    for topic, findings in here.items():
        yield from ((topic, finding) for finding in findings)
    yield from probe("Kernels", _REINSTALL, "kernels")
    yield from probe("Ray", _ray_remedy(trial.address), "cluster", json.dumps(trial))


def _job_command(trial: Trial) -> str:
    """Return the command that runs this trial as a Ray job.

    Ray passes a job's words through a shell again, so text that needs quoting gets a placeholder.
    """
    assert trial.address
    url = trial.address if re.fullmatch(r"https?://[\w.:/-]+", trial.address) else "URL"
    flags = f"--workers {trial.workers}"
    if trial.device != "auto":
        flags += f" --device {trial.device}"
    if trial.gpus_per_worker != 1:
        flags += f" --gpus-per-worker {trial.gpus_per_worker:g}"
    if trial.folder:
        needs_quotes = shlex.quote(trial.folder) != trial.folder
        flags += f" --dir {'FOLDER' if needs_quotes else trial.folder}"
    return f"ray job submit --address {url} -- python -m launch doctor {flags}"


def check_python() -> Iterator[Finding]:
    found = f"{platform.python_version()} on {platform.system()} {platform.machine()}"
    if not re.fullmatch(r"3\.1[12]\.\S+ on Linux x86_64", found):
        yield Finding("fault", found, "Use Python 3.11 or 3.12 on x86-64 Linux, or the Dockerfile.")
    else:
        yield Finding("ok", found)


def check_packages() -> Iterator[Finding]:
    """Compare the installed packages with the pinned versions."""
    found = {name: _version(name) for name in PINNED}
    wrong = [name for name, pin in PINNED.items() if not re.match(rf"{pin}($|[.+])", found[name])]
    for name in wrong:
        remedy = f"Run: pip install '{name}=={PINNED[name]}.*'"
        yield Finding("fault", f"{name} is {found[name] or 'missing'}, not {PINNED[name]}", remedy)
    if _version("fbgemm-gpu-cpu"):
        yield Finding("fault", "fbgemm-gpu-cpu overwrites the files of fbgemm-gpu", _REINSTALL)
    elif not wrong:
        yield Finding("ok", ", ".join(f"{name} {version}" for name, version in found.items()))


def check_driver() -> Iterator[Finding]:
    """List the usable GPUs. An unsupported model is a warning, and a bad driver is a fault."""
    found = gpus.survey()
    for fault in found.faults:
        idle = "The other GPUs are used." if found.usable else "Training here is on the CPU."
        yield Finding("warning" if gpus.SUPPORTED in fault else "fault", fault, idle)
    if found.usable:
        yield Finding("ok", ", ".join(f"{gpu.index}: {gpu.name}" for gpu in found.usable))
    elif not found.faults:
        yield Finding("ok", "none, so training here is on the CPU")


def check_compiler() -> Iterator[Finding]:
    """Look for a C compiler, which Triton needs, as does FBGEMM where there is no driver."""
    if gpus.survey().usable:
        if missing := gpus.missing_build_tool():
            yield Finding("fault", missing)
        else:
            yield Finding("ok", "a C compiler finds Python's headers, as Triton needs")
    elif not shutil.which("cc"):
        text = "there is no C compiler, `cc`, to stand in for the library of NVIDIA's driver"
        yield Finding("fault", text, "Install gcc or clang.")


def check_disk(folder: str) -> Iterator[Finding]:
    """Check the run folder unless it is a URI, the temporary folder, and shared memory."""
    remedies = {folder: "Choose another run.dir.", tempfile.gettempdir(): "Point TMPDIR elsewhere."}
    if "://" in folder:
        del remedies[folder]
    for path, remedy in remedies.items():
        existing, free, file_system = disk_of(path)
        try:
            tempfile.TemporaryFile(dir=existing).close()
        except OSError as error:
            yield Finding("fault", f"cannot write to {existing}: {error.strerror}", remedy)
            continue
        text = f"{format_bytes(free)} free in {existing}, on {file_system}"
        if free < MIN_FREE_BYTES:
            yield Finding("fault", text, f"Free some space. {remedy}")
        else:
            yield Finding("ok", text)
        if path == folder and (file_system in ("tmpfs", "ramfs") or not _has_direct_io(existing)):
            remedy = "For those, set storage.dir to a folder on a local SSD."
            yield Finding("warning", f"{existing} does not suit tables on disk", remedy)
    free_shared = disk_of("/dev/shm").free
    if free_shared < MIN_FREE_BYTES:
        remedy = "Ray and NCCL need more: give a container --shm-size=8g."
        yield Finding("warning", f"{format_bytes(free_shared)} free in /dev/shm", remedy)


def probe(topic: str, remedy: str, *arguments: str) -> Iterator[tuple[str, Finding]]:
    """Run one of `probes` in a child process, and yield its findings with their topics.

    If the child crashes or hangs, that is a fault with this `topic` and `remedy`.
    """
    command = [sys.executable, "-m", "launch.doctor.probes", *arguments]
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True) as process,
    ):
        try:
            for line in _lines(process):
                if line.startswith('["'):  # libraries print too
                    its_topic, *finding = json.loads(line)
                    yield its_topic, Finding(*finding)
        except TimeoutError:
            yield topic, Finding("fault", f"there was no answer in {PROBE_SECONDS} s", remedy)
            return
        if process.returncode:
            errors.seek(0)
            said = errors.read().strip().splitlines()
            last = said[-1] if said else f"the check has crashed, with code {process.returncode}"
            yield topic, Finding("fault", last if len(last) < 800 else f"...{last[-800:]}", remedy)


def _lines(process: "subprocess.Popen[str]") -> Iterator[str]:
    """Yield a process's output until it ends. If it falls silent, kill it and time out."""
    assert process.stdout
    has_timed_out = threading.Event()

    def give_up() -> None:
        has_timed_out.set()
        process.kill()

    while process.returncode is None:
        timer = threading.Timer(PROBE_SECONDS, give_up)
        timer.start()
        try:
            line = process.stdout.readline()
            if not line:
                process.wait()
        finally:
            timer.cancel()
        if has_timed_out.is_set():
            raise TimeoutError
        yield line


def _ray_remedy(address: str | None) -> str:
    if address or os.environ.get("RAY_ADDRESS"):
        return "Check the address and RAY_AUTH_TOKEN, and that all nodes have these same packages."
    return "With RAY_TMPDIR=/tmp, Ray's logs stay under /tmp/ray/session_latest/logs."


def _version(package: str) -> str:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return ""


def _has_direct_io(folder: Path) -> bool:
    with tempfile.NamedTemporaryFile(dir=folder) as file:
        try:
            os.close(os.open(file.name, os.O_RDONLY | os.O_DIRECT))
        except OSError:
            return False
    return True
