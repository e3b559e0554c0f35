"""The HTML that all reports share. A page has no script, and may load nothing."""

from collections.abc import Container, Iterable
from html import escape
from pathlib import Path

from trainer.planner.summary import Rows

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"


def document(title: str, body: Iterable[str]) -> str:
    return (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(title)} · Shardline</title>"
        f"<style>{Path(__file__).with_name('page.css').read_text()}</style>"
        f"<main>{''.join(body)}</main></html>\n"
    )


def heading(text: str, note: str = "") -> str:
    return f"<h2>{text}</h2>" + (note and f"<p class='note'>{escape(note)}</p>")


def section(title: str, *charts: str, note: str = "") -> str:
    """Return the charts under a heading, or an empty string if all are empty."""
    grid = f"<div class='charts'>{''.join(charts)}</div>"
    return heading(title, note) + grid if any(charts) else ""


def table(rows: Rows, bold: Container[tuple[int, str]] = ()) -> str:
    """`bold` has the row's index and the column's heading of each cell to stress."""

    def cell(index: int, key: str) -> str:
        text = escape(rows[index][key])
        return f"<td><b>{text}</b></td>" if (index, key) in bold else f"<td>{text}</td>"

    head = "".join(f"<th>{escape(key)}</th>" for key in rows[0])
    cells = ("".join(cell(index, key) for key in row) for index, row in enumerate(rows))
    return f"<div class='table'><table><tr>{head}<tr>{'<tr>'.join(cells)}</table></div>"
