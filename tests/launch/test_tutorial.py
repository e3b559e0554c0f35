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


def blocks(language):
    page = (ROOT / "docs/tutorial.md").read_text()
    return re.findall(rf"```{language}\n(.*?)```", page, re.DOTALL)


def unpack_in_place_of_download(url, raw):
    name = PurePosixPath(url).name
    Path(name).write_bytes(gzip.decompress((raw / f"{name}.gz").read_bytes()))


def test_tutorial_leads_from_the_download_to_scores(tmp_path, monkeypatch):
    raw = real_data("movietweetings/raw")
    env = environment(tmp_path / "home")
    monkeypatch.chdir(tmp_path)
    said = {}
    for program, *arguments in map(shlex.split, "".join(blocks("sh")).splitlines()):
        if program == "curl":
            unpack_in_place_of_download(arguments[-1], raw)
        elif program != "shardline":
            subprocess.run([program, *arguments], env=env, check=True, timeout=300)
        elif arguments[0] == "train":  # it starts Ray
            by_process(tmp_path, env, *arguments).output()
        else:
            said[arguments[0]] = shardline(*arguments).output()

    (excerpt,) = map(yaml.safe_load, blocks("yaml"))
    config = yaml.safe_load(Path("movies.yaml").read_text())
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
