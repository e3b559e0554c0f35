"""Handles CSV rows with the wrong number of fields: they are refused or, if asked, skipped."""

from collections.abc import Iterable
from typing import Any

from pyarrow.csv import InvalidRow

from trainer.data.sources.text.csv_dialect import Dialect

OPEN_QUOTE = "Is a closing quote missing?"
# From so many skipped rows on, a file with mostly bad rows is refused without reading to its end.
CHECK_AFTER_SKIPPED = 1000


class BadRowHandler:
    """pyarrow's `invalid_row_handler` for one pass over one file.

    It counts the rows that it has `skipped`. If it stops the parser, `refused` is the row to blame.
    """

    def __init__(self, skips: bool) -> None:
        self._skips = skips
        self.skipped = 0
        self._first: InvalidRow | None = None
        self.refused: Any = None
        self.last_line = 0  # of the refused row, once it has been explained
        self.rows_before = 0  # the file's rows before the chunk that is being parsed

    def __call__(self, row: InvalidRow) -> str:
        """Tell pyarrow's parser what to do."""
        if not row.text.strip():
            return "skip"
        row = row._replace(number=self.rows_before + row.number)
        # A row of several lines may be many rows, behind a stray quote.
        if not self._skips or "\n" in row.text.strip():
            self.refused = row
            return "error"
        self._first = self._first or row
        self.skipped += 1
        if self.skipped >= CHECK_AFTER_SKIPPED:
            self.check(row.number - self.skipped)
        return "error" if self.refused else "skip"

    def check(self, good_rows: int) -> None:
        """Refuse the file if most rows are bad, as the fault then lies in its header or dialect."""
        if self.skipped > good_rows:
            self.refused = self._first

    def explain(self, path: str, lines: Iterable[tuple[int, str]], dialect: Dialect) -> str:
        """Return the message for the refused row, and set `last_line`.

        pyarrow counts neither blank lines nor those within quotes, so the row is looked for in
        `lines`.
        """
        row = self.refused
        start = row.text.partition("\n")[0].strip()
        found = (n for n, line in lines if n >= row.number and line.strip() == start)
        line = next(found, row.number)
        self.last_line = line + row.text.count("\n") + 1
        remedy = "Mend or remove it, or skip such rows with data.bad_rows=skip or --skip-bad-rows."
        if '\\"' in row.text:
            remedy = 'Write a quote as "", not \\".'
        elif "\n" in row.text.strip():
            remedy = OPEN_QUOTE
        elif row is self._first:
            remedy = "Most rows are misshapen, so none is skipped."
        if dialect.has_header and row.actual_columns > row.expected_columns:
            remedy += " If all rows are so long, the header lacks a name."
        return (
            f"{path}, line {line}: it has {row.actual_columns} fields, but "
            f"{dialect.named_by} has {row.expected_columns}: {row.text!r:.80}. {remedy}"
        )
