"""Which of this machine's GPUs Shardline can use. Importing this loads neither torch nor CUDA."""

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
ASK_SECONDS = 120

_LIBRARY = "libcuda.so.1"
_NO_DEVICE_ERRORS = 34, 100  # the toolkit's stub library, and a driver with no visible GPU
_CAPABILITY_ATTRIBUTES = 75, 76


@dataclass(frozen=True)
class Gpu:
    """One GPU, as CUDA numbers it under this process's CUDA_VISIBLE_DEVICES."""

    index: int
    uuid: str
    name: str


@dataclass(frozen=True)
class Survey:
    """A machine's usable GPUs, and a sentence on each kind of GPU that is not."""

    usable: tuple[Gpu, ...] = ()
    faults: tuple[str, ...] = ()


def has_kernels(major: int, minor: int) -> bool:
    """Return whether FBGEMM runs on a GPU of this compute capability."""
    return major == 8 or (major, minor) in ((9, 0), (10, 0))


def survey() -> Survey:
    """Ask NVIDIA's driver, in another process, so that CUDA is not initialised in this one.

    NVML would need no process, but it numbers unlike GPUs differently from CUDA, and knows
    nothing of a container's compatibility libraries.
    """
    return _survey(os.environ.get("CUDA_VISIBLE_DEVICES"), os.environ.get("LD_LIBRARY_PATH"))


@cache
def _survey(*settings: str | None) -> Survey:
    """The `settings` are those on which the answer depends."""
    try:
        # A server that embeds Python has no interpreter to start.
        answer = _ask_in_child() if "python" in Path(sys.executable or "").name else _ask()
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


def _ask_in_child() -> dict[str, Any]:
    program = (
        "import json, sys; sys.path[:0] = sys.argv[1:]; "
        "from trainer.runtime import gpus; print(json.dumps(gpus._ask()))"
    )
    command = [sys.executable, "-I", "-S", "-c", program, str(Path(__file__).parents[2])]
    done = subprocess.run(command, capture_output=True, timeout=ASK_SECONDS, check=True)
    return dict(json.loads(done.stdout))


def _ask() -> dict[str, Any]:
    """Return what the driver says."""
    try:
        cuda = ctypes.CDLL(_LIBRARY)
    except OSError:
        return {"gpus": []}
    if error := cuda.cuInit(0):
        return {"gpus": []} if error in _NO_DEVICE_ERRORS else {"error": error}

    def number(function: Callable[..., int], *arguments: int) -> int:
        value = ctypes.c_int()
        if error := function(ctypes.byref(value), *arguments):
            raise OSError(f"CUDA error {error}")
        return value.value

    gpus = []
    for index in range(number(cuda.cuDeviceGetCount)):
        device = number(cuda.cuDeviceGet, index)
        name = ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        identifier = ctypes.create_string_buffer(16)
        cuda.cuDeviceGetUuid(identifier, device)
        capability = [number(cuda.cuDeviceGetAttribute, n, device) for n in _CAPABILITY_ATTRIBUTES]
        gpus.append([f"GPU-{uuid.UUID(bytes=identifier.raw)}", name.value.decode(), *capability])
    return {"cuda": number(cuda.cuDriverGetVersion) // 1000, "gpus": gpus}


def explain(
    usable: int, faults: Sequence[str], demanded_by: str | None, warn: Callable[[str], None]
) -> None:
    """Say why some GPUs stay idle. If a setting demands GPUs and all are unfit, refuse it."""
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
    """Triton compiles a Python extension at its first use. Say what that lacks here, if any."""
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
