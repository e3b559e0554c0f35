"""`report`, on run folders whose bound is known. test_readme.py reports on a real run."""

import json

import pytest

from tests.support.browser import seen_in_browser
from tests.support.command import shardline
from tests.support.runs import plan_for
from tests.support.samples import click_config

WICKED = "<script>alert(1)</script>\"'><img src=x>"
BALANCED = {
    "samples_per_second": 1e5,
    "time/step_ms": 10,
    "time/data_wait_ms": 0.1,
    "time/device_wait_ms": 6,
    "time/imbalance": 0.02,
    "stages/dense_ms": 6,
    "stages/look_up_ms": 2,
    "stages/exchange_embeddings_ms": 1,
}


@pytest.fixture(scope="module")
def plan():
    config = click_config(
        "x", tables={WICKED: {"rows": 9, "dim": 4}}, features={"x": {"table": WICKED}}
    )
    return plan_for(config, 2, "cuda").to_json()


@pytest.fixture
def report(tmp_path, plan):
    def report(changes, lines=20, more=""):
        (tmp_path / "config.yaml").write_text(f"data: {{label: [a, b]}}\nfeatures: {WICKED}</pre>")
        (tmp_path / "plan.json").write_text(plan)
        metrics = (BALANCED | changes | {"step": 50 * n} for n in range(1, lines + 1))
        (tmp_path / "metrics.jsonl").write_text(
            "".join(json.dumps(x) + "\n" for x in metrics) + more
        )
        return shardline("report", tmp_path).output()

    return report


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({}, "The dense model bounds this run. Its stages take 6.00 ms of a step of 10.00."),
        (
            {"time/data_wait_ms": 7},
            "Reading the data bounds this run. A worker waits for its batch for 70%",
        ),
        (
            {"time/data_wait_ms": 7.5, "data/cores": 16},
            "About 64 cores would keep up, in place of 16",
        ),
        ({"time/disk_wait_ms": 7, "time/data_wait_ms": 3}, "Fetching rows into the caches bounds"),
        ({"tiers/stall_seconds": 0.2, "tiers/device_hit_rate": 0.6}, "for 40% of a step, and 60%"),
        ({"time/imbalance": 0.5}, "The busiest worker bounds this run. It has 50% more"),
        ({"time/device_wait_ms": 0.2}, "The host's CPU bounds"),
        ({"valid/seconds": 2}, "Validation has taken 40.0 s, beside about 10.0 s of training"),
        ({"stages/all_reduce_ms": 7}, "The exchange between workers bounds"),
        ({"stages/update_shards_ms": 7}, "Looking up and updating the tables bounds"),
        ({"checkpoint/pause_seconds": 0.3}, "paused it for 6.0 s, beside about 10.0 s"),
    ],
)
def test_the_verdict_names_the_bottleneck(report, tmp_path, changes, words):
    assert words in report(changes)
    assert (
        words.replace("'", "&#x27;").partition(" bounds")[0]
        in (tmp_path / "report.html").read_text()
    )


@pytest.mark.parametrize("backlog", [0, 3])
def test_a_followed_run_is_told_to_save_less_often_only_if_it_falls_behind(report, backlog):
    files = {"follow/taken_files": 9, "follow/backlog_files": backlog}
    assert ("less often" in report(files | {"checkpoint/pause_seconds": 0.3})) == bool(backlog)


def test_a_run_that_has_just_begun_or_is_in_mid_line_has_a_report(report):
    assert "too early" in report({}, lines=0)
    assert "The dense model" in report({"train/auc": None}, lines=1, more='{"step": 100, "lo')


def test_a_long_run_makes_a_small_page_and_a_short_window_no_spike(report, tmp_path):
    report({}, lines=20_000, more='{"step": 1000002, "samples_per_second": 9e9}\n')
    page = (tmp_path / "report.html").read_text()
    assert len(page) < 200_000
    assert "9B" not in page


def test_a_folder_that_is_no_run_and_a_file_in_the_way_are_refused(report, tmp_path):
    assert "has no config.yaml" in shardline("report", tmp_path).refusal()
    report({})
    assert "exists" in shardline("report", tmp_path, "--output", tmp_path / "plan.json").refusal()
    (tmp_path / "metrics.jsonl").write_text("{oops}\n")
    assert "is damaged" in shardline("report", tmp_path).refusal()


@pytest.mark.parametrize("width", [1200, 375])
def test_in_a_browser_a_users_names_stay_text_and_the_page_fits(report, tmp_path, width):
    keys = (
        f"train/{label}{metric}"
        for label in ("", "a/", f"{WICKED}/")
        for metric in ("auc", "logloss")
    )
    report(dict.fromkeys(keys, 0.71234) | {"memory/reserved_gb": 29.1, "tiers/disk_hit_rate": 0})
    seen = seen_in_browser(tmp_path / "report.html", width)
    assert WICKED in seen["cells"]
    assert f"AUC of {WICKED}" in seen["text"]
    assert not {"script", "img", "link"} & {*seen["tags"]}
    assert (seen["loaded"], seen["too_wide"], seen["clipped"]) == (0, False, 0)
    assert len(seen["charts"]) == 9
    assert min(seen["charts"]) > 280
