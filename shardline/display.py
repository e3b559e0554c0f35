"""Shows a run's messages and progress in the caller's terminal, notebook or log."""

import shutil
import sys

BAR_WIDTH = 16
NOTEBOOK_COLUMNS = 140


class Display:
    """Prints to the caller's own streams. When it is `quiet`, it prints only warnings."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._bar_columns = 0  # of the line that the bar is on; 0 if there is none

    def say(self, text: str) -> None:
        if not self._quiet:
            self.end_bar()
            print(text, flush=True)

    def warn(self, text: str) -> None:
        self.end_bar()
        print(f"Warning: {text}", file=sys.stderr, flush=True)

    def progress(self, share: float, text: str) -> None:
        """Redraw a bar in place or, where nothing can be redrawn, print a line."""
        columns = _redrawable_columns()
        if self._quiet or not columns:
            self.say(text)
            return
        bar = ("#" * round(share * BAR_WIDTH)).ljust(BAR_WIDTH, ".")
        line = f"[{bar}] {text}"[:columns].ljust(self._bar_columns)
        self._bar_columns = len(line)
        print(f"\r{line}", end="", flush=True)

    def end_bar(self) -> None:
        if self._bar_columns:
            self._bar_columns = 0
            print(flush=True)


def _redrawable_columns() -> int:
    """Return the width of a line that a carriage return redraws, or 0 in a file or a pipe."""
    if "ipykernel" in sys.modules:
        return NOTEBOOK_COLUMNS
    return shutil.get_terminal_size().columns - 1 if sys.stdout.isatty() else 0
