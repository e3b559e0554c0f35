"""Shardline's side of the checkpoint benchmark: runs that save, resume and lose their worker."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from statistics import mean, median
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch

from benchmarks.checkpoints.results import Results, SaveCost
from benchmarks.harness import command
from benchmarks.harness.batches import splits_of
from benchmarks.harness.report import progress
from launch.config.loader import load_config
from trainer.config import Config
from trainer.data.loader.loaders import Loaders
from trainer.data.synthetic import generate
from trainer.embeddings.plan import Machine
from trainer.embeddings.storage.table_group import TableGroup
from trainer.io.run_files import PLAN
from trainer.planner.planner import make_plan
from trainer.runtime.comm import Communicator
from trainer.training.schedules import pipeline_depth
from trainer.training.trainer import Trainer

FILE_BATCHES = 50  # in each generated file
SWEEP_BATCHES = 16  # which together touch every row
SHORT_INTERVAL = 100  # steps between two saves
LONG_INTERVAL = 1000
WINDOW = 100  # steps that are timed together
WARM_UP_STEPS = 200
SAVE_AT = 4000  # the step of the save during which steps are timed
TRACKING_WINDOWS = 42  # alternately with and without dirty tracking; the first two warm up
STUCK_SECONDS = 600


class Runs:
    """Runs of one recipe on one worker, with their data under `data` and folders in `scratch`."""

    def __init__(self, recipe: str, overrides: list[str], data: Path, scratch: Path) -> None:
        self._recipe = recipe
        self._data = data
        self._scratch = scratch
        self._overrides = [*overrides, "wandb.mode=disabled", "cluster.workers=1"]
        self._config = load_config(recipe, self._overrides)

    def config_over(self, batches: int) -> Config:
        """Generate so many batches, and return the config that trains on them."""
        return load_config(self._recipe, self._settings(self._generate(batches)))

    def measure_pauses(self) -> Results:
        """Time a full save, a delta after each interval, and the recovery from a killed worker.

        The run is started three times, and each time saves as it ends.
        """
        files = self._generate(SHORT_INTERVAL + LONG_INTERVAL)
        settings = [
            *self._settings([self._write_sweep(like=files[0]), *files]),
            "data.in_memory=false",
            "data.shuffle=false",
            "train.log_every_steps=1",
            "checkpoint.keep=1",  # or the second save would be a full one too
        ]
        saves = []
        figures = {}
        with tempfile.TemporaryDirectory(dir=self._scratch) as name:
            folder = Path(name)
            step = 0
            for steps in (SWEEP_BATCHES, SHORT_INTERVAL, LONG_INTERVAL):
                overrides = [*settings, f"train.max_steps={step + steps}"]
                with command.start(self._recipe, folder, overrides) as process:
                    if steps == LONG_INTERVAL:
                        seconds = _kill_to_next_step(process.pid, folder, saved_step=step)
                        figures["from a kill to the next step"] = f"{seconds:.1f} s"
                command.wait(process)
                step += steps
                saves.append(_save(command.metrics(folder, "checkpoint/step")[-1], steps))
                progress(saves[-1])
        return Results("Shardline", saves, figures)

    def measure_steps(self) -> Results:
        """Time the steps between saves and during one, and with and without dirty tracking."""
        settings = [*self._settings(self._generate(SHORT_INTERVAL)), "data.in_memory=true"]
        saving = [
            f"checkpoint.every_steps={SAVE_AT}",
            f"train.max_steps={2 * SAVE_AT}",
            f"train.log_every_steps={WINDOW}",
        ]
        with tempfile.TemporaryDirectory(dir=self._scratch) as name:
            command.train(self._recipe, Path(name), [*settings, *saving])
            lines = command.metrics(Path(name), "loss")
            committed = command.metrics(Path(name), "checkpoint/step")[0]
        batch_size = self._config.train.batch_size
        step_ms = {line["step"]: 1000 * batch_size / line["samples_per_second"] for line in lines}
        last_step_writing = committed["step"] + WINDOW
        between = [ms for step, ms in step_ms.items() if WARM_UP_STEPS < step <= SAVE_AT]
        during = [ms for step, ms in step_ms.items() if SAVE_AT < step <= last_step_writing]
        figures = {
            "a step between saves": f"{median(between):.3f} ms",
            "a step while writing": f"{mean(during):.3f} ms",
        }
        progress(figures)
        figures |= _cost_of_dirty_tracking(load_config(self._recipe, settings), self._scratch)
        return Results("Shardline", [_save(committed, SAVE_AT)], figures)

    def _generate(self, batches: int) -> list[str]:
        """Write files of so many batches in all, no two alike, and return their paths."""
        data = self._config.data
        assert data.generate
        rows = FILE_BATCHES * self._config.train.batch_size
        one_file = data.generate.model_copy(update={"train_rows": rows})
        data = data.model_copy(update={"generate": one_file})
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            futures = [
                pool.submit(generate, data, seed, self._data / str(seed), True)
                for seed in range(batches // FILE_BATCHES)
            ]
            return [future.result().train[0] for future in futures]

    def _write_sweep(self, like: str) -> str:
        """Write a file that touches every row, as a long run does. Untouched rows are not saved."""
        samples = SWEEP_BATCHES * self._config.train.batch_size
        table = pq.read_table(like).slice(0, samples)
        for column, feature in self._config.features.items():
            rows = self._config.tables[feature.table].rows
            assert rows, "A keyed table has no last row to touch."
            bag_length = -(-rows // samples)  # rounded up
            ids = np.arange(samples * bag_length) % rows
            bags = pa.LargeListArray.from_arrays(np.arange(samples + 1) * bag_length, ids)
            table = table.set_column(table.column_names.index(column), column, bags)
        path = str(self._data / "sweep.parquet")
        pq.write_table(table, path, use_dictionary=False)
        return path

    def _settings(self, files: list[str]) -> list[str]:
        return [*self._overrides, "data.generate=null", f"data.train={files}", "train.epochs=1000"]


def _cost_of_dirty_tracking(config: Config, scratch: Path) -> dict[str, str]:
    """Time a trainer in this process, with and without marking the rows that a step changes.

    That is all that a step does for checkpoints. No config key turns it off, so it is patched out.
    """
    device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
    splits = splits_of(config, scratch)
    machine = Machine("node", device.type, 2**40, 2**40, 2**40, "unknown")
    small_buffer = config.checkpoint.model_copy(update={"buffer_gb": 0.1})
    config = config.model_copy(update={"checkpoint": small_buffer})
    plan = make_plan(config, [machine], splits.id_statistics, pipeline_depth(config.train))
    trainer = Trainer(config, plan, Loaders(splits), Communicator(device))
    steps = 2 * WINDOW
    step_ms = []
    for window in range(TRACKING_WINDOWS):
        untracked = patch.object(TableGroup, "mark_dirty", lambda *_: None)
        with untracked if window % 2 else nullcontext():
            reports = list(trainer.train(trainer.step + steps))
        step_ms.append(1000 * sum(report.seconds for report in reports) / steps)
    return {
        "a lone trainer's step": f"{median(step_ms[2::2]):.3f} ms",
        "the same without dirty tracking": f"{median(step_ms[3::2]):.3f} ms",
    }


def _kill_to_next_step(driver_pid: int, folder: Path, saved_step: int) -> float:
    """Kill the worker once it trains, and return the seconds until its successor has stepped."""

    def wait_until(condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + STUCK_SECONDS
        while not condition():
            if time.monotonic() > deadline:
                raise SystemExit("The run has stopped making progress.")
            time.sleep(0.05)

    def has_stepped() -> bool:
        return command.metrics(folder)[-1]["step"] > saved_step

    wait_until(has_stepped)
    worker = command.worker_of(driver_pid)
    assert worker
    worker.kill()
    killed_at = time.monotonic()
    # A restart drops the metrics of the steps since the save, and writes the plan again.
    planned_at = (folder / PLAN).stat().st_mtime_ns
    wait_until(lambda: (folder / PLAN).stat().st_mtime_ns != planned_at)
    wait_until(has_stepped)
    return time.monotonic() - killed_at


def _save(line: command.MetricsLine, after_steps: int) -> SaveCost:
    return SaveCost(
        name=f"{line['checkpoint/kind']} after {after_steps:,} steps",
        gb=line["checkpoint/gb"],
        pause_seconds=line["checkpoint/pause_seconds"],
        write_seconds=line["checkpoint/write_seconds"],
    )
