"""What `report` says of a run's quality, and of several runs side by side."""

import json

import pytest
import yaml

from tests.launch.report.test_report import BALANCED, WICKED
from tests.support.browser import seen_in_browser
from tests.support.command import shardline
from tests.support.runs import plan_for
from tests.support.samples import click_config

RATING = {"tasks": {"label": {"kind": "regression"}}}


@pytest.fixture(scope="module")
def plan():
    return plan_for(click_config("x"), 1).to_json()


@pytest.fixture
def run(tmp_path, plan, monkeypatch):
    """Write a run that validates every 100 steps. Its calibration curve has the step in it."""
    monkeypatch.chdir(tmp_path)

    def run(name, metric, values, best_step=None, finished=True, rows=50, **changes):
        folder = tmp_path / name
        folder.mkdir(parents=True)
        config = click_config("x", run={"dir": str(folder)}, **changes).model_dump(mode="json")
        (folder / "config.yaml").write_text(yaml.safe_dump(config))
        (folder / "plan.json").write_text(plan)
        steps = dict(zip(range(100, 1000, 100), values, strict=False))
        lines = [
            BALANCED
            | {"step": step, f"train/{metric}": value, f"valid/{metric}": value, "valid/rows": rows}
            | {"valid/calibration_curve/label": [[0.1, 0.2], [0.7, step / 1000]]}
            for step, value in steps.items()
        ]
        (folder / "metrics.jsonl").write_text("".join(json.dumps(x) + "\n" for x in lines))
        summary = {"steps": max(steps), "restarts": 0, "best_step": best_step}
        if finished:
            valid = {metric: steps[best_step or max(steps)]}
            (folder / "summary.json").write_text(json.dumps(summary | {"valid": valid}))
        return name

    return run


def table_in(output):
    return [" ".join(line.split()) for line in output.splitlines()]


@pytest.mark.parametrize(
    ("metric", "changes", "words"),
    [
        ("auc", {}, "200, with a validation AUC of 0.8000"),
        ("rmse", RATING, "300, with a validation RMSE of 0.5000"),
        ("cost", {"checkpoint": {"best": "min:cost"}}, "300, with a validation cost of 0.5000"),
        ("auc", {"checkpoint": {"best": "none"}}, "200, with a validation AUC of 0.8000"),
    ],
)
def test_the_best_step_goes_by_the_runs_metric(run, tmp_path, metric, changes, words):
    output = shardline("report", run("a", metric, [0.6, 0.8, 0.5, 0.8], **changes)).output()
    assert f"The best step is {words}. The run's model is that of its last step, 400." in output
    assert "predicts 0.7, and has 0.4" in (tmp_path / "a" / "report.html").read_text()


def test_after_early_stopping_the_calibration_is_that_of_the_best_step(run, tmp_path):
    output = shardline("report", run("a", "auc", [0.6, 0.8, 0.7], best_step=200)).output()
    assert "The best step is 200, with a validation AUC of 0.8000. That is the run's" in output
    assert "predicts 0.7, and has 0.2" in (tmp_path / "a" / "report.html").read_text()


def test_runs_are_ranked_and_only_the_keys_that_differ_are_listed(run, tmp_path):
    runs = [
        run("x/run", "rmse", [2, 1.5], **RATING),
        run("y/run", "rmse", [1, 3], best_step=100, train={"batch_size": 10}, **RATING),
        run("z/run", "rmse", [1.2], finished=False, rows=49, **RATING),
    ]
    for _ in range(2):  # a report may replace an earlier one
        lines = table_in(shardline("report", *runs, "x/run/").output())
    assert lines[:4] == ["Run train.batch_size", "y/run 10", "z/run 61", "x/run 61"]
    assert lines[6:9] == [
        "y/run 1.0000 100 200 100k",
        "z/run 1.2000 100 100, not finished 100k",
        "x/run 1.5000 200 200 100k",
    ]
    assert "Validation had different numbers of rows" in lines[10]
    page = (tmp_path / "report.html").read_text()
    assert "<b>1.0000</b>" in page
    assert "<b>1.5000</b>" not in page
    assert "y/run at sample 2,000: 3" in page

    (tmp_path / "report.html").write_text("the user's own")
    assert "exists" in shardline("report", *runs).refusal()
    assert "has no config.yaml" in shardline("report", *runs, "x").refusal()


def test_a_labels_metrics_are_compared_only_with_the_same_labels(run):
    two = run("two", "label/auc", [0.8], finished=False, data={"label": ["liked", "label"]})
    other = run("other", "auc", [0.9], data={"label": "liked"})
    lines = table_in(shardline("report", run("one", "auc", [0.7]), two, other).output())
    assert lines[5].startswith("Run Validation AUC of label Validation AUC of liked")
    assert [line.split()[:2] for line in lines[6:9]] == [
        ["two", "0.8000"],
        ["one", "0.7000"],
        ["other", "0.9000"],
    ]


def test_the_same_table_in_each_runs_cache_is_no_difference(run, tmp_path):
    def with_table(name, checksum):
        data = {"train": str(tmp_path / name / "cache" / f"train-{checksum}.parquet")}
        return run(name, "auc", [0.7], data=data)

    runs = with_table("a", 1), with_table("b", 1), with_table("c", 2)
    assert "data.train" not in shardline("report", *runs[:2]).output()
    assert "RUN/cache/train-2.parquet" in shardline("report", *runs).output()


def test_control_codes_and_credentials_in_a_config_are_not_shown(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HUB_TOKEN", "hunter22")
    model = {"name": "mine:Model", "source": "db://me:hunter11@host", "hub": "hunter22"}
    model |= {"api_key": "hunter33", "password": ["hunter44\nhunter55"], "key_dim": "64"}
    odd = run("a\x1b[2J", "auc", [0.7], model=model, wandb={"name": "two\nlines"})
    output = shardline("report", odd, run("b", "auc", [0.6])).output()
    output += shardline("report", odd).output()
    assert r"'two\nlines'" in output
    assert "\x1b" not in output
    pages = [(folder / "report.html").read_text() for folder in (tmp_path, tmp_path / odd)]
    for text in (output, *pages):
        assert ("db://me:" in text, "hunter" in text) == (True, False)
    assert ["model.key_dim", "64", "unset"] in map(str.split, output.splitlines())
    other_key = run("c", "auc", [0.6], model=model | {"api_key": "hunter66"})
    assert "model.api_key" in shardline("report", odd, other_key).output()


def test_in_a_browser_many_runs_of_any_kind_fit_and_their_names_stay_text(run, tmp_path):
    wicked = WICKED.replace("/", "")
    runs = [run(f"run{n}", "auc", [0.5, 0.5 + n / 100]) for n in range(10)]
    runs += [run(wicked, "auc", [0.9], wandb={"name": WICKED}), run("r", "rmse", [1], **RATING)]
    shardline("report", *runs).output()
    seen = seen_in_browser(tmp_path / "report.html", 375)
    assert (seen["cells"][0], WICKED in seen["cells"]) == (wicked, True)
    assert "The charts have the first 10." in seen["text"]
    assert not {"script", "img", "link"} & {*seen["tags"]}
    assert (seen["loaded"], seen["too_wide"], seen["clipped"]) == (0, False, 0)
    assert len(seen["charts"]) == 4
