"""The workers that `shardline doctor` starts to check a cluster.

They are placed and grouped just as a training run's are. They then check the kernels, the shared
folder and the collectives.
"""

import os
import re
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from actors.cluster import placement
from actors.cluster.calls import Calls
from actors.cluster.connection import Embedded
from actors.cluster.process_group import Rendezvous
from actors.tracking.run_folder import probe_in
from actors.train.worker import THREADS, Worker
from trainer.core import stalls
from trainer.core.errors import RunError, UserError
from trainer.core.sections.cluster import ClusterConfig
from trainer.embeddings.tables.self_check import check_fbgemm, check_triton
from trainer.io.access import NoAccess
from trainer.io.folder import Folder, reason

MESSAGE_BYTES = {"cuda": 2**26, "cpu": 2**23}  # of each worker
REPEATS = 5


@dataclass(frozen=True)
class Timing:
    """The time of one collective, with bandwidths as nccl-tests defines them, in bytes a second."""

    name: str
    workers: int
    bytes: int  # that each worker puts in
    seconds: float

    @property
    def algorithm_bandwidth(self) -> float:
        return self.bytes / self.seconds

    @property
    def bus_bandwidth(self) -> float:
        """The rate on each worker's link, which can be compared with the link's speed."""
        passes = 2 if self.name == "all-reduce" else 1
        return self.algorithm_bandwidth * passes * (self.workers - 1) / self.workers


class Examiner(Worker):
    """A worker that runs the doctor's checks instead of training."""

    def check_kernels(self) -> str:
        """Check the embedding kernels on this worker's device, and return the device's name."""
        device = self._member.device
        if device.type == "cpu":
            check_fbgemm(device)
            return "the CPU"
        with torch.cuda.device(device):
            check_fbgemm(device)
            check_triton(device)
        return torch.cuda.get_device_name(device)

    def try_folder(self, folder: Folder, token: str) -> str | None:
        """Read the driver's probe, and write one too. Return what is wrong, if anything."""
        try:
            self.check_shared(folder, token)
            with probe_in(folder):
                return None
        except NoAccess as error:
            return str(error).removeprefix("run.dir: ").rstrip(".")
        except UserError:
            return f"{self._member.address} cannot see it"
        except OSError as error:
            return f"{self._member.address} cannot write to it: {reason(error)}"

    def exchange(self, rendezvous: Rendezvous, size: int) -> tuple[list[Timing], list[str]]:
        """Form the group, and check and time both collectives. Also return the transports."""
        with tempfile.TemporaryDirectory(prefix="shardline-") as folder:
            log = Path(folder, "nccl.log")
            log.touch()
            os.environ["NCCL_DEBUG"] = "INFO"
            os.environ["NCCL_DEBUG_SUBSYS"] = "INIT,P2P,SHM,NET"
            os.environ["NCCL_DEBUG_FILE"] = str(log)
            try:
                self._peers = self._member.join(rendezvous, size)
                with stalls.timed("an exchange"):
                    timings = [self._all_to_all(), self._all_reduce()]
            except RuntimeError as error:
                warnings = re.findall(r"NCCL WARN .*", log.read_text(errors="replace"))
                raise RunError(" ".join([str(error), *warnings[:2]])) from None
            if self._peers.device.type == "cpu":
                return timings, [f"Gloo over {os.getenv('GLOO_SOCKET_IFNAME', 'its default')}"]
            return timings, nccl_transports(log.read_text(errors="replace"))

    def _all_to_all(self) -> Timing:
        rank = self._peers.rank
        size = self._peers.size
        pattern = self._pattern().view(size, -1)
        ranks = torch.arange(size, device=pattern.device)[:, None]
        # Each value encodes its sender, its receiver and its position.
        sent = (pattern[0] + rank * size + ranks).flatten()
        splits = [pattern.shape[1]] * size
        received = self._peers.all_to_all(sent, splits, splits)
        self._compare("all-to-all", received, (pattern[0] + ranks * size + rank).flatten())
        return self._time("all-to-all", sent, lambda: self._peers.all_to_all(sent, splits, splits))

    def _all_reduce(self) -> Timing:
        size = self._peers.size
        pattern = self._pattern()
        values = pattern + self._peers.rank
        self._peers.all_reduce(values)
        self._compare("all-reduce", values, pattern * size + sum(range(size)))
        values.zero_()
        return self._time("all-reduce", values, lambda: self._peers.all_reduce(values))

    def _pattern(self) -> Tensor:
        """Return a message of small whole numbers, whose sums are exact in fp32."""
        device = self._peers.device
        size = self._peers.size
        length = MESSAGE_BYTES[device.type] // 4 // size * size
        return (torch.arange(length, device=device) % 251).float()

    def _compare(self, name: str, found: Tensor, expected: Tensor) -> None:
        if wrong := int((found != expected).sum()):
            raise RunError(
                f"The {name} gave worker {self._peers.rank}, on {self._member.address}, "
                f"{wrong:,} wrong values of {len(found):,}."
            )

    def _time(self, name: str, message: Tensor, collective: Callable[[], object]) -> Timing:
        # A small all-reduce makes all workers start together.
        barrier = message.new_zeros(1)
        self._peers.all_reduce(barrier)
        barrier.item()
        began = time.perf_counter()
        for _ in range(REPEATS):
            collective()
        barrier.item()  # waits for the GPU
        seconds = (time.perf_counter() - began) / REPEATS
        return Timing(name, self._peers.size, message.nbytes, seconds)


def nccl_transports(log: str) -> list[str]:
    """Return the transports that NCCL's log names, such as `NET/IB over mlx5_0`."""
    found = set()
    for kind, variant in re.findall(r" via (P2P|SHM|NET|COLLNET)/([^/\n]+)", log):
        name = kind if kind == "SHM" else f"{kind}/{variant.strip()}"
        listed = " ".join(re.findall(rf"{re.escape(name)} : Using(.*)", log))
        devices = sorted(set(re.findall(r"\[\d+](\w[\w.-]*):", listed)))
        found.add(f"{name} over {', '.join(devices)}" if devices else name)
    if "/GDRDMA" in log:
        found.add("GPUDirect RDMA")
    return sorted(found)


class Examiners:
    """The doctor's handle on all examiners. Each method runs one check on every one of them."""

    def __init__(self, calls: Calls, nodes: int) -> None:
        self._calls = calls
        self.nodes = nodes

    def check_kernels(self) -> list[str]:
        """Return each worker's device."""
        return self._calls.each("check_kernels")

    def try_folder(self, folder: Folder) -> list[str]:
        """Return what is wrong on each node that does not share it with the driver."""
        with _removing_new_folders(folder), probe_in(folder) as token:
            faults = self._calls.each("try_folder", folder, token)
        return list(dict.fromkeys(filter(None, faults)))

    def exchange(self) -> tuple[list[Timing], list[str]]:
        """Return the slowest worker's timing of each collective, and all transports in use."""
        (rendezvous,) = self._calls.gather({self._calls.call(0, "open_rendezvous"): 0})
        answers = self._calls.each("exchange", rendezvous, len(self._calls.ranks))
        by_collective = zip(*(timings for timings, _ in answers), strict=True)
        slowest = [max(timings, key=lambda timing: timing.seconds) for timings in by_collective]
        return slowest, sorted({name for _, transports in answers for name in transports})


@contextmanager
def start_examiners(config: ClusterConfig, embedded: Embedded | None) -> Iterator[Examiners]:
    """Start `config.workers` examiners, which end when the block is left."""
    assert config.workers
    needs = placement.worker_needs(config)
    with placement.reserved(needs, config.workers, config.wait_seconds) as reservation:
        if not reservation:
            raise UserError(f"--workers: {placement.shortage(needs, f'{config.workers} workers')}")
        actors = reservation.start(Examiner, THREADS, config, embedded)
        nodes = [bundle.node for bundle in reservation.bundles]
        yield Examiners(Calls(config, actors, nodes), len(set(nodes)))


@contextmanager
def _removing_new_folders(folder: Folder) -> Iterator[None]:
    """On exit, remove the folder and its parents, as far as they are new and empty."""
    new = []
    # The root and a bucket end the search.
    while str(folder) and not str(folder.parent).endswith(":"):
        if folder.parent.is_taken(folder.name):
            break
        new.append(folder)
        folder = folder.parent
    try:
        yield
    finally:
        for made in new:
            with suppress(OSError):
                made.remove_if_empty()
