"""How you run it does not change what it learns."""

from typing import get_args

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import torch.nn.functional as F
from sklearn.metrics import log_loss, roc_auc_score

from tests.support.notations import notated_config
from tests.support.plain import Plain
from tests.support.runs import assert_identical, assert_matches_plain, plan_for, run
from tests.support.samples import MIXED, click_config, clicks, load_splits, sharded
from trainer.config import Config
from trainer.core.schema import ShardingType


@pytest.mark.parametrize(
    ("sharding", "exchange"),
    [
        *((sharding, "pooled") for sharding in get_args(ShardingType)),
        *((sharding, "rows") for sharding in ("table_wise", "row_wise", "column_wise")),
        ("auto", "auto"),
    ],
)
def test_every_sharding_matches_the_plain_model(group, clicks_file, sharding, exchange):
    config = click_config(clicks_file, tables=sharded(sharding, exchange=exchange))
    assert_matches_plain(run(*group, config, 20), config, 20)


@pytest.mark.parametrize("shift", range(5))
def test_mixed_plans_match_the_plain_model(group, clicks_file, shift):
    types = get_args(ShardingType)
    config = click_config(clicks_file, tables=sharded(*types[shift:], *types[:shift]))
    assert_matches_plain(run(*group, config, 20), config, 20)


@pytest.mark.parametrize("name", ["adagrad", "rowwise_adagrad", "adam"])
@pytest.mark.parametrize("types", [MIXED, MIXED[::-1]], ids=["mixed", "reversed"])
def test_adaptive_optimizers_match_in_weights_and_state(
    group, clicks_file, short_valid, name, types
):
    if name == "adam" and group[0].device == "cpu":
        pytest.skip("tables have Adam only on a GPU")
    # A larger eps keeps rounding in a gradient near zero from deciding the sign of a whole step.
    sparse = {"name": name, "lr": 0.02, "eps": 1e-4}
    config = click_config(
        clicks_file, data=short_valid, tables=sharded(*types), optimizer={"sparse": sparse}
    )
    assert_matches_plain(run(*group, config, 7, 20), config, 20)


@pytest.mark.parametrize(
    ("sparse", "dense"), [("rowwise_adagrad", "adam"), ("adagrad", "adagrad"), ("sgd", "adamw")]
)
def test_log_loss_after_an_epoch_matches_with_any_optimizer(group, clicks_file, sparse, dense):
    optimizer = {"sparse": {"name": sparse, "lr": 0.05}, "dense": {"name": dense, "lr": 0.01}}
    config = click_config(clicks_file, tables=sharded(*MIXED), optimizer=optimizer)
    logits, labels = Plain(config, load_splits(config)).train(17).score("valid")
    expected = float(F.binary_cross_entropy_with_logits(logits, labels))
    metrics = run(*group, config, 17, scored=True).valid.totals.metrics()
    assert metrics["logloss"] == pytest.approx(expected, abs=1e-3)


def test_a_worker_with_no_shard_still_trains_its_samples(group, clicks_file):
    ranks, workers = group
    config = Config.model_validate(
        click_config(clicks_file).model_dump()
        | {
            "tables": {"user": {"rows": 101, "dim": 4, "sharding": "table_wise"}},
            "features": {"user": {"table": "user"}},
        }
    )
    outcome = run(ranks, workers, config, 20)
    assert sum(not held for held in outcome.held) == workers - 1
    assert_matches_plain(outcome, config, 20)


def test_a_table_with_fewer_rows_than_workers_leaves_one_without_it(ranks, clicks_file):
    config = click_config(clicks_file, tables=sharded("row_wise"))
    outcome = run(ranks, 3, config, 20)
    assert [shard.rows for shard in outcome.plan.tables["flag"].shards] == [range(1), range(1, 2)]
    assert_matches_plain(outcome, config, 20)


def test_a_batch_smaller_than_the_workers_leaves_one_without_samples(ranks, clicks_file):
    config = click_config(clicks_file, tables=sharded(*MIXED), train={"batch_size": 2})
    assert_matches_plain(run(ranks, 3, config, 20), config, 20)


def test_table_row_wise_on_one_of_several_nodes_matches(ranks, clicks_file):
    config = click_config(clicks_file, tables=sharded("table_row_wise", "row_wise"))
    assert_matches_plain(run(ranks, 3, config, 20, plan=plan_for(config, 3, nodes=3)), config, 20)


@pytest.mark.parametrize("dim", [1, 130, 1024, 1026, 2048])
def test_narrow_and_wide_tables_match(one_or_two, clicks_file, dim):
    config = click_config(
        clicks_file,
        tables={"item": {"dim": dim, "sharding": "row_wise", "init_scale": 0.05}},
        optimizer={"sparse": {"name": "rowwise_adagrad", "lr": 0.01, "eps": 1e-4}},
    )
    assert_matches_plain(run(*one_or_two, config, 5), config, 5)


def test_a_dense_model_large_enough_for_a_cpus_fast_paths_matches(one_or_two, clicks_file):
    config = click_config(clicks_file, model={"top": [1024, 1024]})
    assert_matches_plain(run(*one_or_two, config, 20), config, 20)


def test_batches_without_a_single_id_train(group, tmp_path):
    table = clicks(200)
    for name in ["user", "item", "history", "tags", "flag"]:
        nulls = pa.nulls(len(table), table[name].type)
        table = table.set_column(table.column_names.index(name), name, nulls)
    pq.write_table(pa.concat_tables([table, clicks(200)]), tmp_path / "gaps.parquet")
    config = click_config(
        tmp_path / "gaps.parquet", tables=sharded(*MIXED), data={"shuffle": False}
    )
    assert_matches_plain(run(*group, config, 7), config, 7)


def test_three_epochs_count_every_sample_once(group, clicks_file):
    config = click_config(clicks_file, tables=sharded(*MIXED))
    outcome = run(*group, config, 3 * 17, scored=True)
    assert sum(report.totals.rows for report in outcome.training) == 3003

    logits, labels = Plain(config, load_splits(config)).train(3 * 17).score("valid")
    metrics = outcome.valid.totals.metrics()
    assert metrics["rows"] == 1001
    assert metrics["auc"] == pytest.approx(roc_auc_score(labels, logits), abs=1e-4)
    assert metrics["logloss"] == pytest.approx(log_loss(labels, logits.sigmoid()), abs=1e-5)


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize(
    ("pipeline", "stops"), [("sync", [20]), ("serial", [20]), ("sync", [1, 2, 9, 17, 20])]
)
def test_reruns_schedules_and_evaluations_change_no_bit(
    ranks, clicks_file, short_valid, workers, pipeline, stops
):
    changes = {
        "data": short_valid,
        "tables": sharded(*MIXED),
        "optimizer": {"sparse": {"name": "rowwise_adagrad"}, "dense": {"name": "adam"}},
    }
    other = click_config(clicks_file, train={"pipeline": pipeline}, **changes)
    usual = click_config(clicks_file, **changes)
    assert_identical(run(ranks, workers, other, *stops), run(ranks, workers, usual, 20))


def test_replicas_stay_identical(group, clicks_file):
    sparse = {"name": "adagrad"}
    config = click_config(
        clicks_file, tables=sharded("data_parallel"), optimizer={"sparse": sparse}
    )
    held = [
        {s.table: kinds for s, kinds in worker.items()} for worker in run(*group, config, 20).held
    ]
    assert len(held[0]) == 4
    for other in held:
        torch.testing.assert_close(other, held[0], atol=0, rtol=0)


def test_vectors_padding_and_pairs_train_as_the_plain_model(group, tmp_path):
    config = notated_config(tmp_path, tables=sharded(*MIXED))
    assert_matches_plain(run(*group, config, 6), config, 6)
