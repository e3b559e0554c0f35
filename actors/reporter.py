"""Turns the workers' reports into metrics, for the terminal, the run folder and W&B."""

from typing import Any

from actors.run_folder import RunFolder
from actors.terminal import Terminal
from actors.tracking import Log
from trainer.embeddings.tiers.metrics import tier_metrics
from trainer.errors import RunError
from trainer.meter import Report


class Reporter:
    def __init__(self, folder: RunFolder, terminal: Terminal, log: Log, epoch_steps: int) -> None:
        self._folder, self._terminal, self._log = folder, terminal, log
        self._epoch_steps = epoch_steps
        self.samples = 0
        self._step, self._seconds = 0, 0.0
        self._evaluations: dict[str, dict[str, Any]] = {}

    def training(self, report: Report) -> None:
        _check_finite(report, "The loss")
        metrics = report.tally.metrics()
        del metrics["rows"]
        self._step = report.step
        self._seconds += report.seconds
        self.samples += report.tally.rows
        line = {
            "step": report.step,
            "epoch": report.step / self._epoch_steps,
            "samples": self.samples,
            "samples_per_second": report.tally.rows / report.seconds,
            "loss": metrics["logloss"],
        } | {f"train/{key}": value for key, value in metrics.items()}
        line |= {f"memory/{key}": value for key, value in report.memory.metrics().items()}
        line |= {f"tiers/{key}": value for key, value in tier_metrics(report.tiers).items()}
        self._record(line)
        self._terminal.training(line)

    def evaluation(self, split: str, report: Report) -> None:
        _check_finite(report, f"The loss on data.{split}")
        self._evaluations[split] = metrics = report.tally.metrics()
        self._record({"step": report.step} | {f"{split}/{k}": v for k, v in metrics.items()})
        self._terminal.evaluation(split, report.step, metrics)

    def finish(self) -> None:
        summary = {
            "steps": self._step,
            "samples": self.samples,
            "samples_per_second": self.samples / self._seconds,
            "restarts": 0,
            "resumed_from": 0,
        } | self._evaluations
        self._folder.write_summary(summary)
        self._terminal.say(f"Trained on {self.samples:,} samples in {self._seconds:,.1f} s.")

    def _record(self, line: dict[str, Any]) -> None:
        self._folder.append_metrics(line)
        self._log(line)


def _check_finite(report: Report, what: str) -> None:
    if report.diverged_at is not None:
        raise RunError(
            f"{what} is not finite at step {report.diverged_at}. Lower optimizer.dense.lr or "
            "optimizer.sparse.lr; under `dense_transform: none`, check the dense values too."
        )
