"""What checkpoints cost on dcn, on one worker: `shardline train` beside torch's own.

python -m benchmarks.checkpoints [--part NAME] [--data FOLDER] [key.path=value ...]
"""

import argparse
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

from benchmarks import command, stock_checkpoints
from launch.config.loader import load_config
from trainer.config import Config
from trainer.data.dataset import assemble
from trainer.data.discovery.finding import find_data
from trainer.data.splits import Splits
from trainer.data.synthetic import generate
from trainer.embeddings.plan import Machine
from trainer.embeddings.tables.table_group import TableGroup
from trainer.planner.planner import make_plan
from trainer.runtime.comm import Communicator
from trainer.training.schedules import pipeline_depth
from trainer.training.trainer import Trainer

PARTS = ("pauses", "steps", "stock")
FILE_BATCHES = 50
SWEEP_BATCHES = 16
SHORT, LONG = 100, 1000  # steps between saves
WINDOW = 100
SAVE_AT = 4000


class Runs:
    def __init__(self, recipe: str, overrides: list[str], data: Path, scratch: Path) -> None:
        self._recipe = recipe
        self._data = data
        self._scratch = scratch
        self._overrides = [*overrides, "wandb.mode=disabled", "cluster.workers=1"]
        self.config = load_config(recipe, self._overrides)

    def files(self, batches: int) -> list[str]:
        """Return files of so many batches, no two alike."""
        data = self.config.data
        rows = FILE_BATCHES * self.config.train.batch_size
        assert data.generate
        each = data.generate.model_copy(update={"train_rows": rows})
        data = data.model_copy(update={"generate": each})
        with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
            seeds = range(batches // FILE_BATCHES)
            made = [pool.submit(generate, data, n, self._data / str(n), True) for n in seeds]
            return [future.result().train[0] for future in made]

    def sweep(self, like: str) -> str:
        """Return a file that touches every row, as a long run does. Untouched ones cost nothing."""
        samples = SWEEP_BATCHES * self.config.train.batch_size
        table = pq.read_table(like).slice(0, samples)
        for column, feature in self.config.features.items():
            length = -(-(rows := self.config.tables[feature.table].rows) // samples)
            ids = np.arange(samples * length) % rows
            bags = pa.LargeListArray.from_arrays(np.arange(samples + 1) * length, ids)
            table = table.set_column(table.column_names.index(column), column, bags)
        pq.write_table(table, path := str(self._data / "sweep.parquet"), use_dictionary=False)
        return path

    def settings(self, files: list[str], *others: str) -> list[str]:
        reading = ["data.generate=null", f"data.train={files}", "train.epochs=1000"]
        return [*self._overrides, *reading, *others]

    def pauses(self) -> None:
        fresh = self.files(SHORT + LONG)
        in_order = "data.in_memory=false", "data.shuffle=false", "train.log_every_steps=1"
        settings = self.settings([self.sweep(fresh[0]), *fresh], *in_order)
        settings.append("checkpoint.keep=1")  # or the second save would be a full one too
        with tempfile.TemporaryDirectory(dir=self._scratch) as name:
            folder = Path(name)
            step = 0
            for steps in (SWEEP_BATCHES, SHORT, LONG):
                until = [*settings, f"train.max_steps={step + steps}"]
                with command.started(self._recipe, folder, until) as process:
                    if steps == LONG:
                        seconds = _kill_to_next_step(process.pid, folder, step)
                        print(f"Shardline, from a kill to the next step: {seconds:.1f} s")
                if process.returncode:
                    raise SystemExit(process.returncode)
                step += steps
                print(f"Shardline, after {steps} steps: {_figures(folder)[-1]}")

    def steps(self) -> None:
        settings = self.settings(self.files(SHORT), "data.in_memory=true")
        saving = [f"checkpoint.every_steps={SAVE_AT}", f"train.max_steps={2 * SAVE_AT}"]
        with tempfile.TemporaryDirectory(dir=self._scratch) as name:
            logging = f"train.log_every_steps={WINDOW}"
            command.train(self._recipe, Path(name), [*settings, *saving, logging])
            lines, (figures, _) = command.metrics(Path(name), "loss"), _figures(Path(name))
            written_at = command.metrics(Path(name), "checkpoint/step")[0]["step"]
        times = {x["step"]: self._milliseconds(x["samples_per_second"]) for x in lines}
        between = [time for step, time in times.items() if 2 * SHORT < step <= SAVE_AT]
        during = [time for step, time in times.items() if SAVE_AT < step <= written_at + WINDOW]
        print(f"Shardline, a step between saves: {median(between):.3f} ms")
        print(f"Shardline, a step while writing ({figures}): {mean(during):.3f} ms")
        stamped, bare = self._with_and_without_stamps(load_config(self._recipe, settings))
        print(f"A lone trainer's step: {stamped:.3f} ms, and {bare:.3f} ms with no stamps")

    def _with_and_without_stamps(self, config: Config) -> tuple[float, float]:
        """Stamps are all that a step does for checkpoints, and no config switches them off."""
        device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        splits = Splits.measure(
            config.data_spec, assemble(find_data(config.data_spec, print).files, {})
        )
        machine = Machine("node", device.type, 2**40, 2**40, 2**40, "unknown")
        small = config.checkpoint.model_copy(update={"buffer_gb": 0.1})
        config = config.model_copy(update={"checkpoint": small})
        plan = make_plan(config, [machine], splits.bag_lengths, pipeline_depth(config.train))
        trainer = Trainer(config, plan, splits, Communicator(device))
        times = []
        for window in range(42):
            with (
                patch.object(TableGroup, "stamp", lambda *_: None) if window % 2 else nullcontext()
            ):
                reports = list(trainer.train(trainer.step + 2 * WINDOW))
            times.append(1000 * sum(report.seconds for report in reports) / (2 * WINDOW))
        return median(times[2::2]), median(times[3::2])

    def _milliseconds(self, samples_per_second: float) -> float:
        return 1000 * self.config.train.batch_size / samples_per_second


def _kill_to_next_step(driver: int, folder: Path, saved: int) -> float:
    def wait_for(condition: Callable[[int], bool]) -> None:
        deadline = time.monotonic() + 600
        while not condition(command.metrics(folder)[-1]["step"]):
            if time.monotonic() > deadline:
                raise SystemExit("The run has stopped making progress.")
            time.sleep(0.05)

    wait_for(lambda step: step > saved)
    worker = command.worker_of(driver)
    assert worker
    worker.kill()
    killed_at = time.monotonic()
    planned_at = (folder / "plan.json").stat().st_mtime_ns
    wait_for(lambda _: (folder / "plan.json").stat().st_mtime_ns != planned_at)
    wait_for(lambda step: step > saved)
    return time.monotonic() - killed_at


def _figures(folder: Path) -> list[str]:
    return [
        f"{x['checkpoint/kind']} of {x['checkpoint/gb']:.2f} GB, paused "
        f"{x['checkpoint/pause_seconds']:.2f} s, written in {x['checkpoint/write_seconds']:.1f} s"
        for x in command.metrics(folder, "checkpoint/step")
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--recipe", default="mlperf_dcn_v2")
    parser.add_argument("--part", action="append", choices=PARTS)
    parser.add_argument("--data", type=Path, help="keeps the 10 GB of batches, off the timed disk")
    parser.add_argument("overrides", nargs="*")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        runs = Runs(options.recipe, options.overrides, options.data or Path(name), Path(name))
        parts = options.part or PARTS
        if "pauses" in parts:
            runs.pauses()
        if "stock" in parts:
            config = load_config(options.recipe, runs.settings(runs.files(FILE_BATCHES)))
            stock_checkpoints.measure(config, Path(name))
        if "steps" in parts:  # last, as this process then holds the tables
            runs.steps()


if __name__ == "__main__":
    main()
