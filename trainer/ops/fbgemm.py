"""Imports FBGEMM on any machine. Import this module before fbgemm_gpu or torchrec.

FBGEMM's one published build links NVIDIA's management library, which only comes with a GPU driver.
Where that is absent, a stand-in of the same name lets the build load and run its CPU kernels.
"""

import ctypes
import logging
import os
import subprocess

import torch

from trainer.core.errors import UserError
from trainer.io.scratch import scratch_folder

_NVML = "libnvidia-ml.so.1"
_NVML_FUNCTIONS = (
    "nvmlInit_v2",
    "nvmlDeviceGetCount_v2",
    "nvmlDeviceGetHandleByIndex_v2",
    "nvmlDeviceGetPciInfo_v3",
    "nvmlDeviceGetNvLinkState",
    "nvmlDeviceGetNvLinkRemotePciInfo_v2",
)
_DRIVER_NOT_LOADED = 9


def _load_nvml_stand_in() -> None:
    source = "".join(f"int {f}(void) {{ return {_DRIVER_NOT_LOADED}; }}\n" for f in _NVML_FUNCTIONS)
    with scratch_folder() as folder:
        library = f"{folder}/{_NVML}"
        command = ["cc", "-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,{_NVML}", "-o", library]
        env = os.environ | {"TMPDIR": str(folder)}  # for what a killed compiler would leave
        try:
            subprocess.run([*command, "-xc", "-"], input=source, text=True, check=True, env=env)
        except FileNotFoundError:
            raise UserError(
                "A machine without an NVIDIA driver needs a C compiler, `cc`. Install gcc or clang."
            ) from None
        ctypes.CDLL(library)


try:
    ctypes.CDLL(_NVML)
except OSError:
    _load_nvml_stand_in()

# This FBGEMM release is missing from its own compatibility table, and warns of it a dozen times.
logging.getLogger().addFilter(lambda record: "_fbgemm_torch_compat_table" not in str(record.msg))

from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType  # noqa: E402
from fbgemm_gpu.split_table_batched_embeddings_ops_common import (  # noqa: E402
    BoundsCheckMode,
    EmbeddingLocation,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (  # noqa: E402
    ComputeDevice,
    SplitTableBatchedEmbeddingBagsCodegen,
)

ops = torch.ops.fbgemm

__all__ = [
    "BoundsCheckMode",
    "ComputeDevice",
    "EmbOptimType",
    "EmbeddingLocation",
    "SparseType",
    "SplitTableBatchedEmbeddingBagsCodegen",
    "ops",
]
