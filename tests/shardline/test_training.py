"""`shardline.train`. The runs share one cluster, which the last test ends."""

import json
import os
import signal
import sys
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import psutil
import pytest
import wandb
import yaml
from sklearn.metrics import roc_auc_score
from wandb.agents.pyagent import Agent

import shardline
from actors.cluster.signals import ENDINGS
from examples import wandb_sweep
from launch.config.loader import load_config
from shardline.display import Display
from shardline.settings import checked_config
from shardline.training import _as_files
from tests.support import own_models
from tests.support.command import environment, write_config
from tests.support.retrieval import retrieval_tree
from tests.support.samples import click_tree, clicks, write_clicks
from tests.support.wandb_server import HISTORY, SUMMARY, wandb_server
from trainer.io.folder import Folder

OWN_MODEL = """
from torch import nn

class Ranker(nn.Module):
    def __init__(self, shapes):
        super().__init__()
        {}

    def forward(self, inputs):
        return self.linear(inputs.pooled)
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("python")
    path = write_clicks(folder / "clicks.parquet", 600)
    write_config(folder, click_tree(path, cluster={"device": "cpu"}, wandb={"mode": "disabled"}))
    yield folder
    shardline.shutdown()


@pytest.fixture
def server():
    with wandb_server() as started:
        yield started
        wandb.teardown()


@pytest.fixture
def user(folder, server):
    """A context with a user's folder and environment. pytest's own changes with every test."""
    quiet = {"WANDB_ERROR_REPORTING": "false", "WANDB_CONSOLE": "off", "PYTEST_CURRENT_TEST": ""}
    variables = environment(folder / "home", **server.variables, **quiet)
    with chdir(folder):
        yield patch.dict(os.environ, variables, clear=True)


def raylets():
    return [x for x in psutil.Process().children(recursive=True) if x.name() == "raylet"]


def test_python_values_mean_what_their_text_means_in_a_file(folder):
    file = folder / "config.yaml"
    texts = ["optimizer.sparse.lr=0.1", "train.batch_size=64", "model.top=[8, 4]", "run.dir=a/b"]
    texts += ["data.shuffle=false", "features.flag=null", "tables.flag=null", "wandb.tags=[2024]"]
    values = [np.float32(0.1), 64.0, (8, np.int64(4)), Path("a/b"), False, None, None, [2024]]
    overrides = {text.partition("=")[0]: value for text, value in zip(texts, values, strict=True)}
    tree = yaml.safe_load(file.read_text())
    for source in (file, str(file), tree):
        assert checked_config(source, overrides) == (load_config(str(file), texts), {})
    assert tree == yaml.safe_load(file.read_text())
    config, _ = checked_config("quickstart", {"model.name": own_models.Linear})
    assert config.model.name == "tests.support.own_models:Linear"


@pytest.mark.parametrize(
    ("overrides", "error", "words"),
    [
        ({"optimizer.sparse.rl": 1}, shardline.UserError, "optimizer.sparse.rl is not a config"),
        ({"train.epochs": print}, shardline.UserError, "train.epochs: a config holds text"),
        ({"data.train": clicks(3)}, shardline.UserError, "add data.generate=null"),
        ({"model.name": "__main__:Ranker"}, shardline.UserError, "%%writefile"),
        ({"wandb.mode": "offline", "wandb.tags": "x" * 65}, shardline.UserError, "wandb.tags: W&B"),
        (["train.epochs=2"], TypeError, "Give the overrides as a dict"),
    ],
)
def test_a_mistake_in_the_config_is_raised_before_any_process_starts(overrides, error, words):
    with patch("shardline.driver_process.Popen", pytest.fail), pytest.raises(error, match=words):
        shardline.train("quickstart", overrides)


def test_a_driver_that_dies_is_a_run_error_with_its_last_words(tmp_path):
    program = "import os; raise SystemExit('no room for ' + os.environ['SOME_TOKEN'])"
    with (
        patch("shardline.driver_process._PROGRAM", program),
        patch.dict(os.environ, SOME_TOKEN="a-secret"),
        pytest.raises(shardline.RunError, match=r"code 1\..*\nno room for <SOME_TOKEN>"),
    ):
        shardline.train("quickstart", {"run.dir": tmp_path})


def test_a_notebook_gets_one_bar_and_a_log_gets_lines(capsys):
    def shown(quiet):
        display = Display(quiet)
        display.progress(0.5, "step 1/2 long")
        display.progress(1, "step 2/2")
        display.say("Saved.")
        display.warn("Slow.")
        return tuple(capsys.readouterr())

    assert shown(False) == ("step 1/2 long\nstep 2/2\nSaved.\n", "Warning: Slow.\n")
    with patch.dict(sys.modules, ipykernel=None):
        bar = "\r[########........] step 1/2 long\r[################] step 2/2     \n"
        assert shown(False) == (f"{bar}Saved.\n", "Warning: Slow.\n")
        assert shown(True) == ("", "Warning: Slow.\n")


def test_table_of_items_is_written_beside_the_splits(tmp_path):
    items = pd.DataFrame({"item": ["a", "b"]})
    config, tables = checked_config(retrieval_tree(tmp_path), {"tasks.item.items": items})
    with _as_files(tables, config, Folder(tmp_path / "cache")) as files:
        assert pd.read_parquet(*files["items"])["item"].tolist() == ["a", "b"]


@pytest.mark.slow
def test_tables_train_beside_the_callers_own_wandb_run_and_leave_its_process_alone(
    user, server, capsys
):
    valid = clicks(200, seed=1)
    frame = clicks(600).to_pandas().assign(junk=[1, "a", {}] * 200)
    overrides = {"data.train": frame, "data.valid": valid, "run.dir": "tables"}
    overrides |= {"wandb": {"group": "trials", "tags": ["a", "b"]}}
    lines = []
    with user, wandb.init(id="mine") as mine:
        before = dict(os.environ), list(map(signal.getsignal, ENDINGS))
        run = shardline.train("config.yaml", overrides, on_metrics=lines.append)
        assert (dict(os.environ), list(map(signal.getsignal, ENDINGS))) == before
        assert wandb.run is mine
        mine.log({"afterwards": 1})
        assert f"AUC {run.summary['valid']['auc']:.4f}" in capsys.readouterr().out

        assert shardline.train("config.yaml", overrides, quiet=True) == run
        assert "already finished" in capsys.readouterr().err
        with pytest.raises(shardline.UserError, match="in place of"):
            shardline.train("config.yaml", overrides | {"data.train": frame[1:]})
        with pytest.raises(shardline.UserError, match=r"data\.train: .* column 'user': its values"):
            shardline.train(
                "config.yaml", overrides | {"data.train": frame.assign(user=frame.junk)}
            )

    assert run.summary == json.loads(Path(run, "summary.json").read_text())
    assert (run.summary["samples"], run.metrics()) == (600, lines)
    scores = run.load().predict(valid.to_pandas())
    assert isinstance(scores, pd.DataFrame)
    auc = roc_auc_score(valid["label"], scores["score"])
    assert run.summary["valid"]["auc"] == pytest.approx(auc)
    assert not Path(run.dir, "cache").exists()
    mine = server.runs.pop("mine")
    (own,) = server.runs.values()
    assert [json.loads(line).get("afterwards") for line in mine.lines(HISTORY)] == [1]
    assert (own.settings["groupName"], own.settings["tags"]) == ("trials", ["a", "b"])
    assert (mine.exit_code, own.exit_code) == (0, 0)


@pytest.mark.slow
def test_the_wandb_sweep_example_trains_each_trial_on_one_cluster(user, server):
    server.trials = [{"optimizer.sparse.lr": 0.01}, {"optimizer.sparse.lr": 0.9}]
    clusters = set()

    def train(*arguments, train=shardline.train, **options):
        run = train(*arguments, **options)
        clusters.update(raylets())
        return run

    with (
        user,
        patch.object(sys, "argv", ["wandb_sweep.py", "config.yaml", "--trials", "2"]),
        patch.object(Agent, "HEARTBEAT_SLEEP_SECONDS", 0.2),
        patch.object(shardline, "train", train),
    ):
        wandb_sweep.main()
    assert len(clusters) == 1
    for name, rate in (("trial1", 0.01), ("trial0", 0.9)):
        tracked = server.runs[name]
        summary = json.loads(tracked.lines(SUMMARY)[-1])
        trained = Path(summary["dir"])
        assert load_config(str(trained / "config.yaml")).optimizer.sparse.lr == rate
        auc = json.loads((trained / "summary.json").read_text())["valid"]["auc"]
        assert (summary["valid/auc"], tracked.settings["sweep"]) == (auc, "search")


@pytest.mark.slow
def test_an_edited_model_is_read_again_and_errors_keep_their_types(user, folder):
    overrides = {"model": {"name": "ranker:Ranker"}, "optimizer.dense.lr": 1e38}
    with user:
        (folder / "ranker.py").write_text(OWN_MODEL.format("self.linear = nn.Linear(1, 1)"))
        with pytest.raises(shardline.UserError, match="ranker:Ranker"):
            shardline.train("config.yaml", overrides)
        mended = "self.linear = nn.Linear(shapes.pooled, 1)"
        (folder / "ranker.py").write_text(OWN_MODEL.format(mended))
        with pytest.raises(shardline.DivergedError) as diverged:
            shardline.train("config.yaml", overrides)
    assert str(diverged.value).count("Lower optimizer.dense.lr") == 1


@pytest.mark.slow
def test_ctrl_c_saves_the_run_and_leaves_no_process(user, folder, capsys):
    family = []

    def interrupt(line):
        (driver,) = {raylet.parent() for raylet in raylets()}
        family.extend([driver, *driver.children(recursive=True)])
        raise KeyboardInterrupt

    overrides = {"run.dir": "stopped", "train.epochs": 10_000, "data.train": clicks(500)}
    with user, pytest.raises(KeyboardInterrupt):
        shardline.train("config.yaml", overrides, on_metrics=interrupt)
    step = shardline.load(folder / "stopped").step
    assert f"resumes from step {step}." in capsys.readouterr().out
    assert [process for process in family if process.is_running()] == []
    (kept,) = load_config(str(folder / "stopped" / "config.yaml")).data.train
    assert Path(kept).exists()
