"""The guide to daily training, on the real MovieTweetings, beside what it is meant to beat."""

import json
import re
import shlex
import subprocess
from pathlib import Path
from statistics import mean

import pytest

from tests.launch.test_tutorial import blocks, follow
from tests.support.command import ROOT, environment
from tests.support.without_ray import train_here

pytestmark = pytest.mark.slow

PAGE = (ROOT / "docs/guides/daily.md").read_text()
HASHED = "user.ttl_steps=null", "movie.max_rows=null", "user.rows=1000", "movie.rows=1000"


def week(folder, commands, *overrides):
    """Run the commands in a folder of their own. Return each day's output and its metrics."""
    folder.mkdir()
    (folder / "days").symlink_to(folder.parent / "days")
    (folder / "daily.yaml").write_text(re.search(r"```yaml\n(.*?)```", PAGE, re.DOTALL)[1])
    days = []
    for _, config, *settings in commands:
        output = train_here(folder, *settings, *overrides, config=config).output()
        run = folder / next(x for x in settings if x.startswith("run.dir=")).partition("=")[2]
        days.append((output, [*map(json.loads, (run / "metrics.jsonl").read_text().splitlines())]))
    return days


def next_days_auc(days):
    aucs = [line["test/auc"] for _, lines in days for line in lines if "test/auc" in line]
    assert len(aucs) == 7
    return mean(aucs)


def test_a_week_of_warm_starts_beats_cold_ones_and_a_small_hashed_table(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    follow(blocks("sh")[:2], tmp_path / "home")
    exec(re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1], {})
    script = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL))
    # The shell only prints the runs' arguments, so that they need not each start Ray.
    shell = ["bash", "-ec", f'shardline() {{ echo "$@"; }}\n{script}']
    printed = subprocess.check_output(shell, env=environment(tmp_path / "home"), text=True)
    commands = [shlex.split(line) for line in printed.splitlines() if line.startswith("train ")]

    days = week(Path(tmp_path, "keyed"), commands)
    assert "fresh genre (new)" in days[3][0]
    assert "dropped year" in days[5][0]
    assert all(sum(x.get("tables/movie/evicted", 0) for x in lines) for _, lines in days)
    assert sum(x.get("tables/user/evicted", 0) for _, lines in days[1:] for x in lines)

    hashed = week(tmp_path / "hashed", commands, *(f"tables.{x}" for x in HASHED))
    cold = week(tmp_path / "cold", commands[1:], "run.init_from=null")
    found = [next_days_auc(side) for side in (days, hashed, cold)]
    assert found[0] > max(found[1:]) + 0.01
    stated = re.findall(r"\| \**(0\.\d+)\** \|", PAGE)
    assert found == pytest.approx([*map(float, stated)], abs=0.01)
