"""The `report` command: reads the runs, writes their page, and prints its gist."""

from collections.abc import Sequence

from launch.report import quality
from launch.report.comparison import Comparison
from launch.report.history import History
from launch.report.page import page
from launch.report.verdict import verdict
from trainer.core.formatting import printable, table_lines
from trainer.io.folder import Folder
from trainer.io.paths import absolute
from trainer.io.run_files import REPORT
from trainer.outputs.atomic import new_file
from trainer.outputs.ownership import is_own


def report(runs: Sequence[str], output: str | None, overwrite: bool) -> None:
    """Draw one run, by default into its folder, or compare several, by default into this one."""
    folders = list(dict.fromkeys(str(Folder(absolute(run))) for run in runs))
    histories = [History.read(Folder(folder)) for folder in folders]
    if len(histories) == 1:
        (history,) = histories
        home = Folder(folders[0])
        html = page(history)
        about = [quality.about_best_step(history), quality.about_baseline(history)]
        lines = list(filter(None, [*about, " ".join(verdict(history))]))
    else:
        comparison = Comparison(folders, histories)
        home = Folder(absolute("."))
        html = comparison.page()
        tables = filter(None, [comparison.differences(), comparison.overview()])
        lines = [line for rows in tables for line in (*table_lines(rows), "")]
        lines += filter(None, [comparison.caveat()])
    target = absolute(output) if output else home.path(REPORT)
    is_earlier_report = not output and is_own(home, REPORT)
    with new_file(target, overwrite or is_earlier_report) as partial:
        partial.write_text(html, "utf-8")
    print(*map(printable, [*lines, f"Wrote {target}."]), sep="\n")
