"""Runs a function on several ranks of one process group on this machine, without Ray."""

import os
import pickle
import tempfile
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TypeVar

import torch
import torch.distributed as dist
from torch.multiprocessing.spawn import spawn

from trainer.runtime.comm import Communicator

TIMEOUT = timedelta(minutes=5)

T = TypeVar("T")


def on_ranks(devices: Sequence[torch.device], work: Callable[[Communicator], T]) -> list[T]:
    """Spawn a rank for each device, and return what `work` returns on each.

    If one fails, the others are ended.
    """
    with tempfile.TemporaryDirectory() as folder:
        spawn(_as_worker, (devices, work, Path(folder)), len(devices))
        return [pickle.loads(Path(folder, str(rank)).read_bytes()) for rank in range(len(devices))]


def _as_worker(
    rank: int, devices: Sequence[torch.device], work: Callable[[Communicator], object], folder: Path
) -> None:
    device = devices[rank]
    size = len(devices)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
    os.environ["LOCAL_WORLD_SIZE"] = str(size)  # TorchRec reads it
    if len(set(devices)) < size:
        # NCCL refuses two ranks on one GPU unless it takes them for different hosts.
        os.environ["NCCL_HOSTID"] = f"shardline-{rank}"
    torch.set_num_threads(1)
    gpu = device if device.type == "cuda" else None
    backend = "nccl" if gpu else "gloo"
    if gpu:
        torch.cuda.set_device(gpu)
    store = (folder / "store").as_uri()
    dist.init_process_group(backend, store, TIMEOUT, size, rank, device_id=gpu)
    result = work(Communicator(device, rank, size))
    (folder / str(rank)).write_bytes(pickle.dumps(result))
    dist.barrier()
    dist.destroy_process_group()  # not after a failure, when it could wait for the others forever
