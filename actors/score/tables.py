"""Lays out an evaluation's slices and its ranking of the inputs as tables for the terminal."""

from collections.abc import Iterator
from typing import Any

from trainer.core.formatting import format_metric, metric_name
from trainer.core.sections.tasks import POPULARITY
from trainer.inference.slices import MAX_SLICES, MISSING

Metrics = dict[str, Any]
Table = list[dict[str, str]]

# Left to `--json`, so that a table fits a terminal.
_UNSHOWN = (
    "rows",
    "labels",
    "normalized_entropy",
    "loss",
    "target_seen_share",
    "target_unknown_share",
    POPULARITY,
)


def breakdown(metrics: Metrics) -> Iterator[tuple[str, Table]]:
    """Yield each title and its table, which may be empty, of `--by` and `--importance`."""
    for column, slices in metrics.get("slices", {}).items():
        if slices is None:
            yield f"{column} has over {MAX_SLICES:,} values, which are not listed.", []
            continue
        named = [({"value": "(none)" if x == MISSING else x}, of) for x, of in slices.items()]
        yield from _by_label(f"By {column}", named)
    if "ids" in metrics:
        named = [
            ({"feature": feature, "ids": name}, figures)
            for feature, slices in metrics["ids"].items()
            for name, figures in slices.items()
            if "unknown" in slices
        ]
        yield from _by_label("By ids", named) if named else [("All ids are known.", [])]
    if "importance" in metrics:
        yield _importance(**metrics["importance"])


def _by_label(
    title: str, slices: list[tuple[dict[str, str], Metrics]]
) -> Iterator[tuple[str, Table]]:
    """Yield a table for each label. Each slice comes with the cells that name it."""
    labels = list(slices[0][1].get("labels", [""]))
    for label in labels:
        rows = []
        for cells, metrics in slices:
            # Those at the top are the first label's, and the model's own.
            own = metrics if label == labels[0] else metrics["labels"][label]
            shown = {
                metric_name(key): format_metric(own[key]) for key in own if key not in _UNSHOWN
            }
            rows.append(cells | {"rows": f"{own['rows']:,}"} | shown)
        yield f"{title}{label and f', for {label}'}:", rows


def _importance(rows: int, baseline: Metrics, ranking: list[Metrics]) -> tuple[str, Table]:
    def change(shuffled: Metrics, key: str) -> str:
        is_defined = shuffled[key] is not None and baseline[key] is not None
        return f"{shuffled[key] - baseline[key]:+.4f}" if is_defined else format_metric(None)

    keys = ["loss", *(key for key in baseline if key not in _UNSHOWN)]
    table = [
        {"input": shuffled["name"], "kind": shuffled["kind"]}
        | {metric_name(key): change(shuffled["metrics"], key) for key in keys}
        for shuffled in ranking
    ]
    title = f"What shuffling each input changes, over {rows:,} rows"
    if labels := list(baseline.get("labels", ())):
        title += f". The loss is of all labels, and the rest for {labels[0]}"
    return f"{title}:", table
