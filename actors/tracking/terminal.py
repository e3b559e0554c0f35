"""What a command prints: a progress bar on a terminal, and plain lines anywhere else."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from trainer.core.formatting import format_bytes, format_metric, metric_name, table_lines
from trainer.core.schema import Tier
from trainer.core.sections.tasks import POPULARITY
from trainer.core.sections.train import ENDLESS
from trainer.embeddings.plan import Plan
from trainer.monitoring.advice import about_misses
from trainer.planner.inference import Placement

# What a line of progress shows for each kind of first label. The bar has only the first.
# Retrieval has none, as ranking all items at every step would cost more than the step.
_PROGRESS_METRICS = (["auc", "normalized_entropy", "calibration"], ["rmse", "mae"], ["accuracy"])
_BINARY_METRICS = ["auc", "gauc", "logloss", "normalized_entropy", "calibration"]  # these go first
_TIER_PHRASES: dict[Tier, str] = {"host": "in host memory", "disk": "on disk"}


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """Discard further output. Ctrl-C also ends a `tee` on the pipe, but the run must save."""
        os.dup2(os.open(os.devnull, os.O_WRONLY), self.file.fileno())


class Terminal:
    """Prints a command's messages and results. A terminal that hangs up does not end the run."""

    def __init__(self, stderr: bool = False) -> None:
        self._console = _Console(
            stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True
        )
        self._bar: Progress | None = None
        self._warned_of: set[str] = set()

    def say(self, text: str) -> None:
        with suppress(OSError):  # the terminal has hung up
            self._console.print(text)

    def warn(self, text: str) -> None:
        self.say(f"Warning: {text}")

    def warn_once(self, topic: str, text: str) -> None:
        if topic not in self._warned_of:
            self._warned_of.add(topic)
            self.warn(text)

    def table(self, rows: list[dict[str, str]]) -> None:
        """Print rows under their keys. No cell is cut short, however narrow the terminal is."""
        self.say("\n".join([*table_lines(rows), ""]))

    def finished(self, step: int) -> None:
        self.say(already_finished(step))

    def plan(self, plan: Plan, compiled: bool) -> None:
        count = len(plan.machines)
        device = "GPU" if plan.machines[0].device == "cuda" else "CPU"
        tables = ", ".join(f"{number} {sharding}" for sharding, number in plan.shardings.items())
        self.say(f"Plan: {count} {device} worker{'s' * (count > 1)}; tables: {tables}")
        for tier, where in _TIER_PHRASES.items():
            if names := [name for name, table in plan.tables.items() if table.storage == tier]:
                self.say(f"Plan: {where}, behind a cache: {', '.join(names)}")
        for warning in plan.warnings:
            self.warn(warning)
        if compiled and device == "GPU":
            self.say("Compiling the dense model.")

    def scorers(self, count: int, placement: Placement, warning: str | None) -> None:
        gpus = len(placement.devices)
        tables = placement.tables()
        each = f"{gpus} GPU{'s' * (gpus > 1)}" if placement.on_gpu else "the CPU"
        self.say(f"Plan: {count} scorer{'s, each' * (count > 1)} on {each}")
        for tier, where in _TIER_PHRASES.items():
            if tables[tier]:
                self.say(f"Plan: {where}: {', '.join(tables[tier])}")
        if warning:
            self.warn(warning)

    @contextmanager
    def progress(self, step: int, steps: int) -> Iterator[None]:
        """Show a progress bar from `step` to `steps` during the block, if on a terminal."""
        self._steps = steps
        if not self._console.is_interactive:
            yield
            return
        text = TextColumn("{task.description}", markup=False)
        columns = (BarColumn(16), MofNCompleteColumn(), TimeRemainingColumn(compact=True), text)
        self._bar = Progress(*columns, console=self._console)
        self._task = self._bar.add_task(
            "", total=None if steps == ENDLESS else steps, completed=step
        )
        self._bar.start()
        try:
            yield
        finally:
            with suppress(OSError):
                self._bar.stop()

    def training(self, line: dict[str, Any]) -> None:
        loss = f"loss {format_metric(line['loss'])}"
        speed = f"{line['samples_per_second']:,.0f} samples/s"
        keys = next((keys for keys in _PROGRESS_METRICS if f"train/{keys[0]}" in line), [])
        figures = _format_metrics(line, "train/", keys[:1] if self._bar else keys)
        text = "  ".join(filter(None, [loss, figures, speed]))
        if self._bar:
            self._bar.update(self._task, completed=line["step"], description=text)
        else:
            of_all = "" if self._steps == ENDLESS else f"/{self._steps}"
            self.say(f"step {line['step']}{of_all}  {text}")

    def checkpoint(self, figures: dict[str, Any]) -> None:
        size = format_bytes(1e9 * figures["gb"])
        pause = figures["pause_seconds"]
        self.say(f"Saved step {figures['step']} ({figures['kind']}, {size}; paused {pause:.2f} s).")

    def publication(self, figures: dict[str, Any]) -> None:
        details = f"{figures['kind']}, {format_bytes(1e9 * figures['gb'])}"
        self.say(f"Published step {figures['step']} as version {figures['version']} ({details}).")

    def evaluation(self, split: str, step: int, metrics: dict[str, Any]) -> None:
        by_label = dict(metrics.get("labels", {"": metrics}))
        by_label[next(iter(by_label))] = metrics  # which adds the model's own to the first label's
        for label, own in by_label.items():
            figures = [key for key, value in own.items() if isinstance(value, float | None)]
            keys = list(dict.fromkeys([*(x for x in _BINARY_METRICS if x in own), *figures]))
            keys = [*own.get(POPULARITY, keys)]
            heading = f"{split} at step {step}" + (label and f", {label}")
            self.say(f"{heading}:  {_format_metrics(own, '', keys)}  ({own['rows']:,} rows)")
        if baseline := metrics.get(POPULARITY):
            name = f"{POPULARITY}:".rjust(len(heading) + 1)
            self.say(f"{name}  {_format_metrics(baseline, '', [*baseline])}")
            for text in about_misses(metrics, f"{split} rows"):
                self.warn_once(text, text)
        self.unknown_ids(metrics.get("unknown_share", {}))

    def unknown_ids(self, shares: dict[str, float | None]) -> None:
        """Print the share of each feature's ids that had no row in a keyed table."""
        if listed := [f"{name} {share:.1%}" for name, share in shares.items() if share is not None]:
            self.say(f"Unknown ids: {', '.join(listed)}")


def already_finished(step: int) -> str:
    return (
        f"This run has already finished, at step {step}. To train it further, raise "
        "train.epochs or train.max_steps, or the patience if it stopped early; to start anew, "
        "choose another run.dir."
    )


def _format_metrics(values: dict[str, Any], prefix: str, keys: list[str]) -> str:
    return "  ".join(f"{metric_name(key)} {format_metric(values[prefix + key])}" for key in keys)
