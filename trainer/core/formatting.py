"""Formats sizes, metrics and tables for messages and reports."""

import re

_METRIC_NAMES = {"logloss": "log loss", "normalized_entropy": "NE", "pr_auc": "PR-AUC"}
_ACRONYMS = r"g?auc|rmse|mae|mrr|(ndcg|hr)@\d+"


def format_bytes(size: float) -> str:
    """Format a number of bytes in decimal units, as in `1.5 GB`."""
    if size >= 1e12:
        return f"{size / 1e12:,.1f} TB"
    if size >= 1e9:
        return f"{size / 1e9:,.1f} GB"
    if size >= 1e5 or size == 0:
        return f"{size / 1e6:,.1f} MB"
    return f"{size / 1e3:,.1f} kB"


def metric_name(key: str) -> str:
    return key.upper() if re.fullmatch(_ACRONYMS, key) else _METRIC_NAMES.get(key, key)


def format_metric(value: float | None) -> str:
    if value is None:
        return "undefined"
    return f"{value:.4f}" if 1e-4 <= abs(value) < 1e6 or not value else f"{value:.2e}"


def printable(text: str) -> str:
    """Escape line breaks and the terminal's control codes, which a user's text may have."""
    return text if text.isprintable() else repr(text)


def table_lines(rows: list[dict[str, str]]) -> list[str]:
    """Return the rows' keys and then each row, as `printable` lines whose columns are aligned."""
    header = {key: key for key in rows[0]}
    cells = [[printable(row[key]) for key in header] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
