"""Finds which of this machine's GPUs Shardline can use, and says why it cannot use the others.

It asks NVIDIA's driver through ctypes. Importing this module loads neither torch nor CUDA.
"""

import ctypes
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from trainer.core.errors import UserError

# FBGEMM's wheel has code for sm_80, which runs on any 8.x, and for sm_90a and sm_100a, which run
# only on exactly those. It has no PTX that the driver could compile for another GPU.
SUPPORTED = "8.x, 9.0 and 10.0"
LEAST_CUDA = 13
LEAST_DRIVER = 580  # the first with that CUDA
QUERY_SECONDS = 120  # how long the driver may take to answer

_LIBRARY = "libcuda.so.1"
_NO_DEVICE_ERRORS = 34, 100  # the toolkit's stub library, and a driver with no visible GPU
_CAPABILITY_ATTRIBUTES = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


@dataclass(frozen=True)
class Gpu:
    """One GPU, as CUDA numbers it under this process's CUDA_VISIBLE_DEVICES."""

    index: int
    uuid: str
    name: str


@dataclass(frozen=True)
class Survey:
    """A machine's usable GPUs, and a sentence on each kind of GPU that is not usable."""

    usable: tuple[Gpu, ...] = ()
    faults: tuple[str, ...] = ()


def has_kernels(major: int, minor: int) -> bool:
    """Return whether FBGEMM runs on a GPU of this compute capability."""
    return major == 8 or (major, minor) in ((9, 0), (10, 0))


def survey() -> Survey:
    """Return this machine's GPUs. A child process asks, so that CUDA is not initialised here.

    NVML would need no process, but it numbers GPUs of mixed models differently from CUDA, and knows
    nothing of a container's compatibility libraries.
    """
    return _survey(os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("LD_LIBRARY_PATH"))


@cache
def _survey(*settings: str | None) -> Survey:
    """Make the survey. `settings` is only the cache's key: the variables that affect the answer."""
    try:
        # A server that embeds Python has no interpreter to start.
        has_interpreter = "python" in Path(sys.executable or "").name
        answer = _query_driver_in_child() if has_interpreter else _query_driver()
    except (subprocess.SubprocessError, OSError):
        return Survey(faults=("NVIDIA's driver hangs or crashes. See what nvidia-smi says.",))
    if error := answer.get("error"):
        fault = (
            f"NVIDIA's driver does not start, with CUDA error {error}. See what nvidia-smi says: "
            "reboot after an update, and give a container --gpus all."
        )
        return Survey(faults=(fault,))
    usable = []
    faults = []
    for index, (identifier, name, major, minor) in enumerate(answer["gpus"]):
        if not has_kernels(major, minor):
            faults.append(
                f"{name} has compute capability {major}.{minor}, and FBGEMM has kernels only for "
                f"{SUPPORTED}."
            )
        elif answer["cuda"] < LEAST_CUDA:
            faults.append(
                f"The driver of {name} is for CUDA {answer['cuda']}, not {LEAST_CUDA}. Install "
                f"NVIDIA's driver {LEAST_DRIVER} or later."
            )
        else:
            usable.append(Gpu(index, identifier, name))
    return Survey(tuple(usable), tuple(dict.fromkeys(faults)))


def _query_driver_in_child() -> dict[str, Any]:
    program = (
        "import json, sys; sys.path[:0] = sys.argv[1:]; "
        "from trainer.runtime import gpus; print(json.dumps(gpus._query_driver()))"
    )
    command = [sys.executable, "-I", "-S", "-c", program, str(Path(__file__).parents[2])]
    done = subprocess.run(command, capture_output=True, timeout=QUERY_SECONDS, check=True)
    return dict(json.loads(done.stdout))


def _query_driver() -> dict[str, Any]:
    """Return the driver's answer, in a form that can be sent as JSON.

    It has either "error", a CUDA error code, or "gpus", with [uuid, name, major, minor] for each.
    If the driver has started, "cuda" is the major version of CUDA that it supports.
    """
    try:
        cuda = ctypes.CDLL(_LIBRARY)
    except OSError:
        return {"gpus": []}
    if error := cuda.cuInit(0):
        return {"gpus": []} if error in _NO_DEVICE_ERRORS else {"error": error}

    def query_int(function: Callable[..., int], *arguments: int) -> int:
        value = ctypes.c_int()
        if error := function(ctypes.byref(value), *arguments):
            raise OSError(f"CUDA error {error}")
        return value.value

    gpus = []
    for index in range(query_int(cuda.cuDeviceGetCount)):
        device = query_int(cuda.cuDeviceGet, index)
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        identifier = ctypes.create_string_buffer(16)
        cuda.cuDeviceGetUuid(identifier, device)
        capability = [
            query_int(cuda.cuDeviceGetAttribute, attribute, device)
            for attribute in _CAPABILITY_ATTRIBUTES
        ]
        gpus.append([f"GPU-{uuid.UUID(bytes=identifier.raw)}", name.value.decode(), *capability])
    return {"cuda": query_int(cuda.cuDriverGetVersion) // 1000, "gpus": gpus}


def report_unusable(
    usable: int, faults: Sequence[str], demanded_by: str | None, warn: Callable[[str], None]
) -> None:
    """Warn of the GPUs that stay idle, given the number of usable ones and the others' faults.

    `demanded_by` names the setting that insists on a GPU, if any. Having none is then an error.
    """
    if not faults:
        return
    why = " ".join(faults)
    if usable:
        warn(f"Some GPUs are left out. {why}")
    elif demanded_by:
        raise UserError(f"{demanded_by}: no GPU can be used. {why} Or choose the device cpu.")
    else:
        warn(f"Using the CPU. {why}")


def missing_build_tool() -> str | None:
    """Say what this machine lacks, if anything, to compile Triton's Python extension."""
    names = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    compiler = next(filter(None, map(shutil.which, names)), None)
    if not compiler:
        return f"Triton's GPU kernels need a C compiler. Install {' or '.join(names)}."
    headers = sysconfig.get_path("include", "posix_prefix")
    command = [compiler, "-E", f"-I{headers}", "-xc", "-"]
    if subprocess.run(command, input=b"#include <Python.h>", capture_output=True).returncode:
        version = sysconfig.get_python_version()
        return (
            f"Triton's GPU kernels need Python's headers, and {compiler} cannot include Python.h "
            f"from {headers}. Install python{version}-dev, or python{version}-devel."
        )
    return None
