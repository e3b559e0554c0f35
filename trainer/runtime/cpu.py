"""How torch's operators run on a CPU: on how many threads, and by which library."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_CPU = torch.cpu.get_capabilities()
# Only AMD's CPUs have SSE4a.
_PREFERS_ONEDNN = _CPU.get("sse4a") and _CPU.get("avx512_f") and not _CPU.get("amx_tile")
# `torch.set_num_threads` would also rebuild a thread pool, and empty oneDNN's caches.
_set_openmp_threads = ctypes.CDLL(torch._C.__file__).omp_set_num_threads


@contextmanager
def one_thread() -> Iterator[None]:
    """Run the block's operators on the calling thread alone.

    OpenMP's threads sleep between operators, and waking them costs a short one more than it gains.
    """
    before = torch.get_num_threads()
    _set_openmp_threads(1)
    try:
        yield
    finally:
        _set_openmp_threads(before)


@contextmanager
def fastest_products() -> Iterator[None]:
    """Within the block, multiply large fp32 matrices by the faster library for this CPU.

    torch calls MKL, which is half as fast as oneDNN on AMD's CPUs with AVX-512. torch turns to
    oneDNN only if that is allowed to round to bf16, which it does only with AMX. So without AMX,
    the permission changes the library and not the precision. Each call costs 10 microseconds more.
    """
    settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before = settings.fp32_precision
    if _PREFERS_ONEDNN:
        settings.fp32_precision = "bf16"
    try:
        yield
    finally:
        settings.fp32_precision = before
