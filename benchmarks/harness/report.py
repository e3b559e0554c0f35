"""How every benchmark prints: Markdown tables to standard output, progress to standard error."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from statistics import median

Row = dict[str, str]  # each cell under its column's heading


def print_table(rows: Sequence[Row], notes: Iterable[str] = ()) -> None:
    """Print the rows, and the notes below them. A row may leave out cells, which stay empty."""
    columns = list(dict.fromkeys(column for row in rows for column in row))
    if rows:
        print(_line(columns))
        print("|---" * len(columns) + "|")
        for row in rows:
            print(_line(row.get(column, "") for column in columns))
        print()
    for note in notes:
        print(note)
    sys.stdout.flush()  # so that a benchmark that is cut short leaves its earlier tables


def print_figures(figures: Mapping[str, str]) -> None:
    """Print figures of different kinds as a table, one to a row."""
    print_table([{"Measure": name, "Result": figure} for name, figure in figures.items()])


def progress(text: object) -> None:
    sys.stderr.write(f"{text}\n")  # in one write, as several processes may report at once


def median_and_range(values: Sequence[float], spec: str) -> str:
    """Return a cell such as "2.92 (2.91 to 2.95)". `spec` formats each number."""
    return f"{median(values):{spec}} ({min(values):{spec}} to {max(values):{spec}})"


def optional(value: float | None, spec: str) -> str:
    """Return a cell that is empty if nothing was measured."""
    return "" if value is None else format(value, spec)


def _line(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"
