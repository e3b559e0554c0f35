"""The tutorial's commands and Python, in order, on the real MovieTweetings."""

import gzip
import json
import re
import shlex
import subprocess
from pathlib import Path, PurePosixPath

import numpy as np
import pyarrow.parquet as pq
import pytest
import yaml

from tests.support.command import ROOT, by_process, environment, real_data, shardline

pytestmark = pytest.mark.slow


def blocks(language, page="tutorial"):
    page = (ROOT / f"docs/{page}.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def unpack_in_place_of_download(url, raw):
    name = PurePosixPath(url).name
    Path(name).write_bytes(gzip.decompress((raw / f"{name}.gz").read_bytes()))


def follow(commands, home):
    """Run commands of the tutorial in the working directory. Return what Shardline's have said."""
    raw = real_data("movietweetings/raw")
    env = environment(home)
    said = {}
    for line in "".join(commands).replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line)
        if program == "curl":
            unpack_in_place_of_download(arguments[-1], raw)
        elif program != "shardline":
            subprocess.run(line, shell=True, env=env, check=True, timeout=300)
        elif arguments[0] == "train":  # it starts Ray
            by_process(Path.cwd(), env, *arguments).output()
        else:
            said[arguments[0]] = shardline(*arguments).output()
    return said


def assert_same_rows(prepared, snapshot):
    """The snapshots that the recipes were tuned on have genres as lists, and rounded means."""
    found = pq.read_table(prepared).to_pydict()
    expected = pq.read_table(snapshot).to_pydict()
    found["genres"] = [text.split("|") if text else [] for text in found["genres"]]
    found["prior_mean_rating"] = [x and round(x, 3) for x in found["prior_mean_rating"]]
    assert [name for name in expected if found[name] != expected[name]] == []


def test_tutorial_leads_from_the_download_to_scores(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    said = follow(blocks("sh"), tmp_path / "home")

    for name in ("train.parquet", "valid.parquet", "test.parquet"):
        assert_same_rows(f"data/movietweetings/{name}", real_data("movietweetings") / name)

    (excerpt,) = map(yaml.safe_load, blocks("yaml"))
    config = yaml.safe_load(Path("data/movietweetings/config.yaml").read_text())
    for section, keys in excerpt.items():
        assert keys.items() <= config[section].items()

    auc = json.loads(Path("runs/movies/summary.json").read_text())["test"]["auc"]
    assert auc == pytest.approx(0.78, abs=0.015)
    assert Path("runs/movies/report.html").exists()
    assert "(14,170 rows)" in said["evaluate"]

    written = pq.read_table("scores.parquet")
    assert written.column_names == ["user_id", "movie_id", "score"]
    (example,) = blocks("python")
    names = {}
    exec(example, names)
    np.testing.assert_allclose(names["scores"]["score"], written["score"], atol=1e-6)

    # The first examples of two guides go on from this run.
    follow(blocks("sh", "guides/export")[:1], tmp_path / "home")
    exec(blocks("python", "guides/export")[0], names)
    request = json.loads(shlex.split(blocks("sh", "guides/serving")[1])[-1])
    assert names["model"].predict(request) == names["scores"]
    assert len(names["scores"]) == 2
