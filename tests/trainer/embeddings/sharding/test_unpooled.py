"""Sequences and weighted bags, whose tables are looked up row by row."""

from itertools import islice
from typing import get_args

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.support.plain import Plain
from tests.support.runs import (
    assert_identical,
    assert_matches_plain,
    assert_resumes_exactly,
    plan_for,
    run,
)
from tests.support.samples import (
    BRISK,
    PIPELINES,
    SEQUENCE,
    UNPOOLED,
    click_config,
    clicks,
    load_splits,
    sharded,
    tiered,
)
from trainer.core.schema import ShardingType
from trainer.training.trainer import Trainer

DIN = {"name": "din", "attention": [8]}
# A larger eps keeps rounding in a gradient near zero from deciding the sign of a whole step.
ROWWISE = {"sparse": {"name": "rowwise_adagrad", "lr": 0.02, "eps": 1e-4}}


@pytest.mark.parametrize("sharding", [*get_args(ShardingType), "auto"])
def test_every_sharding_matches_the_plain_model(group, clicks_file, sharding):
    config = click_config(clicks_file, tables=sharded(sharding), features=UNPOOLED, model=DIN)
    assert_matches_plain(run(*group, config, 20), config, 20)


@pytest.mark.parametrize(
    "history",
    [
        {"pooling": "sequence", "max_length": 3, "weights": "dwell"},
        {"pooling": "sequence", "max_length": 9},
        {"pooling": "mean", "weights": "dwell"},
        {"pooling": "sum", "weights": "dwell", "max_length": 2},
    ],
    ids=["weighted sequence", "sequence", "weighted mean", "weighted sum"],
)
def test_each_kind_of_feature_gives_a_shared_table_one_update_and_resumes_exactly(
    one_or_two, clicks_file, short_valid, history
):
    features = {"history": history, "item": {"pooling": "mean"}}
    tables = sharded("data_parallel", "row_wise")
    config = click_config(
        clicks_file, data=short_valid, tables=tables, features=features, optimizer=ROWWISE
    )
    assert_matches_plain(assert_resumes_exactly(*one_or_two, config, 7, 20), config, 20)


@pytest.mark.parametrize("types", [("row_wise",), ("column_wise", "table_wise", "data_parallel")])
def test_a_model_of_only_sequences_matches_the_plain_model(group, clicks_file, types):
    """The tables are of one width, so a worker's shards lie in one kernel."""
    names = ["history", "user", "tags", "item", "flag"]
    features = {name: {"pooling": "sequence", "max_length": 3} for name in names}
    tables = {name: table | {"dim": 8} for name, table in sharded(*types).items()}
    config = click_config(clicks_file, tables=tables, features=features, data={"dense": []})
    assert_matches_plain(run(*group, config, 10), config, 10)


def test_sequences_bypass_the_hierarchical_reduce_of_other_tables(ranks, clicks_file):
    tables = sharded("row_wise", "table_row_wise", "row_wise")
    config = click_config(clicks_file, tables=tables, features=UNPOOLED)
    assert_matches_plain(run(ranks, 4, config, 10, plan=plan_for(config, 4, nodes=2)), config, 10)


@pytest.mark.parametrize(
    ("pipeline", "sharding"),
    list(zip(PIPELINES, ["table_wise", "row_wise", "column_wise", "row_wise"], strict=True)),
)
def test_unpooled_tables_match_the_plain_model_in_every_tier_and_schedule(
    one_or_two, spread_file, few_clicks, pipeline, sharding
):
    def trained(*tiers):
        changes = tiered(*tiers, sharding=[sharding], train=PIPELINES[pipeline], optimizer=BRISK)
        data = {"valid": few_clicks}
        config = click_config(spread_file, features=UNPOOLED, data=data, **changes)
        return run(*one_or_two, config, 7, 20), config

    outcome, config = trained("device", "host", "disk")
    assert_matches_plain(outcome, config, 7, 20)
    assert sum(report.tiers["rows_out"] for report in outcome.training) > 0
    if one_or_two[0].device == "cpu":
        assert_identical(outcome, trained("disk", "device")[0])


@pytest.mark.gpu
@pytest.mark.parametrize("sharding", ["row_wise", "data_parallel"])
def test_adam_moves_only_the_rows_of_the_batch(gpu_ranks, spread_file, sharding):
    optimizer = {"sparse": {"name": "adam", "lr": 0.02, "eps": 1e-4}}
    changes = tiered("device", sharding=[sharding], optimizer=optimizer)
    config = click_config(spread_file, features=UNPOOLED, **changes)
    assert_matches_plain(run(gpu_ranks, 2, config, 7, 20), config, 20)


@pytest.mark.parametrize(
    ("model", "item"),
    [
        (DIN, {"sharding": "row_wise"}),
        (DIN | {"softmax": True}, {"sharding": "data_parallel"}),
        ({"name": "transformer", "width": 8}, {"storage": "host"}),
    ],
)
def test_whole_batches_of_empty_histories_train(one_or_two, tmp_path, model, item):
    table = clicks(130)
    for name in ["history", "item"]:
        nulls = pa.nulls(len(table), table[name].type)
        table = table.set_column(table.column_names.index(name), name, nulls)
    pq.write_table(pa.concat_tables([table, clicks(130)]), path := tmp_path / "gaps.parquet")
    changes = {"tables": {"item": item}, "data": {"shuffle": False}}
    config = click_config(path, features=SEQUENCE, model=model, **changes)
    outcome = run(*one_or_two, config, 7)
    assert all(tensor.isfinite().all() for tensor in outcome.tensors().values())
    assert_matches_plain(outcome, config, 7)


@pytest.mark.parametrize(
    ("exchange", "dtype"), [("exact", torch.float32), ("bf16", torch.bfloat16)]
)
def test_a_repeated_id_is_exchanged_once(ranks, clicks_file, exchange, dtype):
    features = SEQUENCE | dict.fromkeys(["user", "tags", "flag"])
    tables = dict.fromkeys(["user", "tag", "flag"]) | {"item": {"sharding": "row_wise"}}
    train = {"batch_size": 60, "exchange": exchange}
    config = click_config(clicks_file, tables=tables, features=features, train=train)
    plan, splits = plan_for(config, 2), load_splits(config)

    def sent(comm):
        sizes, real = [], torch.distributed.all_to_all_single

        def counting(received, values, *rest):
            sizes.append((values.dtype, len(values), len(received)))
            real(received, values, *rest)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.distributed, "all_to_all_single", counting)
            list(Trainer(config, plan, splits, comm).train(1))
        return [size for size in sizes if size[1]]

    ((_, bags, *_),) = islice(Plain(config, splits).batches("train"), 1)
    halves = [ids.tensor_split([int(lengths[:30].sum())]) for ids, lengths, *_ in bags]
    own_ids = [torch.cat(mine) for mine in zip(*halves, strict=True)]
    # Each of the two row shards gets room for the worker that has the most for it.
    slots = sum(max(len(x[x // 25 == shard].unique()) for x in own_ids) for shard in range(2))
    assert slots < len(own_ids[0]) / 2
    for ids, rows, gradients in ranks.run(2, sent):
        assert (ids[1], rows[2], gradients[1]) == (slots, 12 * slots, 12 * slots)
        assert rows[0] == gradients[0] == dtype
