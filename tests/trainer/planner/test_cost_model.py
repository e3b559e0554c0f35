"""The cost model's arithmetic. `tests/benchmarks/scaling` checks its traffic on real sockets."""

import numpy as np
import pytest

from tests.support.runs import plan_for
from trainer.config import Config
from trainer.embeddings.plan import Machine
from trainer.planner.cost_model import (
    Bandwidth,
    all_reduce_load,
    all_to_all_load,
    extra_lookup_bytes,
    step_traffic,
)
from trainer.planner.summary import traffic_rows

TWO_NODES = [Machine(node, "cuda", 1, 1, 1, "ext4") for node in "a" * 8 + "b" * 8]


def one_table(sharding, local_batch, workers, rows=100, **feature):
    return Config(
        data={"train": "unused", "label": "label"},
        tables={"t": {"rows": rows, "dim": 8, "sharding": sharding}},
        features={"ids": {"table": "t", **feature}},
        train={"batch_size": local_batch * workers},
    )


def test_an_all_to_all_takes_as_long_as_its_busiest_link():
    to_one = np.zeros((16, 16))
    to_one[:, 3] = 100
    load = all_to_all_load(to_one, TWO_NODES)
    assert load == (700, 800)
    assert all_to_all_load(to_one.T, TWO_NODES) == load
    assert load.bottleneck(Bandwidth(within_node=100, between_nodes=10)) == (800, 80)
    assert load.bottleneck(Bandwidth(within_node=10, between_nodes=100)) == (700, 70)


def test_an_all_reduce_crosses_nodes_through_every_workers_network_card():
    assert all_reduce_load(800, TWO_NODES) == (1400, 100)
    assert all_reduce_load(800, TWO_NODES[:8]) == (1400, 0)


@pytest.mark.parametrize(
    ("sharding", "rows"), [("data_parallel", 0), ("row_wise", 3), ("table_wise", 3 * 11)]
)
def test_the_busiest_worker_looks_up_more_as_fewer_workers_hold_the_table(sharding, rows):
    """`rows` is how many more it moves for each local sample, of 10 ids, on four workers."""
    config = one_table(sharding, local_batch=64, workers=4)
    extra = extra_lookup_bytes(config, plan_for(config, 4), {"ids": 10})
    assert extra == 2 * 4 * 8 * 64 * rows


@pytest.mark.parametrize(
    ("rows", "distinct", "sent"), [(1000, {"t": 30}, 30), (1000, None, 640), (100, None, 100)]
)
def test_an_unpooled_table_gets_its_distinct_ids_or_else_as_many_as_could_be(rows, distinct, sent):
    config = one_table("table_wise", 64, 2, rows, pooling="sequence", max_length=10)
    traffic = step_traffic(config, plan_for(config, 2), {"ids": 10}, distinct)
    assert traffic.ids[0].sum() == 8 * sent
    assert traffic.gradients[0].sum() == 4 * 8 * sent


def test_the_plans_summary_gives_the_busiest_workers_bytes_on_each_kind_of_link():
    config = one_table("table_wise", local_batch=10_000, workers=4)
    ids, embeddings, _ = traffic_rows(config, plan_for(config, 4, nodes=2), {"ids": 12})
    assert [*ids.values()] == ["Lengths and ids", "1.0 MB", "2.0 MB"]
    assert [*embeddings.values()] == ["Embeddings and gradients", "0.3 MB", "0.6 MB"]
    assert traffic_rows(config, plan_for(config, 1), {"ids": 12}) == []
