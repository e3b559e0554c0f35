"""Seconds until SASRec reaches an NDCG@10, beside a plain, padded one with the same recipe."""

import gc
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Protocol

import torch

from actors.train.triggers import Triggers
from benchmarks.harness import cli
from benchmarks.harness.batches import splits_of
from benchmarks.harness.report import Row, print_table, progress
from benchmarks.harness.training import lone_trainer
from benchmarks.sequences.padded_sasrec import CUTOFF, PaddedTrainer, unsupported
from benchmarks.speed.comparison import print_machine
from benchmarks.workloads import device_for
from launch.config.loader import load_config
from trainer.config import Config
from trainer.data.loader.loaders import Loaders
from trainer.data.splits import Splits
from trainer.runtime.memory_stats import keep_freed_memory

PEERS = {"eager": "Padded PyTorch, eager in fp32", "compiled": "Padded PyTorch, compiled in bf16"}


class Side(Protocol):
    """A model that has not been trained yet."""

    def train(self, steps: int) -> None:
        """Take so many more steps."""

    def validate(self) -> float:
        """Return NDCG@10 on the validation split."""


class Ours:
    """Shardline's `Trainer`, with its own loader and evaluation."""

    def __init__(self, config: Config, splits: Splits) -> None:
        self._labels = config.data.label
        self._trainer = lone_trainer(config, splits, Loaders(splits))

    def train(self, steps: int) -> None:
        list(self._trainer.train(self._trainer.step + steps))

    def validate(self) -> float:
        return float(self._trainer.evaluate("valid").metrics(self._labels)[f"ndcg@{CUTOFF}"])


def main() -> None:
    parser = cli.new_parser(__doc__)
    parser.add_argument("--config", required=True, help="as `prepare --task next_item` writes it")
    parser.add_argument("--target", type=float, default=0.18, help="on validation; by default 0.18")
    parser.add_argument("--peer", action="append", choices=[*PEERS, "none"], help="by default all")
    options = parser.parse_args()
    config = load_config(options.config, options.overrides)
    if need := unsupported(config):
        parser.error(f"the peer needs {need}")

    keep_freed_memory()
    peers = [x for x in options.peer or PEERS if x != "none"]
    with tempfile.TemporaryDirectory() as scratch:
        rows = compare(config, splits_of(config, scratch), options.target, peers)
    print_machine()
    print_table(rows)


def compare(config: Config, splits: Splits, target: float, peers: list[str]) -> list[Row]:
    """Return a row for each side. Only those that reach the target are compared."""
    device = device_for(config)
    sides: dict[str, Callable[[], Side]] = {"Shardline": partial(Ours, config, splits)}
    sides |= {PEERS[x]: partial(PaddedTrainer, config, device, x == "compiled") for x in peers}
    stretches = validation_stretches(config, splits.epoch_steps)
    rows = []
    times = []
    for name, build in sides.items():
        race(build(), [splits.epoch_steps, 1], 1.0, device)  # a rehearsal, for the compilers
        gc.collect()
        seconds, row = race(build(), stretches, target, device)
        times.append(seconds)
        if seconds and times[0]:
            row["Over Shardline's time"] = f"{seconds / times[0]:.2f}"
        rows.append({"Side": name} | row)
        progress(rows[-1])
    return rows


def validation_stretches(config: Config, epoch_steps: int) -> list[int]:
    """Return the steps from each validation to the next, as `shardline train` has them."""
    triggers = Triggers(config, epoch_steps)
    stops = [0, *filter(triggers.validates, range(1, triggers.last_step + 1))]
    return [stop - start for start, stop in pairwise(stops)]


def race(
    side: Side, stretches: list[int], target: float, device: torch.device
) -> tuple[float | None, Row]:
    """Return the seconds until a validation reaches the target, or None, and the side's figures."""

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    start = now()
    validating = 0.0
    done = 0
    best = 0.0
    for steps in stretches:
        side.train(steps)
        done += steps
        trained = now()
        best = max(best, side.validate())
        validating += now() - trained
        if best >= target:
            break
    seconds = now() - start
    return seconds if best >= target else None, {
        "Seconds": f"{seconds:.2f}" + ("" if best >= target else ", short of the target"),
        "Of those, validating": f"{validating:.2f}",
        "Steps": f"{done:,}",
        "ms a step": f"{1000 * (seconds - validating) / done:.2f}",
        "NDCG@10": f"{best:.4f}",
    }


if __name__ == "__main__":
    main()
