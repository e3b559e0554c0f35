"""Lays out a run's history as one HTML page."""

from array import array
from collections.abc import Iterator
from html import escape

from launch.report import freshness, quality
from launch.report.charts import bar_chart, calibration_chart, line_chart, short
from launch.report.history import History, Series
from launch.report.layout import document, heading, section, table
from launch.report.verdict import verdict
from trainer.core.formatting import format_bytes, format_metric
from trainer.data.config import SPLITS
from trainer.outputs.ownership import dump_config
from trainer.planner.summary import table_rows, worker_rows

SHOWN_CHECKPOINTS = 20
CHARTED_TABLES = 3  # the largest keyed ones, as there are so many colours


def page(history: History) -> str:
    """Return the whole page as HTML, with its styles and charts inline."""
    bound, *explanation = verdict(history)
    config = dump_config(history.masked_config)
    body = [
        f"<h1>{escape(history.name)}</h1><p class='state'>{escape(_state(history))}</p>",
        f"<div class='figures'>{''.join(_figures(history))}</div>",
        f"<p class='verdict'><b>{escape(bound)}</b> {escape(' '.join(explanation))}</p>",
        _beside_popularity(history),
        *freshness.sections(history),
        section("Quality", *_quality(history), note=quality.about_best_step(history)),
        section("Calibration", *_calibration(history), note=quality.ABOUT_CALIBRATION),
        section("Speed", *_speed(history)),
        section("Memory and caches", *_memory(history)),
        _ids(history),
        f"<h2>Plan</h2>{table(table_rows(history.plan))}{table(worker_rows(history.plan))}",
        _checkpoints(history),
        f"<details><summary>Config</summary><pre>{escape(config)}</pre></details>",
    ]
    return document(history.name, body)


def _state(history: History) -> str:
    """Return the line under the title: how far the run is, its workers and its restarts."""
    workers = history.plan["workers"]
    device = "GPU" if workers[0]["device"] == "cuda" else "CPU"
    kind = f"{device} workers" if len(workers) > 1 else f"{device} worker"
    state = "Finished" if history.summary else "Not finished,"
    restarts = history.summary["restarts"] if history.summary else history.last("restarts") or 0
    return (
        f"{state} at step {history.last('step') or 0:,.0f}"
        f" · {len(workers)} {kind} · {restarts:.0f} restart{'' if restarts == 1 else 's'}"
    )


def _figures(history: History) -> Iterator[str]:
    """Return the headline figures at the top of the page."""
    shown = freshness.figures(history)
    for split, name in quality.EVALUATIONS.items():
        for metric in quality.headline_metrics(history):
            if (value := quality.result(history, split, metric)) is not None:
                shown[f"{name} {metric.name}"] = format_metric(value)
    if best := quality.best(history):
        shown["Best step"] = f"{best.step:,}"
    shown["Samples"] = short(history.last("samples") or 0)
    shown["Samples a second"] = short(round(history.typical("samples_per_second")))
    return (f"<div><b>{value}</b>{escape(name)}</div>" for name, value in shown.items())


def _beside_popularity(history: History) -> str:
    """Return a table of a retrieval model's metrics and the baseline's, or "" for another task."""
    about = quality.about_baseline(history)
    if not about:
        return ""
    rows = []
    for metric in quality.metrics(history):
        row = {"Metric": metric.title}
        for split, name in quality.EVALUATIONS.items():
            if history.last(f"{split}/rows"):
                row[name] = format_metric(quality.result(history, split, metric))
                popular = quality.baseline_result(history, split, metric)
                row[f"{name}, popularity"] = format_metric(popular)
        rows.append(row)
    return heading("Beside popularity", about) + table(rows)


def _lines(history: History, title: str, keys: dict[str, str]) -> str:
    """Return a line chart. `keys` maps each line's name to its metric."""
    return line_chart(title, {name: history.get(key) for name, key in keys.items()}, from_zero=True)


def _quality(history: History) -> Iterator[str]:
    """Yield a chart for each label and metric, in which the best step is marked."""
    best = quality.best(history)
    for metric in quality.metrics(history):
        lines = {split: history.get(metric.key(split)) for split in SPLITS}
        if (restored := quality.restored_step(history)) and lines["test"].steps:
            lines["test"] = Series(array("q", [restored]), lines["test"].values[-1:])
        lines["popularity"] = quality.baseline(history, "valid", metric)
        lines["progressive"] = history.get(metric.key("progressive"))
        yield line_chart(metric.title, lines, from_zero=False, marked_step=best and best.step)
    losses = {"loss": history.get("loss"), "progressive": history.get("progressive/loss")}
    yield line_chart("Training loss", losses, from_zero=False)


def _calibration(history: History) -> Iterator[str]:
    curves = {split: quality.calibration(history, split) for split in SPLITS}
    for label in curves["valid"] | curves["test"]:
        yield calibration_chart(
            f"Of {label}", {split: of.get(label, []) for split, of in curves.items()}
        )


def _speed(history: History) -> Iterator[str]:
    yield _lines(history, "Samples a second", {"samples": "samples_per_second"})
    waits = {"data wait": "time/data_wait_ms"}
    if history.total("time/disk_wait_ms"):
        waits["disk wait"] = "time/disk_wait_ms"
    yield _lines(history, "Milliseconds", {"step": "time/step_ms"} | waits)
    yield bar_chart("Milliseconds in each stage, which may overlap", history.stages)
    if len(history.plan["workers"]) > 1:
        yield _lines(history, "The busiest worker's extra share", {"imbalance": "time/imbalance"})


def _memory(history: History) -> Iterator[str]:
    kinds = {"RAM": "resident", "GPU reserved": "reserved", "GPU allocated": "allocated"}
    sizes = {name: f"memory/{kind}_gb" for name, kind in kinds.items()}
    yield _lines(history, "Fullest worker, GB", sizes)
    hit_rates = {tier: f"tiers/{tier}_hit_rate" for tier in ("device", "host", "disk")}
    yield _lines(history, "Hit rate", hit_rates)
    yield _lines(history, "Misses a step", {"misses": "tiers/misses_per_step"})


def _ids(history: History) -> str:
    """Return how the keyed tables have grown, and how full the hashed ones are."""

    def shown(name: str, metric: str, form: str, total: bool = False) -> str:
        key = f"tables/{name}/{metric}"
        value = history.total(key) if total else history.last(key)
        return format(value, form) if key in history.series else ""

    tables = history.plan["tables"]
    rows = [
        {
            "Table": name,
            "Rows": shown(name, "rows", ",.0f"),
            "Admitted": shown(name, "admitted", ",.0f", total=True),
            "Evicted": shown(name, "evicted", ",.0f", total=True),
            "Unknown ids, lately": shown(name, "unknown_share", ".1%"),
            "Hashed rows in use": shown(name, "fill", ".1%"),
        }
        for name in tables
    ]
    columns = [key for key in rows[0] if any(row[key] for row in rows)]
    if len(columns) == 1:
        return ""
    largest = sorted(tables, key=lambda name: -(history.last(f"tables/{name}/rows") or 0))
    charts = (
        _lines(history, title, {name: f"tables/{name}/{key}" for name in largest[:CHARTED_TABLES]})
        for key, title in (("rows", "Rows"), ("unknown_share", "Share of unknown ids"))
    )
    listed = table([{key: row[key] for key in columns} for row in rows])
    return f"{section('Ids', *charts) or '<h2>Ids</h2>'}{listed}"


def _checkpoints(history: History) -> str:
    rows = [
        {
            "Step": f"{line['checkpoint/step']:,}",
            "Kind": line["checkpoint/kind"],
            "Bytes": format_bytes(1e9 * line["checkpoint/gb"]),
            "Pause": f"{line['checkpoint/pause_seconds']:.2f} s",
            "Write": f"{line['checkpoint/write_seconds']:.2f} s",
            "Folder": line.get("checkpoint/path", ""),
        }
        for line in history.checkpoints[-SHOWN_CHECKPOINTS:]
    ]
    return f"<h2>Latest saves</h2>{table(rows)}" if rows else ""
