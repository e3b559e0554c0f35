import json

import pytest

from tests.support.runs import plan_for
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.id_statistics import IdStatistics
from trainer.embeddings.plan import Machine
from trainer.planner.planner import make_plan
from trainer.planner.summary import table_rows

GB = 10**9


def config_of(optimizer="sgd", **tables):
    return Config.model_validate(
        {
            "data": {"train": "unused", "label": "label"},
            "tables": tables,
            "features": {f"{name}_id": {"table": name} for name in tables},
            "optimizer": {"sparse": {"name": optimizer}},
        }
    )


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize(
    ("dim", "workers", "widths"),
    [
        (16, 1, [16]),
        (16, 2, [8, 8]),
        (16, 3, [8, 8]),
        (10, 3, [4, 4, 2]),
        (20, 2, [4] * 5),
        (4, 2, [4]),
    ],
)
def test_column_wise_makes_several_shards_where_it_can(device, dim, workers, widths):
    config = config_of(t={"rows": 100, "dim": dim, "sharding": "column_wise"})
    shards = plan_for(config, workers, device).tables["t"].shards
    assert [len(shard.columns) for shard in shards] == widths
    assert len({shard.worker for shard in shards}) == min(workers, len(widths))


@pytest.mark.parametrize("nodes", ["aabb", "aaaabb", "aaab"])
def test_table_row_wise_keeps_a_table_on_one_node(nodes):
    table = {"rows": 1000, "dim": 8, "sharding": "table_row_wise"}
    machines = [Machine(node, "cuda", GB, GB, GB, "ext4") for node in nodes]
    plan = make_plan(config_of(x=table, y=table), machines, IdStatistics({"x_id": 1, "y_id": 1}), 1)
    for placed in plan.tables.values():
        assert len({nodes[shard.worker] for shard in placed.shards}) == 1
        assert [row for shard in placed.shards for row in shard.rows] == list(range(1000))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_table_too_large_for_one_worker_is_split_but_not_by_columns_under_rowwise_adagrad(device):
    config = config_of("rowwise_adagrad", **{"my.table": {"rows": 200_000_000, "dim": 128}})
    placed = plan_for(config, 4, device, memory=80 * GB).tables["my.table"]
    assert placed.sharding in ("row_wise", "table_row_wise")
    assert len(placed.shards) == 4


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_real_memory_and_optimizer_state_decide_what_fits(device):
    table = {"rows": 100_000_000, "dim": 128, "storage": "device"}
    assert plan_for(config_of("sgd", big=table), 1, device, memory=80 * GB).tables["big"].shards
    with pytest.raises(UserError, match=r"68\.0 GB.*tables\.big: 102\.5 GB"):
        plan_for(config_of("adagrad", big=table), 1, device, memory=80 * GB)


def test_a_replica_needs_memory_for_its_whole_gradient():
    config = config_of(big={"rows": 40_000_000, "dim": 128, "sharding": "data_parallel"})
    with pytest.raises(UserError, match=r"tables\.big.*data_parallel"):
        plan_for(config, 2, "cuda", memory=80 * GB)


@pytest.mark.parametrize(("device", "spare"), [("cuda", 0.85 * 80 - 25.6), ("cpu", 0)])
def test_snapshots_get_what_the_tables_and_a_step_leave_of_a_gpu(device, spare):
    plan = plan_for(config_of(t={"rows": 50_000_000, "dim": 128}), 1, device, memory=80 * GB)
    assert spare - 0.5 < plan.spare[0] / GB <= spare


def test_adam_is_refused_on_a_cpu():
    with pytest.raises(UserError, match="adam only on a GPU"):
        plan_for(config_of("adam", t={"rows": 10, "dim": 4}), 1)


def test_plan_json_gives_each_shards_rows_and_columns_without_padding():
    plan = plan_for(config_of(t={"rows": 5, "dim": 3, "sharding": "row_wise"}), 2)
    assert json.loads(plan.to_json())["tables"]["t"]["shards"] == [
        {"worker": 0, "rows": [0, 3], "columns": [0, 3]},
        {"worker": 1, "rows": [3, 5], "columns": [0, 3]},
    ]


@pytest.mark.parametrize("storage", ["device", "host"])
@pytest.mark.parametrize("exchange", ["pooled", "rows"])
def test_a_table_is_exchanged_as_its_config_asks(exchange, storage):
    table = {"rows": 1000, "dim": 8, "sharding": "row_wise", "storage": storage}
    plan = plan_for(config_of(**dict.fromkeys("ab", table | {"exchange": exchange})), 2, "cuda")
    assert plan.tables["a"].by_rows == (exchange == "rows")
    assert plan.to_dict()["tables"]["a"]["exchange"] == exchange
    assert table_rows(plan.to_dict())[0]["Exchange"] == exchange
    assert all(len(cache.shards) == (1 if exchange == "rows" else 2) for cache in plan.caches)


def test_an_exchange_that_cannot_hold_is_refused():
    table = {"rows": 10, "dim": 4}
    with pytest.raises(ValueError, match="data_parallel table is whole on every worker"):
        config_of(t=table | {"sharding": "data_parallel", "exchange": "rows"})
    with pytest.raises(ValueError, match=r"tables\.t\.exchange: it serves a sequence"):
        Config(
            data={"train": "unused", "label": "label"},
            tables={"t": table | {"exchange": "pooled"}},
            features={"ids": {"table": "t", "pooling": "sequence", "max_length": 3}},
        )
