"""The peer for checkpoints: `torch.distributed.checkpoint` on stock TorchRec's fastest pipeline."""

import itertools
import multiprocessing
import os
import shutil
import time
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from benchmarks import stock
from benchmarks.stock_models import StockBatch
from trainer.config import Config
from trainer.data.dataset import assemble
from trainer.data.discovery.finding import find_data
from trainer.data.loader.loader import DataLoader
from trainer.data.loader.sampler import Sampler
from trainer.data.transforms.encoder import Encoder

VARIANT = stock.Variant("base", "bf16", "graphed")
WINDOW = 50
WRITERS = 4


def measure(config: Config, scratch: Path) -> None:
    """One process trains and saves. It is then killed, and another restores."""
    context = multiprocessing.get_context("spawn")
    folder = scratch / "stock"
    for work in (_train_and_save, _restore_and_step):
        began, (ours, theirs) = time.monotonic(), context.Pipe()
        (process := context.Process(target=work, args=(config, folder, theirs))).start()
        theirs.close()
        ours.recv()
        seconds = time.monotonic() - began
        process.kill()
        process.join()
    print(f"Stock, from a new process to the next step: {seconds:.1f} s")
    shutil.rmtree(folder)


class _Stock:
    def __init__(self, config: Config, batches: int) -> None:
        self._on_gpu = on_gpu = torch.cuda.is_available()
        os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
        backend = "nccl" if on_gpu else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
        torch.set_float32_matmul_precision("high")
        encoder = Encoder.of(config.data_spec)
        dataset = assemble(find_data(config.data_spec, print).files, {})["train"]
        order = Sampler.for_training(config.data_spec, dataset.rows)
        ours = DataLoader(dataset, order, encoder, None, pinned=on_gpu).epoch(0)
        self._batches = itertools.cycle(
            [StockBatch.of(config, batch) for batch in itertools.islice(ours, batches)]
        )
        variant = VARIANT if on_gpu else stock.Variant("base", "tf32", "eager")
        device = torch.device("cuda:0" if on_gpu else "cpu")
        self._pipeline = stock.build_pipeline(config, variant, device)

    def train(self, steps: int) -> float:
        """Return the milliseconds a step."""
        began = time.perf_counter()
        for _ in range(steps):
            self._pipeline.progress(self._batches)
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()
        return 1000 * (time.perf_counter() - began) / steps

    def state(self) -> dict[str, Tensor]:
        """Return the model and both optimizers' state. On one worker, a shard is a whole table."""
        model = self._pipeline._model
        flat = {}

        def add(name: str, value: Any) -> None:
            if isinstance(value, dict):
                for key, part in value.items():
                    add(f"{name}/{key}", part)
            elif hasattr(value, "local_shards"):
                flat[name] = value.local_shards()[0].tensor.detach()
            else:
                flat[name] = value.detach()

        add("model", model.state_dict())
        add("sparse", model.fused_optimizer.state_dict()["state"])
        add("dense", self._pipeline._optimizer.state_dict()["state"])
        return flat


def _train_and_save(config: Config, folder: Path, done: Connection) -> None:
    peer = _Stock(config, WINDOW)
    between = median([peer.train(WINDOW) for _ in range(8)][2:])
    print(f"Stock, a step between saves: {between:.3f} ms", flush=True)
    # At its best: it copies into pinned memory that it keeps, and writes on several threads.
    pinned = torch.cuda.is_available()
    writer = dcp.FileSystemWriter(folder, thread_count=WRITERS, cache_staged_state_dict=pinned)
    group = dist.new_group(backend="gloo")
    for ordinal in ("first", "second"):
        shutil.rmtree(folder, ignore_errors=True)
        began = time.monotonic()
        written: Any = dcp.async_save(peer.state(), storage_writer=writer, process_group=group)
        pause = time.monotonic() - began
        during = [peer.train(WINDOW)]
        while not written.done():
            during.append(peer.train(WINDOW))
        written.result()
        gb = sum(path.stat().st_size for path in folder.iterdir()) / 1e9
        print(
            f"Stock, {ordinal} async_save: {gb:.2f} GB, paused {pause:.2f} s, written in "
            f"{time.monotonic() - began:.1f} s, at {mean(during):.3f} ms a step",
            flush=True,
        )
    done.send(None)


def _restore_and_step(config: Config, folder: Path, done: Connection) -> None:
    peer = _Stock(config, 2)
    dcp.load(peer.state(), checkpoint_id=folder, no_dist=True)
    peer.train(1)
    done.send(None)
