import json
import re
import subprocess
import sys
import tempfile

import pytest

from launch.config.loader import load_config
from tests.support.command import ROOT, started, write_config
from tests.support.loopback import cluster_environment
from tests.support.samples import click_tree, write_clicks


@pytest.mark.slow
def test_the_tune_example_trains_in_its_trials_and_names_the_best(tmp_path):
    write_clicks(tmp_path / "clicks.parquet", 600)
    tree = click_tree(tmp_path / "clicks.parquet", wandb={"mode": "disabled"})
    tree["data"]["train"] = "clicks.parquet"
    write_config(tmp_path, tree)
    command = [sys.executable, ROOT / "examples" / "tune_search.py", "config.yaml", "--trials=2"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    # The paths of Ray's sockets would be too long under pytest's folders.
    with tempfile.TemporaryDirectory(prefix="ray-", ignore_cleanup_errors=True) as short:
        env = cluster_environment(tmp_path / "home") | {"RAY_TMPDIR": short}
        with started(command, cwd=tmp_path, env=env, **pipes) as search:
            output, _ = search.communicate(timeout=300)
    assert search.returncode == 0, output

    runs = [path.parent for path in tmp_path.glob("runs/search/*/config.yaml")]
    assert len({load_config(str(run / "config.yaml")).optimizer.sparse.lr for run in runs}) == 2

    def auc(run):
        lines = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
        return next(line["valid/auc"] for line in lines if "valid/auc" in line)

    best = max(runs, key=auc)
    assert re.search(f"Best: valid/auc {auc(best):.4f} in {best},", output), output
