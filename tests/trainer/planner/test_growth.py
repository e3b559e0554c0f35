"""When the ids of keyed tables call for a new plan."""

from dataclasses import replace

import pytest

from tests.support.samples import click_config
from trainer.data.id_statistics import IdStatistics
from trainer.embeddings.plan import Machine
from trainer.planner.growth import GrowthWatch
from trainer.planner.planner import make_plan

GPU = Machine("node", "cuda", 16 * 10**9, 500 * 10**9, 10**13, "ext4")


@pytest.fixture
def config():
    return click_config("clicks.parquet", tables={"user": {"rows": None, "dim": 128}})


def watch(config, **statistics):
    seen = replace(IdStatistics(dict.fromkeys(config.features, 1.0)), **statistics)
    plan = make_plan(config, [GPU], seen, 2)
    return plan.tables["user"].storage, GrowthWatch(config, plan, seen, 2, 1000)


def test_ids_that_are_only_counted_can_move_a_table_off_the_device(config):
    tier, tables = watch(config)
    tables.observe({"user": 1000}, {"user": 10**7})
    assert (tier, tables.change) == ("device", "")
    tables.observe({"user": 1000}, {"user": 4 * 10**8})
    assert "outgrown" in tables.change
    tier, tables = watch(config, held={"user": 1000}, counted={"user": 4 * 10**8})
    tables.observe({"user": 1000}, {"user": 4 * 10**8})
    assert (tier, tables.change) == ("host", "")


@pytest.mark.parametrize(
    ("most", "left", "restarts"), [(8e6, 3e6, True), (8e6, 5e6, False), (1e6, 10, False)]
)
def test_a_restart_frees_evicted_rows_once_they_are_most_and_many(config, most, left, restarts):
    _, tables = watch(config)
    for rows in (most, left):
        tables.observe({"user": int(rows)}, {})
    assert ("lost most" in tables.change) == restarts
