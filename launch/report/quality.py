"""What a run's history says of its model: its metrics, its best step and its calibration.

The metrics are those that the run has logged, so any kind of task and a user's own are covered.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from launch.report.history import Curve, History, Series
from trainer.checkpoint.manifest import folder_name
from trainer.core.formatting import format_metric, metric_name
from trainer.core.sections.tasks import (
    POPULARITY,
    RESERVED_METRICS,
    USUAL_CUTOFF,
    best_key,
    direction_of,
)
from trainer.data.config import SPLITS
from trainer.io.run_files import CHECKPOINTS
from trainer.monitoring.advice import about_misses

EVALUATIONS = {"valid": "Validation", "test": "Test"}
ABOUT_CALIBRATION = (
    "The label's mean (up) by the mean prediction (across), for each tenth of the rows. For "
    "classes, how often the likeliest was right by its probability. A calibrated model is on the "
    "dashed line."
)
# The metrics that sum up each kind of task. A run's is the first kind whose first one it has.
_HEADLINES = (("auc", "logloss"), ("rmse", "mae"), ("logloss", "accuracy"))
_SHARES = ("target_seen_share", "target_unknown_share")  # of the data, whatever the model


class Metric(NamedTuple):
    """One measure of a model's quality."""

    label: str  # "" for the only label's, and for a model's own
    measure: str

    def key(self, split: str) -> str:
        return "/".join(filter(None, [split, *self]))

    @property
    def name(self) -> str:
        return metric_name(self.measure) + (self.label and f" of {self.label}")

    @property
    def title(self) -> str:
        return self.name[0].upper() + self.name[1:]


class Best(NamedTuple):
    """The validation with the best value of the metric that `checkpoint.best` names."""

    metric: Metric
    step: int
    value: float


def metrics(history: History) -> list[Metric]:
    """Return each metric that the run has logged for some split, label by label."""
    found: dict[Metric, None] = {}
    retrieves = _retrieves(history)
    for key in history.series:
        split, _, rest = key.partition("/")
        label, _, measure = rest.rpartition("/")
        is_count = measure in ("rows", "seconds", *_SHARES) or rest.startswith("unknown_share/")
        if split in SPLITS and not (is_count or (label == POPULARITY and retrieves)):
            found[Metric(label, measure)] = None
    labels = list(dict.fromkeys(metric.label for metric in found if metric.label))
    # With several labels, the keys that name none repeat the first one's.
    first = _first_label(history)
    kept = [x for x in found if x.label or not (first and Metric(first, x.measure) in found)]
    return sorted(kept, key=lambda metric: [*labels, ""].index(metric.label))


def labelled(history: History) -> History:
    """Name a lone label in its metrics' keys as several are, to compare it with other labels."""
    label = history.settings.get("data.label")
    if not isinstance(label, str):
        return history
    series = history.series | {
        Metric(label, metric.measure).key(split): history.series[metric.key(split)]
        for metric in metrics(history)
        for split in SPLITS
        if metric.key(split) in history.series and re.fullmatch(RESERVED_METRICS, metric.measure)
    }
    summary = history.summary and {
        key: value | {"labels": {label: value}} if key in EVALUATIONS else value
        for key, value in history.summary.items()
    }
    settings = history.settings | {"data.label": [label]}
    return replace(history, series=series, summary=summary, settings=settings)


def headline_metrics(history: History) -> list[Metric]:
    """Return the metric that the run is judged by, and those that sum up its first label."""
    logged = metrics(history)
    label = _first_label(history)
    headlines: Sequence[Sequence[str]] = _HEADLINES
    if cutoffs := [int(x.measure[3:]) for x in logged if re.fullmatch(r"hr@\d+", x.measure)]:
        k = USUAL_CUTOFF if USUAL_CUTOFF in cutoffs else min(cutoffs)
        headlines = [[f"ndcg@{k}", f"hr@{k}", f"recall@{max(cutoffs)}"]]
    kinds = ([Metric(label, measure) for measure in measures] for measures in headlines)
    usual = next((kind for kind in kinds if kind[0] in logged), [])
    chosen_label, measure, _ = best_key(str(history.settings.get("checkpoint.best")))
    chosen = [Metric(x, measure) for x in (chosen_label or label, "")]
    return list(dict.fromkeys([*[x for x in chosen if x in logged][:1], *usual]))


def direction(history: History, metric: Metric) -> int:
    """Return 1 if higher is better, -1 if lower is, and 0 if neither is known to be."""
    _, measure, sign = best_key(str(history.settings.get("checkpoint.best")))
    return sign if measure == metric.measure else direction_of(metric.measure)


def best(history: History) -> Best | None:
    """Return the best validation so far. The earliest wins a tie, as among checkpoints."""
    for metric in headline_metrics(history):
        values = dict(zip(*history.get(metric.key("valid")), strict=True))
        if values:
            sign = direction(history, metric)
            step = restored_step(history) or max(values, key=lambda step: sign * values[step])
            return Best(metric, step, values[step]) if step in values else None
    return None


def about_best_step(history: History) -> str:
    """Return sentences that name the best step and say where its model is, or "" if none is."""
    found = best(history)
    if not found:
        return ""
    text = (
        f"The best step is {found.step:,}, with a validation {found.metric.name} of "
        f"{format_metric(found.value)}."
    )
    if not history.summary:
        return text
    if found.step == (restored_step(history) or history.summary["steps"]):
        return f"{text} That is the run's model."
    text += f" The run's model is that of its last step, {history.summary['steps']:,}."
    is_saved = any(line["checkpoint/step"] == found.step for line in history.checkpoints)
    if is_saved and history.settings.get("checkpoint.best") != "none":
        text += f" The best is in {CHECKPOINTS}/{folder_name(found.step)}."
    return text


def result(history: History, split: str, metric: Metric) -> float | None:
    """Return a metric of the run's model or, while it trains, of its latest evaluation."""
    if not history.summary:
        return history.last(metric.key(split))
    figures = history.summary.get(split, {})
    own = figures.get("labels", {}).get(metric.label, {}) if metric.label else figures
    value: float | None = own.get(metric.measure)
    return value


def baseline(history: History, split: str, metric: Metric) -> Series:
    """Return what the most popular items reach in one of a retrieval run's metrics, by step."""
    is_own = _retrieves(history) and metric.key(split) in history.series
    return history.get(f"{split}/{POPULARITY}/{metric.measure}" if is_own else "")


def baseline_result(history: History, split: str, metric: Metric) -> float | None:
    values = baseline(history, split, metric).values
    return values[-1] if values else None


def about_baseline(history: History) -> str:
    """Return sentences on whether a retrieval model beats popularity, and what it cannot find."""
    for split, metric in product(reversed(EVALUATIONS), headline_metrics(history)[:1]):
        own = result(history, split, metric)
        popular = baseline_result(history, split, metric)
        if own is not None and popular is not None:
            name = EVALUATIONS[split].lower()
            shares = {key: history.last(f"{split}/{key}") for key in _SHARES}
            outcome = (
                f"The model {'beats' if own > popular else 'does not beat'} popularity: its {name} "
                f"{metric.name} is {format_metric(own)}, against {format_metric(popular)}."
            )
            return " ".join([outcome, *about_misses(shares, f"{name} rows")])
    return ""


def calibration(history: History, split: str) -> dict[str, Curve]:
    """Return each label's curve for the run's model or, while it trains, its latest evaluation."""
    by_step = history.calibration.get(split, {})
    restored = restored_step(history) if split == "valid" else None
    return by_step.get(restored or max(by_step, default=0), {})


def restored_step(history: History) -> int | None:
    """Return the step that early stopping has made the finished run's model."""
    return (history.summary or {}).get("best_step")


def _retrieves(history: History) -> bool:
    """Return whether the run's task is retrieval. A label of any other may be named popularity."""
    label = _first_label(history) or history.settings.get("data.label")
    return history.settings.get(f"tasks.{label}.kind") == "retrieval"


def _first_label(history: History) -> str:
    """Return the first of the labels that the keys name, or "" if they name none."""
    labels = history.settings.get("data.label")
    return labels[0] if isinstance(labels, list) else ""
