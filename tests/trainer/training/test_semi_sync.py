"""Semi-synchronous training is the plain model with embeddings that miss exactly one update."""

from typing import get_args

import pytest
import torch

from tests.support.plain import Plain
from tests.support.runs import assert_identical, assert_matches_plain, run
from tests.support.samples import BRISK, MIXED, click_config, load_splits, merged, sharded
from trainer.core.schema import ShardingType


def semi_sync(path, *, warmup_steps=0, delay_dense=False, types=MIXED, **changes):
    options = {"warmup_steps": warmup_steps, "delay_dense": delay_dense}
    train = {"pipeline": "semi_sync", "semi_sync": options}
    tree = {"tables": sharded(*types), "train": train, "optimizer": BRISK}
    return click_config(path, **merged(tree, changes))


@pytest.mark.parametrize("sharding", get_args(ShardingType))
def test_every_sharding_matches_the_plain_stale_model(group, clicks_file, sharding):
    config = semi_sync(clicks_file, types=[sharding])
    assert_matches_plain(run(*group, config, 20), config, 20)


@pytest.mark.parametrize("delay_dense", [False, True])
def test_no_update_is_lost_in_a_drain_and_replicas_stay_identical(
    group, clicks_file, short_valid, delay_dense
):
    name = "adam" if group[0].device == "cuda" else "rowwise_adagrad"
    optimizer = {
        "sparse": {"name": name, "lr": 0.02, "eps": 1e-4},
        "dense": {"name": "adam", "eps": 1e-4, "lr": 0.001},
    }
    config = semi_sync(clicks_file, delay_dense=delay_dense, optimizer=optimizer, data=short_valid)
    stops = (1, 3, 9, 17, 20)
    outcome = run(*group, config, *stops)
    assert_matches_plain(outcome, config, *stops)
    assert sum(report.totals.rows for report in outcome.training) == 1001 + 3 * 61
    replicas = [t for held in outcome.held for shard, t in held.items() if shard.table == "item"]
    assert len(replicas) == group[1]
    torch.testing.assert_close(replicas, [replicas[0]] * group[1], atol=0, rtol=0)


@pytest.mark.parametrize("stops", [(12,), (3, 12), (5, 12), (8, 12)])
def test_the_warm_up_counts_the_steps_of_the_whole_run(ranks, clicks_file, short_valid, stops):
    config = semi_sync(clicks_file, warmup_steps=5, delay_dense=True, data=short_valid)
    assert_matches_plain(run(ranks, 2, config, *stops), config, *stops)


def test_a_run_that_ends_within_its_warm_up_is_sync(ranks, clicks_file):
    warming = semi_sync(clicks_file, warmup_steps=100, delay_dense=True)
    sync = click_config(clicks_file, tables=sharded(*MIXED), optimizer=BRISK)
    assert_identical(run(ranks, 2, warming, 10), run(ranks, 2, sync, 10))


def test_a_rerun_changes_no_bit_however_often_it_reports(ranks, clicks_file):
    usual, chatty = semi_sync(clicks_file), semi_sync(clicks_file, train={"log_every_steps": 1})
    assert_identical(run(ranks, 2, usual, 20), run(ranks, 2, chatty, 20))


def test_the_plain_model_tells_each_kind_of_staleness_from_the_others(clicks_file):
    def weights(config, *stops):
        return torch.cat([t.flatten() for t in Plain(config, splits).train(*stops).tables.values()])

    splits = load_splits(click_config(clicks_file))
    usual = weights(semi_sync(clicks_file), 20)
    for other in (
        weights(click_config(clicks_file, optimizer=BRISK), 20),
        weights(semi_sync(clicks_file), 10, 20),
        weights(semi_sync(clicks_file, warmup_steps=1), 20),
        weights(semi_sync(clicks_file, delay_dense=True), 20),
    ):
        assert (other - usual).abs().max() > 1e-4
