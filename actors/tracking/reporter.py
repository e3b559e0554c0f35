"""Turns the workers' reports into metrics, for the terminal, the run folder and W&B."""

import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from actors.tracking.run_folder import RunFolder
from actors.tracking.terminal import Terminal
from actors.tracking.wandb_client import Track, track
from trainer.checkpoint.manifest import MANIFEST, Progress, SavedTable, folder_name
from trainer.checkpoint.restore_point import RestorePoint
from trainer.config import Config
from trainer.core.errors import DivergedError, WorkerLostError
from trainer.core.sections.tasks import POPULARITY, metric_value
from trainer.data.splits import Splits
from trainer.embeddings.plan import Plan
from trainer.embeddings.storage.stats import tier_metrics
from trainer.monitoring.advice import NOTABLE_WAIT, input_advice
from trainer.monitoring.meter import Report
from trainer.monitoring.progressive import Progressive
from trainer.pipeline.trace import TraceEvent, time_metrics, trace
from trainer.planner.summary import table_rows, worker_rows

WAITING_REPORTS = 3
WAITED_SECONDS = 2
NOTABLE_FILL = 0.5  # of a hashed table's rows, which is also the chance that an id shares its row
IDLE_SECONDS = 30  # between two lines of metrics while a followed run waits for data
LEAST_IDLE_SECONDS = 1

Freshness = Callable[[], dict[str, float]]  # returns its metrics at the present step


class Reporter(ExitStack):
    """Records a run's progress, and sends each event to the terminal, the run folder and W&B.

    One reporter serves every group of workers that a run goes through. Use it as a context manager:
    leaving it ends the W&B run.
    """

    def __init__(self, folder: RunFolder, terminal: Terminal) -> None:
        super().__init__()
        self._folder = folder
        self._terminal = terminal
        self._track: Track | None = None
        self.progress = Progress()
        self._test: dict[str, Any] | None = None
        self._fills: dict[str, float] = {}  # of the hashed tables, at the last save
        # The latest reports in a row in which the workers waited for data, and for how long.
        self._waiting_reports = 0
        self._waited_seconds = 0.0

    def begin(self, config: Config, plan: Plan, splits: Splits, start: RestorePoint | None) -> None:
        """Begin to report from `start`, once a group of workers is ready to train.

        This drops the metrics of steps that will be trained again, and writes the config and the
        plan. Until now, the folder's earlier results have not been touched.
        """
        saved = start.manifest.progress if start and start.resumes else Progress()
        if not self._track:
            self._track = self.enter_context(track(config, self._folder, self._terminal))
            self.progress.restarts += saved.restarts
        self.progress = saved.model_copy(update={"restarts": self.progress.restarts})
        self._config = config
        self._resumed_from = saved.step
        self._skipped = splits.skipped
        self._progressive = Progressive()
        self._freshness: dict[str, float] = {}  # as last recorded
        self._freshness_at = time.monotonic()
        self._epoch_steps = splits.epoch_steps
        self._profiled = config.train.profiled(saved.step, self._epoch_steps)
        self._trace_events: list[list[TraceEvent]] = [[] for _ in plan.machines]

        def is_still_valid(line: dict[str, Any]) -> bool:
            if line["step"] != saved.step:
                return line["step"] < saved.step
            # The test runs again, as does a validation that the checkpoint has not recorded.
            is_repeated = "test/rows" in line or ("valid/rows" in line and not saved.valid)
            return not is_repeated

        self._folder.rewind(is_still_valid)
        self._folder.write_config(config)
        self._folder.write_plan(plan)
        as_dict = plan.to_dict()
        self._track("plan", {"tables": table_rows(as_dict), "workers": worker_rows(as_dict)})

    def training(self, report: Report, decoding_cores: int, freshness: Freshness = dict) -> None:
        """Advance the progress by the steps of one report, and record their metrics."""
        config = self._config
        progress = self.progress
        metrics = report.metrics(config.data.label)
        run_steps = config.train.epochs * self._epoch_steps
        del metrics["rows"]
        # A validation is counted once training has moved past its step.
        progress.validations += bool(progress.valid)
        progress.step = report.step
        progress.valid = None
        progress.seconds += report.seconds
        progress.samples += report.samples.rows
        line = {
            "step": report.step,
            "epoch": report.step / self._epoch_steps,
            "samples": progress.samples,
            "samples_per_second": report.samples.rows / report.seconds,
            "restarts": progress.restarts,
            "loss": report.loss(config.data.loss_weights),
            **report.samples.own_means(of_loss=True),
        } | _quality_metrics("train", metrics)
        if config.data.follow:
            del line["epoch"]
            window = self._progressive.add(report)
            line |= _quality_metrics("progressive", window.metrics(config.data.label))
            line["progressive/loss"] = window.loss(config.data.loss_weights)
        self._freshness = freshness()
        self._freshness_at = time.monotonic()
        line |= self._freshness
        rates = {
            part: next(optimizer.rates(report.step - 1, run_steps))
            for part, optimizer in config.optimizer
        }
        line |= _prefixed("lr", rates)
        line |= _prefixed("memory", report.memory.metrics())
        line |= _prefixed("tiers", tier_metrics(report.tiers))
        table_of = {name: feature.table for name, feature in config.features.items()}
        line |= _prefixed("tables", report.ids.table_metrics(table_of))
        line |= {"data/cores": decoding_cores} | time_metrics(report.times, report.seconds)
        self._record(line)
        self._terminal.training(line)
        self._watch_input(line, report.seconds)
        self._extend_trace(report)

    def idling(self, freshness: Freshness) -> None:
        """Record a followed run's freshness while it waits: now and then, or if a count changes."""
        elapsed = time.monotonic() - self._freshness_at
        if elapsed < LEAST_IDLE_SECONDS:
            return
        figures = freshness()
        counts = (key for key in figures if key.endswith("_files"))
        if elapsed >= IDLE_SECONDS or any(figures[x] != self._freshness.get(x) for x in counts):
            self._freshness = figures
            self._freshness_at = time.monotonic()
            self._record({"step": self.progress.step} | figures)

    def evaluation(self, split: str, report: Report) -> None:
        """Record the metrics of a pass over the `valid` or `test` split."""
        if report.diverged_at is not None:
            raise DivergedError(f"The loss on data.{split} is not finite at step {report.step}.")
        metrics = report.evaluated(self._config.data.label)
        if split == "valid":
            self.progress.valid = metrics
        else:
            self._test = metrics
        # After early stopping, the test runs on an earlier step's model.
        restored = {"best_step": report.step} if report.step != self.progress.step else {}
        line = _quality_metrics(split, metrics | {"seconds": report.seconds})
        for label, state in zip(self._config.data.label, report.metric_states, strict=True):
            if not self._config.retrieval:
                line[f"{split}/calibration_curve/{label}"] = state.calibration_curve()
        self._record({"step": self.progress.step} | restored | line)
        self._terminal.evaluation(split, report.step, metrics)
        metric = self._config.checkpoint.best
        is_undefined = metric_value(metrics, metric) is None
        if split == "valid" and self._config.train.early_stopping and is_undefined:
            advice = (
                "It needs a row whose weight is above 0 and, for recall, that has a group."
                if self._config.retrieval
                else "AUC needs both classes, GAUC a group with both, and NDCG a group of several "
                "rows and no negative label. Try checkpoint.best=logloss, or rmse."
            )
            undefined = f"train.early_stopping cannot act, as {metric} is undefined on data.valid."
            self._terminal.warn_once("stopping", f"{undefined} {advice}")

    def checkpoint(self, tables: dict[str, SavedTable], **figures: Any) -> None:
        """Record a committed checkpoint, with its step, kind, size and timings.

        Only a save counts a table's trained rows, so this also records how full each one is.
        """
        self._fills = {
            name: (table.trained_rows or 0) / table.rows
            for name, table in tables.items()
            if not table.horizon and self._config.tables[name].ids == "hash"
        }
        saved = self._folder.checkpoints / folder_name(figures["step"])
        line = _prefixed("checkpoint", figures | {"path": str(saved)})
        line |= {f"tables/{name}/fill": fill for name, fill in self._fills.items()}
        self._record({"step": self.progress.step} | line)
        assert self._track
        uri = saved.path(MANIFEST) if saved.is_remote else Path(saved.path(MANIFEST)).as_uri()
        self._track("checkpoint", figures | {"uri": uri})
        self._terminal.checkpoint(figures)

    def publication(self, **figures: Any) -> None:
        """Record that a delta or a full export is published, with its version, size and timings."""
        self._record({"step": self.progress.step} | _prefixed("publish", figures))
        self._terminal.publication(figures)

    def restart(self, lost: WorkerLostError, number: int, limit: int) -> None:
        self.progress.restarts += 1
        self._terminal.warn(f"{lost}\nRestarting the workers ({number} of at most {limit}).")

    def finish(self, best: Progress | None) -> None:
        """Write the summary. Under early stopping, the run's model is that of the `best` step."""
        progress = self.progress
        summary: dict[str, Any] = {
            "steps": progress.step,
            "samples": progress.samples,
            "samples_per_second": progress.samples / progress.seconds,
            "restarts": progress.restarts,
            "resumed_from": self._resumed_from,
        }
        optional = {
            "best_step": best and best.step,
            "valid": (best or progress).valid,
            "test": self._test,
            "skipped_rows": self._skipped,
        }
        summary |= {key: value for key, value in optional.items() if value}
        self._folder.write_summary(summary)
        # W&B's default summary is each metric's last value, which may not be the chosen model's.
        chosen = _quality_metrics("valid", (best or progress).valid or {})
        chosen |= _quality_metrics("test", self._test or {})
        assert self._track
        self._track("summary", chosen | {"best_step": best and best.step})
        if full := [f"{name} {x:.0%}" for name, x in self._fills.items() if x > NOTABLE_FILL]:
            self._terminal.say(
                f"Hashed tables in which most ids share a row: {', '.join(full)}. Raise their "
                "rows, or remove that key."
            )
        self._terminal.say(f"Trained on {progress.samples:,} samples in {progress.seconds:,.1f} s.")

    def _watch_input(self, line: dict[str, Any], seconds: float) -> None:
        """Say once that input bounds the run, if it does so for some reports in a row."""
        wait = line["time/data_wait_ms"] / line["time/step_ms"]
        # A followed run that keeps up waits for the first batch of each small group.
        is_notable = wait > NOTABLE_WAIT and line.get("follow/backlog_files") != 0
        self._waiting_reports = (self._waiting_reports + 1) * is_notable
        self._waited_seconds = (self._waited_seconds + wait * seconds) * is_notable
        if self._waiting_reports >= WAITING_REPORTS and self._waited_seconds >= WAITED_SECONDS:
            advice = input_advice(wait, line["data/cores"])
            self._terminal.warn_once("input", f"Reading the data bounds this run. {advice}")

    def _extend_trace(self, report: Report) -> None:
        """Add the report's profiled events to the trace, and write it again."""
        for spans, times in zip(self._trace_events, report.times, strict=True):
            spans += times.spans
        if any(times.spans for times in report.times):
            path = self._folder.write_trace(trace(self._trace_events))
            if report.step >= self._profiled[-1]:
                self._terminal.say(f"Trace: {path}, for ui.perfetto.dev.")

    def _record(self, line: dict[str, Any]) -> None:
        assert self._track
        self._folder.append_metrics(line)
        self._track("metrics", line)


def _prefixed(prefix: str, metrics: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{key}": value for key, value in metrics.items()}


def _quality_metrics(split: str, metrics: dict[str, Any]) -> dict[str, Any]:
    """Flatten a split's metrics to keys such as `valid/auc` and `valid/LABEL/auc`."""
    nested = ("labels", POPULARITY, "unknown_share")
    line = _prefixed(split, {key: value for key, value in metrics.items() if key not in nested})
    for key in nested[1:]:
        line |= _prefixed(f"{split}/{key}", metrics.get(key, {}))
    for label, own in metrics.get("labels", {}).items():
        line |= _prefixed(f"{split}/{label}", {key: own[key] for key in own if key != "rows"})
        if own["rows"] != metrics.get("rows", own["rows"]):  # some samples lack a label
            line[f"{split}/{label}/rows"] = own["rows"]
    return line
