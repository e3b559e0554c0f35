"""What saves cost the steps around them, measured on a trainer in this process."""

import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path
from statistics import mean, median
from unittest.mock import patch

import torch

from benchmarks.checkpoints.results import Results, SaveCost
from benchmarks.harness.batches import generated_splits
from benchmarks.harness.report import progress
from trainer.checkpoint.coordinator import SaveOrder
from trainer.checkpoint.writer import Snapshot, Written
from trainer.config import Config
from trainer.data.loader.loaders import Loaders
from trainer.embeddings.storage.table_group import TableGroup
from trainer.embeddings.tables.dirty import TOUCHED, DirtyLevel
from trainer.io.folder import Folder
from trainer.planner.planner import make_plan
from trainer.planner.topology import this_machine
from trainer.runtime.comm import Communicator
from trainer.runtime.cuda_graph import GraphPool
from trainer.training.schedules import pipeline_depth
from trainer.training.stop_barrier import StopBarrier
from trainer.training.trainer import Trainer

ENDLESS = 10**6  # epochs or steps
REPORT_STEPS = 100
WARM_UP_REPORTS = 2  # of each call to `train`, which may capture graphs
TIMED_REPORTS = 8
TRACKING_WINDOWS = 20  # alternately with and without dirty tracking
TRACKING_REPORTS = 2  # that are timed in each


class LoneTrainer:
    """Trains a recipe on generated data, under the plan that one worker gets on this machine."""

    def __init__(self, config: Config, scratch: Path) -> None:
        self._scratch = scratch
        device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")
        train = config.train.model_copy(update={"epochs": ENDLESS, "log_every_steps": REPORT_STEPS})
        config = config.model_copy(update={"train": train})
        splits = generated_splits(config, str(scratch / "generated"))
        cluster = config.cluster.model_copy(update={"device": device.type})
        machine = this_machine(cluster, "node", 1, str(scratch))
        self._plan = make_plan(config, [machine], splits.id_statistics, pipeline_depth(train))
        self._trainer = Trainer(config, self._plan, Loaders(splits), Communicator(device))

    def measure_lost_time(self) -> Results:
        """Time two full saves, each against the undisturbed steps before and after it.

        All rows on the device count as trained, as after a long run.
        """
        for group in self._trainer.tables.groups:
            if group.resident:
                group.resident.dirty.flags.fill_(TOUCHED)
        saves = []
        step_seconds = [self._step_seconds(TIMED_REPORTS)]
        for ordinal in ("first", "second"):
            first_step = self._trainer.step
            written, pause, seconds = self._save_and_train_on()
            steps = self._trainer.step - first_step
            step_seconds.append(self._step_seconds(TIMED_REPORTS))
            lost = seconds - steps * mean(step_seconds[-2:])
            gb = sum(file.bytes for file in [*written.chunks, *written.others.values()]) / 1e9
            saves.append(SaveCost(f"{ordinal} full save", gb, pause, written.seconds, lost))
            progress(saves[-1])
        figures = {
            "a step between saves": ", ".join(f"{1000 * x:.3f}" for x in step_seconds) + " ms",
            "the buffer in RAM": f"{self._plan.buffers[0] / 1e9:.1f} GB",
            "the device's spare memory, as planned": f"{self._plan.spare[0] / 1e9:.1f} GB",
        }
        return Results("Shardline", saves, figures)

    def measure_dirty_tracking(self) -> dict[str, str]:
        """Time steps with and without marking the rows that they change.

        That is all that a step does for checkpoints. No config key turns it off, so it is patched
        out. Graphs that were kept from the window before would not show the patch.
        """
        step_ms = []
        with patch.object(GraphPool, "is_small", lambda _: False):
            for window in range(TRACKING_WINDOWS):
                untracked = patch.object(TableGroup, "mark_dirty", lambda *_: None)
                with untracked if window % 2 else nullcontext():
                    step_ms.append(1000 * self._step_seconds(TRACKING_REPORTS))
        return {
            "a step": f"{median(step_ms[::2]):.3f} ms",
            "the same without dirty tracking": f"{median(step_ms[1::2]):.3f} ms",
        }

    def _step_seconds(self, reports: int) -> float:
        """Return a step's mean time in the steady state, over so many reports."""
        trainer = self._trainer
        # One more report follows those that are timed, as the pipeline drains in it.
        last = (trainer.step // REPORT_STEPS + WARM_UP_REPORTS + reports + 1) * REPORT_STEPS
        timed = list(trainer.train(last))[WARM_UP_REPORTS:-1]
        return mean(report.seconds for report in timed) / REPORT_STEPS

    def _save_and_train_on(self) -> tuple[Written, float, float]:
        """Do what a driver asks of a worker for a full save, and train until that is written.

        Return the seconds of the pause too, and those of the whole.
        """
        trainer = self._trainer
        barrier = StopBarrier()

        def stop_once_written(snapshot: Snapshot) -> Written:
            try:
                return snapshot.written()
            finally:
                barrier.release(barrier.hold())

        with tempfile.TemporaryDirectory(dir=self._scratch) as name, ThreadPoolExecutor(1) as pool:
            began = time.perf_counter()
            trainer.rescore()
            trainer.save_sizes()
            snapshot = trainer.snapshot(SaveOrder(Folder(name), "full", DirtyLevel.IN_FULL))
            pause = time.perf_counter() - began
            written = pool.submit(stop_once_written, snapshot)
            list(trainer.train(trainer.step + ENDLESS, barrier))
            seconds = time.perf_counter() - began
        return written.result(), pause, seconds
