"""How a worker picks its device, finds its peers and forms a `torch.distributed` process group."""

import os
import socket
import sys
import threading
import uuid
from datetime import timedelta
from ipaddress import ip_address
from pathlib import Path

import psutil
import ray
import torch
import torch.distributed as dist

from actors.cluster.connection import Embedded
from actors.cluster.placement import Bundle
from trainer.core import network, stalls
from trainer.core.sections.cluster import ClusterConfig
from trainer.runtime.comm import Communicator, detecting_lost_peers

# Where the workers find each other: a file, or the first worker's address and port.
Rendezvous = Path | tuple[str, int]


class Member:
    """One worker's membership of the process group, with its device and its node's address."""

    def __init__(self, bundle: Bundle, config: ClusterConfig, embedded: Embedded | None) -> None:
        self._config = config
        self._rank = bundle.rank
        self._embedded = embedded
        # Ray's address for a node may be a host name.
        self.address = str(socket.getaddrinfo(ray.util.get_node_ip_address(), None)[0][4][0])
        self.device = torch.device(f"cuda:{bundle.gpu}" if config.device == "cuda" else "cpu")
        interfaces = psutil.net_if_addrs().keys() - {"lo"}  # no other node can reach loopback
        os.environ.update(network.adopted(bundle.network, os.environ, interfaces))

    def open_rendezvous(self) -> Rendezvous:
        """Create the rendezvous. Only rank 0 does this, and the driver passes it on to all."""
        if self._embedded:
            # torch's TCP store would query the name server.
            return self._embedded.scratch / uuid.uuid4().hex
        # Left to itself, torch would listen on every address of the node.
        family = socket.AF_INET6 if ip_address(self.address).version == 6 else socket.AF_INET
        self._listener = socket.create_server((self.address, 0), family=family)
        return self._listener.getsockname()[:2]

    def join(self, rendezvous: Rendezvous | None, size: int) -> Communicator:
        """Form the group with the other workers. A single worker has no rendezvous and no group."""
        if self.device.type == "cuda":
            use_in_every_thread(self.device)
        if rendezvous:
            # NCCL busy-polls for its peers with no timeout, which would pass for progress.
            with detecting_lost_peers(), stalls.timed("forming the process group"):
                self._form_group(rendezvous, size)
        return Communicator(self.device, self._rank, size)

    def _form_group(self, rendezvous: Rendezvous, size: int) -> None:
        # Gloo would go by the host name, which often resolves to an address that no peer can reach.
        for interface, addresses in psutil.net_if_addrs().items():
            if any(entry.address == self.address for entry in addresses):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if ip_address(self.address).is_loopback:
            os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
        if self._config.gpus_per_worker < 1:
            # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
            os.environ["NCCL_HOSTID"] = f"shardline-{self._rank}"

        timeout = timedelta(seconds=self._config.timeout_seconds)
        store: dist.Store
        if isinstance(rendezvous, Path):
            store = dist.FileStore(str(rendezvous), size)
        else:
            is_master = self._rank == 0
            listener = self._listener.detach() if is_master else None
            store = dist.TCPStore(*rendezvous, size, is_master, timeout, master_listen_fd=listener)
        on_gpu = self.device.type == "cuda"
        dist.init_process_group(
            "nccl" if on_gpu else "gloo",
            store=store,
            rank=self._rank,
            world_size=size,
            timeout=timeout,
            device_id=self.device if on_gpu else None,
        )


def use_in_every_thread(gpu: torch.device) -> None:
    """Make `gpu` the current device of this thread, and of every thread that Python starts later.

    A new thread begins on GPU 0, which is another worker's. Pinning memory or polling an event
    there would create a CUDA context, and take that much of the GPU's memory.
    """

    def before_first_call(*_: object) -> None:
        sys.setprofile(None)
        torch.cuda.set_device(gpu)

    torch.cuda.set_device(gpu)
    threading.setprofile(before_first_call)
