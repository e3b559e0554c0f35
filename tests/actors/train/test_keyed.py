"""The `train` command on keyed tables: what it reports, and how it follows their growth."""

from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from tests.support import command
from tests.support.runs import committed
from tests.support.samples import SMOOTH, click_tree, keyed, write_clicks
from tests.support.without_ray import LoneWorker, train_here
from trainer.checkpoint.whole_tensors import read_table
from trainer.planner import memory_model

SETTINGS = {
    "model": SMOOTH,
    "train": {"log_every_steps": 10},
    "cluster": {"device": "cpu"},
    "wandb": {"mode": "disabled"},
}


@pytest.fixture
def folder(tmp_path):
    write_clicks(tmp_path / "clicks.parquet", 400, spread=5)
    changes = keyed("auto", **SETTINGS, tables={"flag": {"ids": "hash"}})
    command.write_config(tmp_path, click_tree(tmp_path / "clicks.parquet", **changes))
    return tmp_path


def newest(run, table):
    return read_table(committed(run / "checkpoints")[-1], table)


def test_the_metrics_and_the_report_show_each_tables_ids(folder):
    finished = train_here(folder, "tables.flag.rows=1")
    assert "Hashed tables in which most ids share a row: flag 100%." in finished.output()
    lines = [line for line in finished.metrics() if "loss" in line]
    rows = len(newest(finished.folder, "user")["ids"])
    admitted, evicted = (sum(x[f"tables/user/{k}"] for x in lines) for k in ("admitted", "evicted"))
    assert lines[-1]["tables/user/rows"] == rows == admitted - evicted
    assert lines[-1]["tables/item/unknown_share"] == 0 < lines[-1]["tables/user/unknown_share"] < 1
    (valid,) = (line for line in finished.metrics() if "valid/auc" in line)
    assert valid["valid/unknown_share/user"] == finished.summary()["valid"]["unknown_share"]["user"]

    command.shardline("report", finished.folder).output()
    page = (finished.folder / "report.html").read_text()
    assert f"<td>user</td><td>{rows}</td><td>{admitted}</td><td>{evicted}</td>" in page
    assert "<td>100.0%</td>" in page


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_a_hashed_tables_fill_is_its_share_of_trained_rows(folder, tier):
    hashed = "rows=1000", "min_count=null", "ttl_steps=null", f"storage={tier}", "init_scale=0"
    finished = train_here(folder, *(f"tables.user.{x}" for x in hashed), "storage.host_gb=1")
    trained = newest(finished.folder, "user")["weights"].any(dim=1)
    (line,) = (line for line in finished.metrics() if "tables/user/fill" in line)
    assert line["tables/user/fill"] == int(trained.sum()) / 1000
    assert "user" not in finished.output().partition("Hashed tables")[2].partition("\n")[0]


def test_a_table_that_outgrows_its_tier_moves_to_the_next_and_learns_the_same(folder):
    settings = "tables.user.ttl_steps=null", "tables.user.min_count=1", "tables.user.dim=512"
    stayed = train_here(folder, *settings, "run.dir=stayed")
    assert "outgrown" not in stayed.output()

    describe = LoneWorker.describe

    def small_machine(worker, folder):
        return [replace(machine, memory=2 * 10**8) for machine in describe(worker, folder)]

    def as_if_a_thousand_times_more(config, statistics, name):
        held = {name: 1000 * rows * (rows > 100) for name, rows in statistics.held.items()}
        return planned_rows(config, replace(statistics, held=held), name)

    planned_rows = memory_model.planned_rows
    with (
        patch.object(LoneWorker, "describe", small_machine),
        patch.object(memory_model, "planned_rows", as_if_a_thousand_times_more),
        patch("trainer.planner.growth.planned_rows", as_if_a_thousand_times_more),
    ):
        moved = train_here(folder, *settings)
    before, after = moved.output().split("The keyed tables have outgrown the plan.")
    assert "on disk" not in before
    assert "on disk, behind a cache: user" in after
    assert moved.summary()["restarts"] == 0
    for table in ("user", "item"):
        found, expected = newest(moved.folder, table), newest(folder / "stayed", table)
        torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_warm_start_keeps_no_rows_between_a_keyed_table_and_a_hashed_one(folder):
    train_here(folder, "run.dir=first", "train.max_steps=5").output()
    changes = [f"tables.user.{x}" for x in ("min_count=null", "ttl_steps=null", "rows=50")]
    changes.append("tables.flag.rows=null")
    output = train_here(folder, "run.init_from=first", "train.max_steps=2", *changes).output()
    assert "kept item, tag; fresh user (it was keyed), flag (it had 2 rows)." in output


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("tables.item.rows=9", "max_rows is for a keyed table, which has no rows"),
        ("tables.user.ids=direct", "ids: direct needs rows"),
        ("tables.user.frozen=true", "min_count has no effect on a frozen table"),
        ("tables.user.sharding=data_parallel", "a keyed table cannot be data_parallel"),
        ("tables.user.sharding=column_wise", "a keyed table cannot be column_wise"),
        ("tables.flag={dim: 4, frozen: true}", "admits no ids, and this one starts with none"),
        ("tables.user.min_count=0", "tables.user.min_count"),
    ],
)
def test_keys_that_do_not_go_together_are_refused(folder, setting, message):
    assert message in train_here(folder, setting).refusal()
