"""The host's time for issuing work to a GPU, without its waits for that work or for other ranks."""

import ctypes
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor

from trainer.pipeline.lanes import InlineLane

_CU_CTX_SCHED_BLOCKING_SYNC = 4
PROBE_CYCLES = 2**28  # of the GPU: about 0.15 s


class Seconds(NamedTuple):
    """A moment, or a length of time, on each of three clocks."""

    cpu: float  # of the threads that issue work, outside the waits
    unwaited: float  # by the wall clock, outside the waits
    wall: float


class HostClock:
    """Times the threads that issue work: Python's and autograd's, but not NCCL's or Gloo's."""

    def __init__(self, device: torch.device) -> None:
        self._autograd_thread = _autograd_thread(device)
        self._cpu_by_thread: dict[int, float] = {}  # a thread that has ended keeps its last reading
        self._cpu_waited = 0.0
        self._wall_waited = 0.0

    def read(self) -> Seconds:
        python_threads = (thread.native_id for thread in threading.enumerate())
        for thread in {self._autograd_thread, *filter(None, python_threads)}:
            clock_id = ~thread << 3 | 6  # Linux's number for that thread's CPU clock
            with suppress(OSError):  # the thread has ended
                self._cpu_by_thread[thread] = time.clock_gettime(clock_id)
        cpu = sum(self._cpu_by_thread.values())
        wall = time.perf_counter()
        return Seconds(cpu - self._cpu_waited, wall - self._wall_waited, wall)

    @contextmanager
    def without_waits(self) -> Iterator[None]:
        """Stop the clock within the calls that wait, whether they sleep or spin.

        Shardline's host waits only in `InlineLane.wait`. TorchRec reads sizes back from the GPU,
        and copies lists to it, either of which waits for the stream. Nothing may compile meanwhile,
        as this patches torch.
        """

        def reads_back(tensor: Tensor, *_: Any, **__: Any) -> bool:
            return tensor.is_cuda

        def copies_in(*_: Any, device: Any = None, **__: Any) -> bool:
            return str(device).startswith("cuda")

        # Each function that may wait, with a test of its arguments for whether it does.
        waits: list[tuple[object, str, Callable[..., bool]]] = [
            (InlineLane, "wait", lambda *_: True),
            *((Tensor, name, reads_back) for name in ("tolist", "item", "cpu")),
            (torch, "tensor", copies_in),
        ]
        with ExitStack() as stack:
            for owner, name, when in waits:
                untimed = self._untimed(getattr(owner, name), when)
                stack.enter_context(patch.object(owner, name, untimed))
            yield

    def missed_waits(self, step: Callable[[], object]) -> set[str]:
        """Take a step on a GPU, and return each FILE:LINE that waited while the clock ran."""
        with self.without_waits(), warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                step()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        waits = (each for each in caught if "called a synchronizing" in str(each.message))
        return {f"{each.filename}:{each.lineno}" for each in waits if each.filename != __file__}

    def _untimed(self, function: Callable[..., Any], when: Callable[..., bool]) -> Any:
        """Wrap `function` so that the calls for which `when` is true count as waits."""

        def call(*arguments: Any, **options: Any) -> Any:
            if not when(*arguments, **options):
                return function(*arguments, **options)
            wall = time.perf_counter()
            cpu = time.thread_time()
            result = function(*arguments, **options)
            self._cpu_waited += time.thread_time() - cpu
            self._wall_waited += time.perf_counter() - wall
            return result

        return call


def sleep_in_waits(device: torch.device) -> float:
    """Have CUDA's waits sleep, so that any which `HostClock` misses cost no CPU time.

    Return the share of a trial wait that this thread still spent on the CPU. CUDA does not promise
    this for events, which only Shardline waits for.
    """
    driver = ctypes.CDLL("libcuda.so.1")
    handle = ctypes.c_int()
    probe = torch.zeros(1, device=device)
    probe.tolist()
    error = driver.cuDeviceGet(ctypes.byref(handle), device.index)
    if not error:
        error = driver.cuDevicePrimaryCtxSetFlags_v2(handle, _CU_CTX_SCHED_BLOCKING_SYNC)
    if error:
        warnings.warn(f"CUDA's waits may spin: the driver gave error {error}.", stacklevel=1)
    torch.cuda._sleep(PROBE_CYCLES)
    wall = time.perf_counter()
    cpu = time.thread_time()
    probe.tolist()
    return (time.thread_time() - cpu) / (time.perf_counter() - wall)


def cpu_clock_tick() -> float:
    """Return the seconds by which a thread's CPU time moves. Some sandboxes only sample it."""

    def next_reading() -> float:
        last = time.thread_time()
        while (now := time.thread_time()) == last:
            pass
        return now

    first = next_reading()
    return next_reading() - first


def _autograd_thread(device: torch.device) -> int:
    """Return the thread that runs this device's backward passes: on a CPU, the caller."""
    found: list[int] = []
    leaf = torch.zeros((), device=device, requires_grad=True)
    leaf.register_hook(lambda _: found.append(threading.get_native_id()))
    leaf.neg().backward()
    return found[0]
