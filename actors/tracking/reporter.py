"""Turns the workers' reports into metrics, for the terminal, the run folder and W&B."""

from contextlib import ExitStack
from pathlib import Path
from typing import Any

from actors.tracking.run_folder import RunFolder
from actors.tracking.terminal import Terminal
from actors.tracking.wandb_client import Track, track
from trainer.checkpoint.manifest import MANIFEST, Progress, folder_name
from trainer.checkpoint.restore_point import RestorePoint
from trainer.config import Config
from trainer.core.errors import DivergedError, WorkerLostError
from trainer.data.splits import Splits
from trainer.embeddings.plan import Plan
from trainer.embeddings.storage.stats import tier_metrics
from trainer.monitoring.meter import Report
from trainer.pipeline.trace import TraceEvent, time_metrics, trace
from trainer.planner.summary import table_rows, worker_rows


class Reporter(ExitStack):
    """It outlasts the workers, and leaving it ends the W&B run."""

    def __init__(self, folder: RunFolder, terminal: Terminal) -> None:
        super().__init__()
        self._folder = folder
        self._terminal = terminal
        self._track: Track | None = None
        self.progress = Progress()
        self._test: dict[str, Any] | None = None

    def begin(self, config: Config, plan: Plan, splits: Splits, start: RestorePoint | None) -> None:
        """Workers are ready to go on from `start`. Nothing in the folder has changed until now."""
        saved = start.manifest.progress if start and start.resumes else Progress()
        if not self._track:
            self._track = self.enter_context(track(config, self._folder, self._terminal))
            self.progress.restarts += saved.restarts
        self.progress = saved.model_copy(update={"restarts": self.progress.restarts})
        self._config = config
        self._resumed_from = saved.step
        self._skipped = splits.skipped
        self._epoch_steps = splits.epoch_steps(config.data_spec)
        self._profiled = config.train.profiled(saved.step, self._epoch_steps)
        self._spans: list[list[TraceEvent]] = [[] for _ in plan.machines]

        def stands(line: dict[str, Any]) -> bool:
            again = "test/rows" in line or ("valid/rows" in line and not saved.valid)
            return line["step"] < saved.step or (line["step"] == saved.step and not again)

        self._folder.rewind(stands)
        self._folder.write_config(config)
        self._folder.write_plan(plan)
        whole = plan.to_dict()
        self._track("plan", {"tables": table_rows(whole), "workers": worker_rows(whole)})

    def training(self, report: Report) -> None:
        config = self._config
        progress = self.progress
        metrics = report.metrics(config.data.label)
        run_steps = config.train.epochs * self._epoch_steps
        del metrics["rows"]
        progress.validations += bool(progress.valid)
        progress.step = report.step
        progress.valid = None
        progress.seconds += report.seconds
        progress.samples += report.tally.rows
        line = {
            "step": report.step,
            "epoch": report.step / self._epoch_steps,
            "samples": progress.samples,
            "samples_per_second": report.tally.rows / report.seconds,
            "restarts": progress.restarts,
            "loss": report.loss(config.data.loss_weights),
        } | _quality("train", metrics)
        rates = {part: next(x.rates(report.step - 1, run_steps)) for part, x in config.optimizer}
        line |= _under("lr", rates)
        line |= _under("memory", report.memory.metrics())
        line |= _under("tiers", tier_metrics(report.tiers))
        self._record(line | time_metrics(report.times, report.seconds))
        self._terminal.training(line)
        self._keep_spans(report)

    def evaluation(self, split: str, report: Report) -> dict[str, Any]:
        if report.diverged_at is not None:
            raise DivergedError(f"The loss on data.{split} is not finite at step {report.step}.")
        metrics = report.metrics(self._config.data.label)
        if split == "valid":
            self.progress.valid = metrics
        else:
            self._test = metrics
        restored = {"best_step": report.step} if report.step != self.progress.step else {}
        line = _quality(split, metrics | {"seconds": report.seconds})
        self._record({"step": self.progress.step} | restored | line)
        self._terminal.evaluation(split, report.step, metrics)
        metric = self._config.checkpoint.best
        if split == "valid" and self._config.train.early_stopping and metrics[metric] is None:
            self._terminal.warn_once(
                "stopping",
                f"train.early_stopping cannot act, as {metric} is undefined on data.valid. AUC "
                "needs both classes, and GAUC a group with both. Try checkpoint.best=logloss.",
            )
        return metrics

    def checkpoint(self, **figures: Any) -> None:
        saved = self._folder.checkpoints / folder_name(figures["step"])
        self._record(
            {"step": self.progress.step} | _under("checkpoint", figures | {"path": str(saved)})
        )
        assert self._track
        uri = saved.path(MANIFEST) if saved.is_remote else Path(saved.path(MANIFEST)).as_uri()
        self._track("checkpoint", figures | {"uri": uri})
        self._terminal.checkpoint(figures)

    def restart(self, lost: WorkerLostError, number: int, limit: int) -> None:
        self.progress.restarts += 1
        self._terminal.warn(f"{lost}\nRestarting the workers ({number} of at most {limit}).")

    def finish(self, best: Progress | None) -> None:
        """Under early stopping, the run's model is that of its `best` step."""
        progress = self.progress
        summary: dict[str, Any] = {
            "steps": progress.step,
            "samples": progress.samples,
            "samples_per_second": progress.samples / progress.seconds,
            "restarts": progress.restarts,
            "resumed_from": self._resumed_from,
        }
        others = {
            "best_step": best and best.step,
            "valid": (best or progress).valid,
            "test": self._test,
            "skipped_rows": self._skipped,
        }
        self._folder.write_summary(summary | {key: value for key, value in others.items() if value})
        # Left to itself, W&B sums a run up by the last value of each metric.
        chosen = _quality("valid", (best or progress).valid or {})
        chosen |= _quality("test", self._test or {})
        assert self._track
        self._track("summary", chosen | {"best_step": best and best.step})
        self._terminal.say(f"Trained on {progress.samples:,} samples in {progress.seconds:,.1f} s.")

    def _keep_spans(self, report: Report) -> None:
        for spans, times in zip(self._spans, report.times, strict=True):
            spans += times.spans
        if any(times.spans for times in report.times):
            path = self._folder.write_trace(trace(self._spans))
            if report.step >= self._profiled[-1]:
                self._terminal.say(f"Trace: {path}, for ui.perfetto.dev.")

    def _record(self, line: dict[str, Any]) -> None:
        assert self._track
        self._folder.append_metrics(line)
        self._track("metrics", line)


def _under(prefix: str, metrics: dict[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{key}": value for key, value in metrics.items()}


def _quality(split: str, metrics: dict[str, Any]) -> dict[str, Any]:
    line = _under(split, {key: value for key, value in metrics.items() if key != "labels"})
    for label, own in metrics.get("labels", {}).items():
        line |= _under(f"{split}/{label}", {key: own[key] for key in own if key != "rows"})
    return line
