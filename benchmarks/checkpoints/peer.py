"""The peer for checkpoints: `torch.distributed.checkpoint` on stock TorchRec with CUDA graphs."""

import itertools
import multiprocessing
import shutil
import time
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import mean
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor

from benchmarks.checkpoints.results import Results, SaveCost
from benchmarks.harness.batches import splits_of, training_loader
from benchmarks.harness.report import progress
from benchmarks.stock import pipelines as stock
from benchmarks.stock.models import StockBatch
from benchmarks.stock.variants import Variant
from trainer.config import Config

GPU_VARIANT = Variant("base", "bf16", "graphed")
CPU_VARIANT = Variant("base", "tf32", "eager")
WINDOW = 50  # steps that are timed together
WINDOWS = 8  # before the first save
WARM_UP_WINDOWS = 2
WRITER_THREADS = 4


def measure(config: Config, scratch: Path) -> Results:
    """One process trains and saves. It is then killed, and another restores."""
    folder = scratch / "stock"
    results, _ = _in_new_process(_train_and_save, config, folder)
    _, seconds = _in_new_process(_restore_and_step, config, folder)
    results.figures["from a new process to the next step"] = f"{seconds:.1f} s"
    shutil.rmtree(folder)
    return results


def _in_new_process(
    work: Callable[[Config, Path, Connection], None], config: Config, folder: Path
) -> tuple[Any, float]:
    """Return what `work` sends, and the seconds until it did. Its process is then killed."""
    context = multiprocessing.get_context("spawn")
    began = time.monotonic()
    ours, theirs = context.Pipe()
    process = context.Process(target=work, args=(config, folder, theirs))
    process.start()
    theirs.close()
    sent = ours.recv()
    seconds = time.monotonic() - began
    process.kill()
    process.join()
    return sent, seconds


class _StockTrainer:
    """Stock TorchRec as this process's only worker, training on so many `batches` over and over."""

    def __init__(self, config: Config, cache: Path, batches: int) -> None:
        self._on_gpu = torch.cuda.is_available()
        device = torch.device("cuda:0" if self._on_gpu else "cpu")
        stock.start_lone_group(device)
        torch.set_float32_matmul_precision("high")
        epoch = training_loader(splits_of(config, cache), device).epoch(0)
        self._batches = itertools.cycle(
            [StockBatch.of(config, batch) for batch in itertools.islice(epoch, batches)]
        )
        variant = GPU_VARIANT if self._on_gpu else CPU_VARIANT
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


def _train_and_save(config: Config, folder: Path, parent: Connection) -> None:
    trainer = _StockTrainer(config, folder.parent, WINDOW)
    between = [trainer.train(WINDOW) for _ in range(WINDOWS)][WARM_UP_WINDOWS:]
    step_ms = mean(between)
    figures = {"a step between saves": f"{step_ms:.3f} ms"}
    saves = []
    # At its best: it copies into pinned memory that it keeps, and writes on several threads.
    writer = dcp.FileSystemWriter(
        folder, thread_count=WRITER_THREADS, cache_staged_state_dict=torch.cuda.is_available()
    )
    group = dist.new_group(backend="gloo")
    for ordinal in ("first", "second"):
        shutil.rmtree(folder, ignore_errors=True)
        began = time.monotonic()
        written: Any = dcp.async_save(trainer.state(), storage_writer=writer, process_group=group)
        pause_seconds = time.monotonic() - began
        during = [trainer.train(WINDOW)]
        while not written.done():
            during.append(trainer.train(WINDOW))
        written.result()
        seconds = time.monotonic() - began
        lost_seconds = seconds - len(during) * WINDOW * step_ms / 1000
        gb = sum(path.stat().st_size for path in folder.iterdir()) / 1e9
        saves.append(SaveCost(f"{ordinal} `async_save`", gb, pause_seconds, seconds, lost_seconds))
        progress(saves[-1])
    parent.send(Results("Stock", saves, figures))


def _restore_and_step(config: Config, folder: Path, parent: Connection) -> None:
    trainer = _StockTrainer(config, folder.parent, batches=2)
    dcp.load(trainer.state(), checkpoint_id=folder, no_dist=True)
    trainer.train(1)
    parent.send(None)
