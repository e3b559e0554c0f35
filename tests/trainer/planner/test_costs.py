"""The cost model's arithmetic. `tests/benchmarks/scaling` checks its traffic on real sockets."""

from collections import OrderedDict

import numpy as np
import pytest
import torch

from actors.train.planning import Described, generated_statistics
from benchmarks.workloads import WORKLOADS
from tests.support.runs import plan_for
from trainer.config import Config
from trainer.data.id_statistics import IdStatistics, Repeats
from trainer.embeddings.plan import Machine
from trainer.embeddings.sharding.assemble import dtype_of_sums
from trainer.planner.costs.dense import sample_flops
from trainer.planner.costs.step_time import CostModel
from trainer.planner.costs.traffic import Links
from trainer.planner.costs.work import StepWork
from trainer.planner.memory_model import Footprint
from trainer.planner.planner import make_plan
from trainer.planner.summary import traffic_rows
from trainer.training.schedules import pipeline_depth


def links_of(nodes):
    return Links([Machine(node, "cuda", 1, 1, 1, "ext4") for node in nodes])


def one_table(local_batch, workers, table=None, train=None, model=None, **feature):
    exchange = {} if feature.get("pooling") == "sequence" else {"exchange": "pooled"}
    return Config(
        data={"train": "unused", "label": "label"},
        tables={"t": {"rows": 100, "dim": 8, "sharding": "table_wise"} | exchange | (table or {})},
        features={"ids": {"table": "t", **feature}},
        train={"batch_size": local_batch * workers} | (train or {}),
        model=model,
    )


def costs_of(config, plan, length, **repeats):
    return CostModel.of(config, plan.machines, IdStatistics({"ids": length}, repeats))


@pytest.mark.parametrize(("nodes", "busiest"), [("aaaabbbb", [300, 400]), ("aaaaaaab", [600, 100])])
def test_an_all_to_all_loads_the_receivers_links_by_where_its_senders_are(nodes, busiest):
    flow = links_of(nodes).all_to_all(100 * np.eye(8)[3])
    assert flow.busiest.tolist() == busiest
    assert flow.sent.sum(axis=1).tolist() == busiest


def test_a_hierarchical_reduce_crosses_the_network_once_for_each_other_node():
    across, inside = links_of("aabbcc").hierarchical(np.array([100, 100, 0, 0, 0, 0]))
    assert across.busiest.tolist() == [0, 200]
    assert inside.busiest.tolist() == [300, 0]


def test_an_all_reduce_crosses_nodes_through_every_workers_network_card():
    assert links_of("a" * 8 + "b" * 8).all_reduce(800).busiest.tolist() == [1400, 100]
    assert links_of("a" * 8).all_reduce(800).busiest.tolist() == [1400, 0]


def test_an_unpooled_table_gets_each_workers_distinct_ids():
    config = one_table(64, 2, {"rows": 1000}, pooling="sequence", max_length=10)
    plan = plan_for(config, 2)
    traffic = costs_of(config, plan, 10, t=Repeats(ids=640, distinct=30, once=5)).traffic(plan)
    longest = 30 + 0.56 * 30**0.5  # of two messages of about 30 ids
    assert traffic.ids.sent.sum() == pytest.approx(4 * longest, rel=0.01)
    assert traffic.gradients[1].sent.sum() == pytest.approx(4 * 8 * longest, rel=0.01)


def test_padding_is_near_that_of_the_longest_of_real_messages():
    config = one_table(1, 64)
    footprint = Footprint(config, 64, False, IdStatistics({"ids": 1}), 1)
    messages = np.random.default_rng(0).poisson(400, (1000, 64))
    assert 400 * footprint.padding(400) == pytest.approx(messages.max(axis=1).mean(), rel=0.01)


@pytest.mark.parametrize(("exchange", "low", "high"), [("rows", 1, 1.2), ("pooled", 6, 9)])
def test_only_a_pooled_shards_work_grows_with_the_cluster(exchange, low, high):
    def tables(workers):
        table = {"rows": 10**7, "dim": 128, "sharding": "row_wise", "exchange": exchange}
        config = one_table(8192, workers, table)
        plan = plan_for(config, workers, "cuda", memory=2**37)
        return costs_of(config, plan, 2).predict(plan).tables

    assert low < tables(512) / tables(64) < high


def test_the_pooled_shard_with_the_hottest_row_is_the_busiest():
    config = one_table(4096, 4, {"rows": 1000, "sharding": "row_wise", "exchange": "pooled"})
    plan = plan_for(config, 4, "cuda")
    repeats = Repeats(ids=1000, distinct=300, once=100, hottest_row=600, hottest_ids=200)
    costs = costs_of(config, plan, 10, t=repeats)
    assert costs.busiest_worker(plan) == 2
    ids = StepWork(*costs.counter.of_plan(plan).T).ids
    assert ids / 40_960 == pytest.approx([0.2, 0.2, 0.4, 0.2])


def test_ids_that_repeat_make_the_update_cheaper():
    config = one_table(2**16, 1, {"rows": 10**6, "dim": 128})
    plan = plan_for(config, 1, "cuda")
    hot = costs_of(config, plan, 10, t=Repeats(ids=1000, distinct=10, once=0))
    assert hot.predict(plan).tables < 0.8 * costs_of(config, plan, 10).predict(plan).tables


@pytest.mark.parametrize("pooling", ["sum", "mean"])
@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
def test_sums_travel_in_the_type_that_training_gives_them(sharding, pooling):
    config = one_table(64, 2, {"sharding": sharding}, pooling=pooling)
    plan = plan_for(config, 2, "cuda")
    whole = dtype_of_sums(config.embedding_spec, torch.device("cuda")).itemsize
    size = 4 if sharding == "row_wise" else whole  # partial sums are added up in fp32
    one_way = costs_of(config, plan, 1).traffic(plan).gradients[0]
    assert one_way.busiest[0] == 64 * 8 * (size + whole) / 2


def test_each_pipeline_hides_more_of_the_exchanges_than_the_one_before():
    def waits(**train):
        config = one_table(8192, 2, train=train, model={"top": [1024, 1024]})
        plan = plan_for(config, 2, "cuda")
        return costs_of(config, plan, 10).predict(plan).exchanges

    delayed = waits(pipeline="semi_sync", semi_sync={"delay_dense": True})
    assert waits(pipeline="serial") > waits(pipeline="sync") > waits(pipeline="semi_sync") > delayed


def test_a_caches_misses_are_near_those_of_a_real_lru_cache():
    rows = 20_000
    config = one_table(500, 1, {"rows": rows, "storage": "host", "cache_rows": 3000})
    plan = plan_for(config, 1, "cuda", bag_length=1)
    weights = 1 / np.arange(1, rows + 1)
    batches = np.random.default_rng(0).choice(rows, (60, 500), p=weights / weights.sum())
    cached = OrderedDict()
    misses = []
    for batch in batches.tolist():
        misses.append(len(set(batch) - cached.keys()))
        for row in batch:
            cached[row] = cached.pop(row, None)
        while len(cached) > 3000:
            cached.popitem(last=False)
    _, counts = np.unique(batches[:8], return_counts=True)
    repeats = Repeats(4000, len(counts), np.sum(counts == 1))
    work = costs_of(config, plan, 1, t=repeats).counter.of_cache(plan.caches[0])
    assert work.swapped_bytes / 48 == pytest.approx(np.mean(misses[30:]), rel=0.15)  # a row's bytes


def test_attentions_flops_are_counted():
    def flops(length):
        model = {"name": "transformer"}
        config = one_table(2, 1, model=model, pooling="sequence", max_length=length)
        return sample_flops(config.model_spec)

    assert flops(300) - flops(200) > flops(200) - flops(100)


def test_the_plans_summary_gives_the_busiest_workers_bytes_on_each_kind_of_link():
    config = one_table(local_batch=10_000, workers=4)
    plan = plan_for(config, 4, nodes=2)
    ids, embeddings, _ = traffic_rows(costs_of(config, plan, 12).traffic(plan))
    assert [*ids.values()] == ["Lengths and ids", "1.0 MB", "2.0 MB"]
    assert [*embeddings.values()] == ["Embeddings and gradients", "0.3 MB", "0.6 MB"]


@pytest.mark.parametrize(
    ("workload", "measured_ms", "bound_by"),
    [
        ("dcn", 2.92, "dense"),
        ("dcn-65536", 19.2, "dense"),
        ("din", 3.43, "dense"),
        ("dcn-host", 4.92, "cache_misses"),
        ("everyday", 0.4, "dense"),
    ],
)
def test_the_prediction_stays_near_the_steps_that_it_was_fitted_to(workload, measured_ms, bound_by):
    config = WORKLOADS[workload].config()
    machines = Described(1, 1, gpu_gb=85, ram_gb=137, disk_gb=100).machines()
    statistics = generated_statistics(config)
    plan = make_plan(config, machines, statistics, pipeline_depth(config.train))
    step = CostModel.of(config, machines, statistics).predict(plan)
    assert 1000 * step.seconds == pytest.approx(measured_ms, rel=0.16)
    assert step.bound_by == bound_by


def test_a_row_is_priced_as_the_step_counts_it():
    table = {"rows": 10**7, "dim": 128, "sharding": "row_wise", "exchange": "rows"}
    config = one_table(2**16, 16, table, train={"pipeline": "serial"})
    plan = plan_for(config, 16, "cuda", nodes=2, memory=2**37)
    costs = costs_of(config, plan, 50)
    step = costs.predict(plan)
    priced = costs.counter.of_plan(plan)[0] @ costs.prices
    assert priced == pytest.approx(step.tables + step.exchanges, rel=0.05)


@pytest.mark.parametrize(
    ("workload", "workers", "measured_ms"),
    [("dcn", 8, 3.55), ("dcn", 64, 7.0), ("everyday", 64, 0.48), ("din", 8, 3.89)],
)
def test_the_busiest_gpu_stays_near_its_measured_step(workload, workers, measured_ms):
    config = WORKLOADS[workload].with_settings([f"train.batch_size={8192 * workers}"]).config()
    machines = Described(workers // 8, 8, gpu_gb=85, ram_gb=2000, disk_gb=0).machines()
    statistics = generated_statistics(config)
    plan = make_plan(config, machines, statistics, pipeline_depth(config.train))
    step = CostModel.of(config, machines, statistics).predict(plan)
    assert 1000 * step.gpu == pytest.approx(measured_ms, rel=0.15)
