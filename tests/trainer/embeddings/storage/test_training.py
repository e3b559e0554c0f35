"""A table learns the same in every tier."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from tests.support.runs import assert_matches_plain, plan_for, run, with_host_rows
from tests.support.samples import PIPELINES, click_config, tiered, write_clicks
from trainer.embeddings.storage.stats import tier_metrics

STOPS = (17, 50)
SHARDINGS = ("row_wise", "column_wise", "table_wise", "table_row_wise")


def assert_same_as_on_device(
    one_or_two, path, tiers, host_rows=5, lookahead=3, planned_as=None, **changes
):
    """Return what the tiers counted."""
    ranks, workers = one_or_two
    valid = write_clicks(Path(path).with_name("valid.parquet"), 100, seed=1, spread=5)
    config = click_config(path, **tiered(*tiers, data={"valid": valid}, **changes))
    plan = plan_for(config, workers, planned_as or ranks.device)
    plan = with_host_rows(plan, host_rows, lookahead)
    actual = run(*one_or_two, config, *STOPS, plan=plan, scored=True)

    # The same shards, on the same workers.
    tables = {name: type(t)(t.sharding, t.shards) for name, t in plan.tables.items()}
    expected = run(
        *one_or_two, config, *STOPS, plan=replace(plan, tables=tables, caches=()), scored=True
    )
    assert not expected.training[0].tiers
    tolerance = 0 if ranks.device == "cpu" else 1e-5
    torch.testing.assert_close(actual.tensors(), expected.tensors(), atol=tolerance, rtol=tolerance)
    losses = actual.valid.totals.loss, expected.valid.totals.loss
    assert losses[0] == pytest.approx(losses[1], abs=0, rel=tolerance)
    return sum((report.tiers for report in actual.training), Counter())


@pytest.mark.parametrize(
    ("pipeline", "optimizer", "shift"),
    [
        ("serial", "sgd", 0),
        ("sync", "rowwise_adagrad", 1),
        ("semi_sync", "adagrad", 2),
        ("delayed", "rowwise_adagrad", 3),
        ("sync", "adam", 0),
    ],
)
def test_tiered_tables_learn_the_same_weights_and_state_as_resident_ones(
    one_or_two, spread_file, pipeline, optimizer, shift
):
    """Over the cases, each table takes each sharding, and over the worker counts each tier."""
    if optimizer == "adam" and one_or_two[0].device == "cpu":
        pytest.skip("tables have Adam only on a GPU")
    counts = assert_same_as_on_device(
        one_or_two,
        spread_file,
        ["host", "disk"] if one_or_two[1] == 1 else ["disk", "host"],
        sharding=SHARDINGS[shift:] + SHARDINGS[:shift],
        train=PIPELINES[pipeline],
        optimizer={"sparse": {"name": optimizer, "lr": 0.05, "eps": 1e-4}},
    )
    assert min(counts["rows_in"], counts["rows_out"]) > 100
    assert 0 < counts["disk_rows_read"] < counts["rows_in"]
    assert min(counts["disk_bytes_read"], counts["disk_bytes_written"]) > 0


@pytest.mark.parametrize("cache_rows", [120, 10**6])
def test_tiers_mix_at_any_cache_size(one_or_two, spread_file, cache_rows):
    counts = assert_same_as_on_device(
        one_or_two,
        spread_file,
        ["disk", "host", "device", "device"],
        host_rows=40,
        lookahead=7,
        cache_rows=cache_rows,
        sharding=["table_wise", "table_wise", "data_parallel", "row_wise"],
        train={"pipeline": "semi_sync", "semi_sync": {"warmup_steps": 5}},
        optimizer={"sparse": {"name": "rowwise_adagrad"}},
    )
    assert counts["rows_in"] < (0.05 if cache_rows > 400 else 1) * counts["misses"]


@pytest.mark.parametrize("tier", ["host", "disk"])
def test_shards_of_one_width_share_a_cache_on_a_gpu(one_or_two, spread_file, tier):
    widths = {name: {"dim": 8} for name in ("user", "item", "tag")}
    changes = {"sharding": SHARDINGS, "tables": widths, "storage": {"preallocate": True}}
    config = click_config(spread_file, **tiered(tier, **changes))
    assert max(len(cache.shards) for cache in plan_for(config, one_or_two[1], "cuda").caches) >= 3
    counts = assert_same_as_on_device(one_or_two, spread_file, [tier], planned_as="cuda", **changes)
    assert counts["rows_in"] > 100
    assert (counts["rows_in"] == counts["misses"]) == (tier == "host")


def test_bags_far_longer_than_planned_make_room_for_themselves(one_or_two, spread_file):
    ranks, workers = one_or_two
    optimizer = "adam" if ranks.device == "cuda" else "adagrad"
    changes = {
        "train": {"pipeline": "semi_sync"},
        "optimizer": {"sparse": {"name": optimizer, "lr": 0.02, "eps": 1e-4}},
    }
    config = click_config(spread_file, **tiered("host", "disk", cache_rows=1, **changes))
    plan = plan_for(config, workers, ranks.device, bag_length=0)
    outcome = run(*one_or_two, config, 20, plan=plan)
    assert_matches_plain(outcome, config, 20)
    assert outcome.training[-1].tiers["slots"] > 20 * sum(cache.slots for cache in plan.caches)


def test_a_terabyte_table_costs_only_the_rows_that_training_touches(ranks, spread_file):
    huge = {"user": {"rows": 2 * 10**9, "dim": 128}, "item": {"rows": 2**61}}
    config = click_config(spread_file, **tiered("disk", "disk", "device", "device", tables=huge))
    outcome = run(ranks, 1, config, 1, 6)
    (first, last) = (tier_metrics(report.tiers) for report in outcome.training)
    assert first["rows_made"] == first["misses_per_step"] > 7
    # The evaluation in between met every id, and pushed out only the rows that had been trained.
    assert last["disk_stored_rows"] <= first["rows_made"] + last["rows_made"]
    assert outcome.training[-1].memory.resident < 2e9
