"""The choice of shardings, judged by the cost model and by the memory that they take."""

from itertools import product
from unittest.mock import patch

import pytest

from actors.train.planning import Described, generated_statistics
from benchmarks.scaling.planning import Case, many_tables
from benchmarks.workloads import WORKLOADS
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.id_statistics import IdStatistics
from trainer.embeddings.sharding.layout import Layout
from trainer.planner.costs.step_time import CostModel
from trainer.planner.planner import make_plan
from trainer.planner.search import mixes

GB = 10**9


def planned(nodes, gpus, lengths, gpu_gb=85, exchange="pooled", **tables):
    """Return the plan and its step's seconds. Each table has a feature of its own name."""
    machines = Described(nodes, gpus, gpu_gb, ram_gb=2000, disk_gb=30_000).machines()
    usual = {"rows": 10**7, "dim": 128, "exchange": exchange}
    config = Config(
        data={"train": "unused", "label": "label"},
        tables={name: usual | table for name, table in tables.items()},
        features={name: {"table": name} for name in tables},
        train={"batch_size": 8192 * len(machines)},
        model={"name": "dlrm", "top": [8]},
        optimizer={"sparse": {"name": "rowwise_adagrad"}},
    )
    statistics = IdStatistics(dict.fromkeys(tables, 1) | lengths)
    plan = make_plan(config, machines, statistics, 2)
    return plan, CostModel.of(config, machines, statistics).predict(plan).device


def test_no_forced_pair_of_shardings_beats_the_search():
    def seconds(long, short):
        return planned(2, 4, {"a": 300}, a={"sharding": long}, b={"sharding": short})[1]

    forced = product(("table_wise", "table_row_wise", "row_wise"), repeat=2)
    assert seconds("auto", "auto") == pytest.approx(min(seconds(*pair) for pair in forced))


@pytest.mark.parametrize(("length", "sharding"), [(10, "table_row_wise"), (500, "row_wise")])
def test_a_feature_leaves_its_node_only_if_its_ids_outweigh_the_further_sums(length, sharding):
    plan, _ = planned(16, 8, {"a": length}, a={}, b={})
    assert plan.tables["a"].sharding == sharding


def test_no_forced_pair_of_exchanges_beats_the_search():
    def seconds(long, short):
        return planned(1, 8, {"a": 300}, a={"exchange": long}, b={"exchange": short})[1]

    forced = product(("pooled", "rows"), repeat=2)
    assert seconds("auto", "auto") == pytest.approx(min(seconds(*pair) for pair in forced))


@pytest.mark.parametrize("storage", ["device", "host"])
@pytest.mark.parametrize(("nodes", "length", "by_rows"), [(1, 100, False), (16, 3, True)])
def test_rows_are_exchanged_where_the_global_batchs_sums_cost_more(nodes, length, by_rows, storage):
    plan, _ = planned(nodes, 8, {"a": length}, exchange="auto", a={"storage": storage})
    assert plan.tables["a"].by_rows == by_rows


def test_every_worker_has_room_for_the_rows_that_it_asks_for():
    def needs(exchange):
        plan, _ = planned(1, 2, {"a": 100}, exchange=exchange, a={"sharding": "table_wise"})
        return min(needs.device for needs in plan.needs)

    assert needs("rows") - needs("pooled") > 2 * 0.9 * 8192 * 100 * 128 * 4


def test_dcn_keeps_all_of_512_workers_about_as_busy_as_each_of_8():
    def busy(nodes):
        machines = Described(nodes, 8, 85, ram_gb=2000, disk_gb=1000).machines()
        config = WORKLOADS["dcn"].with_settings([f"train.batch_size={nodes * 2**16}"]).config()
        statistics = generated_statistics(config)
        with patch.object(mixes, "EFFORT", 0):
            plan = make_plan(config, machines, statistics, 2)
        costs = CostModel.of(config, machines, statistics)
        return costs.predict(plan).gpu, costs.counter.of_plan(plan) @ costs.prices

    seconds, by_worker = busy(64)
    assert seconds < 1.2 * busy(1)[0]
    assert by_worker.min() > 0.85 * by_worker.max()


def test_a_small_table_is_replicated_where_that_spares_a_busy_worker():
    plan, _ = planned(2, 8, {"small": 50}, small={"rows": 1000}, large={})
    assert plan.tables["small"].sharding == "data_parallel"


def test_workers_are_evened_out_where_the_greedy_placement_is_not_best():
    """The slowest first gives 300, 200 and 200 ids to one worker, and 300 and 200 to the other."""
    lengths = dict(zip("abcde", (300, 300, 200, 200, 200), strict=True))
    table = {"rows": 100, "sharding": "table_wise"}
    plan, _ = planned(1, 2, lengths, **dict.fromkeys(lengths, table))
    workers = [placed.shards[0].worker for placed in plan.tables.values()]
    assert workers in ([0, 0, 1, 1, 1], [1, 1, 0, 0, 0])


def test_host_tables_get_a_node_each_unless_their_sharding_is_given():
    tables = {name: {"storage": "host"} for name in "abcd"}
    plan, _ = planned(4, 8, {}, **tables, e={"storage": "host", "sharding": "row_wise"})
    assert plan.shardings == {"table_row_wise": 4, "row_wise": 1}
    assert {plan.tables[name].shards[0].worker for name in tables} == {0, 8, 16, 24}


def test_the_global_batchs_sums_count_against_a_shards_device():
    tables = {f"t{n}": {"rows": 1000, "sharding": "row_wise"} for n in range(10)}
    plan, _ = planned(8, 8, {}, **tables)
    assert plan.needs[0].device > 10 * 63 * 8192 * 128 * 8
    with pytest.raises(UserError, match="for the global batch's ids and embeddings"):
        planned(8, 8, {}, gpu_gb=4, **tables)


def test_many_tables_that_outgrow_the_gpus_get_a_valid_plan_from_few_placements():
    machines = Described(4, 4, gpu_gb=20, ram_gb=100, disk_gb=30_000).machines()
    config = many_tables(Case(2e8, "adagrad"), 60, len(machines))
    lengths = {name: column.length for name, column in config.data.generate.columns.items()}
    with (
        patch.object(mixes, "EFFORT", 100_000),
        patch.object(mixes, "place", side_effect=mixes.place) as place,
    ):
        plan = make_plan(config, machines, IdStatistics(lengths), 2)
        assert place.call_count < 100  # changing every table once would take 300
        assert make_plan(config, machines, IdStatistics(lengths), 2) == plan

    assert {placed.storage for placed in plan.tables.values()} == {"device", "host", "disk"}
    for name, placed in plan.tables.items():
        copies = len(machines) if placed.sharding == "data_parallel" else 1
        cells = sum(len(shard.rows) * len(shard.columns) for shard in placed.shards)
        assert cells == copies * config.tables[name].rows * config.tables[name].dim
        if placed.sharding == "table_row_wise":
            assert len({machines[shard.worker].node for shard in placed.shards}) == 1
    for rank, needs in enumerate(plan.needs):
        assert needs.device <= 0.85 * 20 * GB
        assert Layout(config.embedding_spec, plan).pooled_groups(rank)
    for first in range(0, len(machines), 4):
        assert sum(needs.ram for needs in plan.needs[first : first + 4]) <= 0.85 * 100 * GB
