"""The README's commands, in order, on a file as a user might have saved it."""

import json
import re
import shlex
import subprocess
from itertools import takewhile

import numpy as np
import pandas as pd
import pytest

from tests.support.browser import seen_in_browser
from tests.support.command import ROOT, by_process, environment, readme_commands, shardline

START_RAY = ("doctor", "train")


def write_files(folder):
    rng, rows = np.random.default_rng(0), 5000
    user, kind = rng.integers(80, size=rows), rng.choice(["a", "b"], rows)
    clicked = rng.random(rows) < 0.1 + 0.5 * (user % 2) + 0.3 * (kind == "a")
    frame = pd.DataFrame(
        {"user": user, "<script>": kind, "price": rng.random(rows), "Clicked": clicked}
    )
    frame.to_csv(folder / "clicks.csv", sep=";", encoding="utf-8-sig", lineterminator="\r\n")
    frame[:50].drop(columns="Clicked").to_csv(folder / "today.csv", index=False)
    return frame


@pytest.mark.slow
def test_the_readmes_commands_lead_from_a_file_to_a_report_scores_and_an_export(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    frame, said = write_files(tmp_path), {}
    # test_next_item.py runs those from `prepare` on.
    of_clicks = takewhile(lambda line: "shardline prepare" not in line, readme_commands())
    for program, *arguments in map(shlex.split, of_clicks):
        if program != "shardline" or arguments[0] == "submit":  # see the test below
            continue
        if arguments[0] in START_RAY:
            env = environment(tmp_path / "home")
            said[arguments[0]] = by_process(tmp_path, env, *arguments).output()
        else:
            said[arguments[0]] = shardline(*arguments).output()

    assert re.search("ok +Kernels .*\nok +Ray +a worker starts", said["doctor"])
    assert json.loads((tmp_path / "runs/clicks/summary.json").read_text())["valid"]["auc"] > 0.75
    assert re.search(r"user +100,000,000,000 .* 0-127", said["plan"])
    assert "(5,000 rows)" in said["evaluate"]
    assert (tmp_path / "clicks-model/spec.json").exists()

    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)
    exec(example, names := {"table": frame[:50]})
    written = pd.read_parquet("scores.parquet")
    assert written["user"].tolist() == [*map(str, frame["user"][:50])]
    np.testing.assert_allclose(names["scores"]["score"], written["score"], atol=1e-6)

    seen = seen_in_browser(tmp_path / "runs/clicks/report.html", 1200)
    assert all(line in seen["text"] for line in said["report"].splitlines()[:2])
    assert ("<script>" in seen["cells"], "script" in seen["tags"]) == (True, False)
    assert (len(seen["charts"]), seen["clipped"]) == (13, 0)


def test_the_readmes_make_commands_run_the_quick_start_and_the_tests():
    """test_package.py runs the quick start, and test_head.py the line that submits."""
    others = [line for line in readme_commands() if not line.startswith("shardline ")]
    assert others == ["make quickstart", "make test", "source .venv/bin/activate"]
    recipes = subprocess.check_output(["make", "-n", "quickstart", "test"], cwd=ROOT, text=True)
    assert "\n.venv/bin/shardline train quickstart\n" in f"\n{recipes}"
    assert "\n.venv/bin/pytest " in recipes


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
        return {re.sub(r"[^\w -]", "", text.lower()).replace(" ", "-") for text in headings}

    broken = []
    for page in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")):
        for path, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.relative_to(ROOT)}: {path}#{anchor}")
    assert broken == []
