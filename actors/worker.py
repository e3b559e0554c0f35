"""A worker: a thin Ray actor that owns one GPU, or some CPU cores, and runs a Trainer on it."""

import os
import shutil
import socket
from collections.abc import Iterator
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path

import psutil
import ray
import torch
import torch.distributed as dist
from ray._common.utils import get_system_memory

from actors.cluster import Embedded
from actors.placement import Seat
from trainer.checkpoint.manifest import Chunk
from trainer.config import ClusterConfig, Config
from trainer.data.cache import convert
from trainer.data.dataset import File
from trainer.data.encoder import Encoder
from trainer.data.parquet import Source
from trainer.data.splits import Splits
from trainer.embeddings.plan import Machine, Plan
from trainer.errors import UserError
from trainer.meter import Report
from trainer.peers import Peers
from trainer.trainer import Trainer

# Where the workers find each other: a file, or the first worker's address and port.
Rendezvous = Path | tuple[str, int]


class Worker:
    def __init__(
        self, config: ClusterConfig, rank: int, seat: Seat, embedded: Embedded | None
    ) -> None:
        self._config, self._rank, self._seat = config, rank, seat
        # Ray's address for a node may be a host name.
        self._address = str(socket.getaddrinfo(ray.util.get_node_ip_address(), None)[0][4][0])
        # Ray shows an actor only its own GPU.
        self._device = torch.device("cuda:0" if config.device == "cuda" else "cpu")
        self._embedded = embedded
        if embedded:
            os.environ["HOME"] = str(embedded.user_home)
        node = next(node for node in ray.nodes() if node["NodeID"] == seat.node)
        cores = min(int(node["Resources"]["CPU"]), len(os.sched_getaffinity(0)))
        torch.set_num_threads(max(cores // seat.neighbours, 1))

    def describe(self, storage: Path) -> Machine:
        if self._device.type == "cuda":
            whole = torch.cuda.get_device_properties(self._device).total_memory
            memory = int(whole * self._config.gpus_per_worker)
        else:
            memory = get_system_memory() // self._seat.neighbours
        existing = next(
            folder for folder in (storage, *storage.parents) if os.access(folder, os.F_OK)
        )
        mounts = {
            Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)
        }
        above = [existing.resolve(), *existing.resolve().parents]
        file_system = next((mounts[folder] for folder in above if folder in mounts), "unknown")
        disk = shutil.disk_usage(existing).free, file_system
        return Machine(self._seat.node, self._device.type, memory, get_system_memory(), *disk)

    def check_shared(self, path: Path) -> None:
        if not path.exists():
            raise UserError(
                f"run.dir: the node {self._address} cannot see {path.parent}. "
                "Choose a folder that all nodes share."
            )

    def convert(self, file: File, encoder: Encoder, cache: Path) -> Source:
        return convert(file, encoder, cache)

    def open_rendezvous(self) -> Rendezvous:
        if self._embedded:
            return self._embedded.rendezvous  # torch's TCP store would query the name server
        # Left to itself, torch would listen on every address of the node.
        family = socket.AF_INET6 if ip_address(self._address).version == 6 else socket.AF_INET
        self._listener = socket.create_server((self._address, 0), family=family)
        return self._listener.getsockname()[:2]

    def build(
        self, config: Config, plan: Plan, splits: Splits, rendezvous: Rendezvous | None
    ) -> None:
        size = len(plan.machines)
        if self._device.type == "cuda":
            torch.cuda.set_device(self._device)
        if rendezvous:
            self._join(rendezvous, size)
        self._trainer = Trainer(config, plan, splits, Peers(self._device, self._rank, size))

    def train(self, until: int) -> Iterator[Report]:
        yield from self._trainer.train(until)

    def evaluate(self, split: str) -> Report:
        return self._trainer.evaluate(split)

    def save(self, folder: Path) -> list[Chunk]:
        return self._trainer.save(folder)

    def _join(self, rendezvous: Rendezvous, size: int) -> None:
        # Gloo would go by the host name, which often resolves to an address that no peer can reach.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(entry.address == self._address for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if ip_address(self._address).is_loopback:
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        if self._config.gpus_per_worker < 1:
            # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            os.environ["NCCL_HOSTID"] = f"shardline-{self._rank}"

        timeout = timedelta(seconds=self._config.timeout_seconds)
        store: dist.Store
        if isinstance(rendezvous, Path):
            store = dist.FileStore(str(rendezvous), size)
        else:
            host = self._rank == 0
            listener = self._listener.detach() if host else None
            store = dist.TCPStore(*rendezvous, size, host, timeout, master_listen_fd=listener)
        on_gpu = self._device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=self._rank,
            world_size=size,
            timeout=timeout,
            device_id=self._device if on_gpu else None,
        )
