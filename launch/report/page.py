"""Lays out a run's history as one HTML page, which has no script and may load nothing."""

from array import array
from collections.abc import Iterator
from html import escape
from pathlib import Path

from launch.report.charts import bar_chart, line_chart, short
from launch.report.history import History, Series
from launch.report.verdict import verdict
from trainer.core.formatting import format_bytes
from trainer.planner.summary import Rows, table_rows, worker_rows

SHOWN_CHECKPOINTS = 20
CHARTED_TABLES = 3  # the largest keyed ones, as there are so many colours
SPLITS = ("train", "valid", "test")
_QUALITY = {"auc": "AUC", "gauc": "GAUC", "logloss": "Log loss", "calibration": "Calibration"}
_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def page(history: History) -> str:
    """Return the whole page as HTML, with its styles and charts inline."""
    bound, *explanation = verdict(history)
    body = [
        f"<h1>{escape(history.name)}</h1><p class='state'>{escape(_state(history))}</p>",
        f"<div class='figures'>{''.join(_figures(history))}</div>",
        f"<p class='verdict'><b>{escape(bound)}</b> {escape(' '.join(explanation))}</p>",
        _charts("Quality", *_quality(history)),
        _charts("Speed", *_speed(history)),
        _charts("Memory and caches", *_memory(history)),
        _ids(history),
        f"<h2>Plan</h2>{_table(table_rows(history.plan))}{_table(worker_rows(history.plan))}",
        _checkpoints(history),
        f"<details><summary>Config</summary><pre>{escape(history.config)}</pre></details>",
    ]
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(history.name)} · Shardline</title>"
        f"<style>{Path(__file__).with_name('page.css').read_text()}</style>"
        f"<main>{''.join(body)}</main></html>\n"
    )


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
    summary = history.summary or {}
    shown = {}
    for split, name in (("valid", "Validation"), ("test", "Test")):
        for key in ("auc", "logloss"):
            value = summary[split][key] if split in summary else history.last(f"{split}/{key}")
            if value is not None:
                shown[f"{name} {'AUC' if key == 'auc' else 'log loss'}"] = f"{value:.4f}"
    shown["Samples"] = short(history.last("samples") or 0)
    shown["Samples a second"] = short(round(history.typical("samples_per_second")))
    return (f"<div><b>{value}</b>{name}</div>" for name, value in shown.items())


def _lines(history: History, title: str, keys: dict[str, str], from_zero: bool = True) -> str:
    """Return a line chart. `keys` maps each line's name to its metric."""
    nothing = Series(array("q"), array("d"))
    lines = {name: history.series.get(key, nothing) for name, key in keys.items()}
    return line_chart(title, lines, from_zero)


def _quality(history: History) -> Iterator[str]:
    """Yield a chart for each label and metric."""
    named = (key for key in history.series if key.startswith("train/") and key.endswith("/logloss"))
    labels = [key.removeprefix("train/").removesuffix("logloss") for key in named]
    # `labels` has key prefixes: "" and then, with several labels, one such as "click/" for each.
    # The keys with no prefix only repeat the first label's.
    for label in labels[1:] or [""]:
        for metric, title in _QUALITY.items():
            keys = {split: f"{split}/{label}{metric}" for split in SPLITS}
            caption = f"{title} of {label[:-1]}" if label else title
            yield _lines(history, caption, keys, from_zero=False)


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
    listed = _table([{key: row[key] for key in columns} for row in rows])
    return f"{_charts('Ids', *charts) or '<h2>Ids</h2>'}{listed}"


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
    return f"<h2>Latest saves</h2>{_table(rows)}" if rows else ""


def _charts(heading: str, *charts: str) -> str:
    return f"<h2>{heading}</h2><div class='charts'>{''.join(charts)}</div>" if any(charts) else ""


def _table(rows: Rows) -> str:
    head = "".join(f"<th>{escape(key)}</th>" for key in rows[0])
    cells = ("".join(f"<td>{escape(cell)}</td>" for cell in row.values()) for row in rows)
    return f"<div class='table'><table><tr>{head}<tr>{'<tr>'.join(cells)}</table></div>"
