"""Shardline's side of the checkpoint benchmark: runs that save, resume and lose their worker."""

import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.checkpoints.results import Results, SaveCost
from benchmarks.harness import command
from benchmarks.harness.report import progress
from launch.config.loader import load_config
from trainer.config import Config
from trainer.data.synthetic import generate
from trainer.io.run_files import PLAN

FILE_BATCHES = 50  # in each generated file
SWEEP_BATCHES = 16  # which together touch every row
SHORT_INTERVAL = 100  # steps between two saves
LONG_INTERVAL = 1000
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
