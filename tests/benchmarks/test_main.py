import re
from pathlib import Path

from benchmarks.__main__ import commands

PAGE = Path(__file__).parents[2] / "docs" / "benchmarks.md"


def test_the_benchmarks_page_has_exactly_the_commands_that_are_listed():
    documented = set(re.findall(r"python -m (benchmarks\.[\w.]+)", PAGE.read_text()))
    assert documented == commands().keys()
