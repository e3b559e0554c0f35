from collections import Counter
from functools import partial

import numpy as np
import pytest

from benchmarks import projection
from benchmarks.scaling import count, expected
from benchmarks.traffic import between_workers
from tests.support.runs import plan_for
from tests.support.samples import (
    MIXED,
    UNPOOLED,
    click_config,
    load_splits,
    sharded,
    write_clicks,
)
from trainer.config import Config

STEPS = 2


@pytest.fixture(scope="module")
def clicks_file(tmp_path_factory):
    return write_clicks(tmp_path_factory.mktemp("clicks") / "clicks.parquet", STEPS * 12_000)


@pytest.mark.parametrize(
    ("workers", "nodes", "types", "features", "exchange"),
    [
        (2, 1, ("table_wise", "column_wise"), {}, "exact"),
        (3, 1, MIXED, {}, "bf16"),
        (3, 1, ("row_wise", "column_wise"), UNPOOLED, "exact"),
        (4, 2, MIXED, {}, "exact"),
    ],
)
def test_the_sockets_carry_the_bytes_worked_out(
    ranks, clicks_file, workers, nodes, types, features, exchange
):
    """The batch and the model are large enough for gloo's own headers not to matter."""
    train = {"batch_size": 12_000, "exchange": exchange}
    changes = {"features": features, "train": train, "model": {"top": [512, 1024]}}
    config = click_config(clicks_file, tables=sharded(*types), **changes)
    plan, splits = plan_for(config, workers, nodes=nodes), load_splits(config)
    written = sum(ranks.run(workers, partial(count, config, plan, splits, STEPS)), Counter())
    traffic = expected(config, plan, splits, STEPS)
    figures = {"all_to_all": between_workers(traffic.all_to_all), "all_reduce": traffic.all_reduce}
    assert {kind: n / STEPS for kind, n in written.items()} == pytest.approx(figures, rel=0.01)


def test_an_exchange_takes_as_long_as_its_busiest_link():
    to_one = np.zeros((16, 16))
    to_one[:, 3] = 1e6
    assert projection.exchange(to_one) == pytest.approx([8e6, 1000 * 8e6 / projection.NETWORK])
    assert projection.exchange(to_one.T) == pytest.approx(projection.exchange(to_one))
    within = projection.exchange(to_one[:8, :8])
    assert within == pytest.approx([7e6, 1000 * 7e6 / projection.NVLINK])


@pytest.mark.parametrize(
    ("sharding", "rows"), [("data_parallel", 0), ("row_wise", 3), ("table_wise", 3 * 11)]
)
def test_the_busiest_gpu_looks_up_more_as_its_table_is_held_by_fewer(sharding, rows):
    """Of four workers, for one feature of 10 ids."""
    data = {"train": "unused", "label": "label"}
    tables = {"t": {"rows": 100, "dim": 8, "sharding": sharding}}
    config = Config(data=data, tables=tables, features={"ids": {"table": "t"}})
    more = projection.more_lookups(config, plan_for(config, 4), {"ids": 10})
    assert more == 2 * 4 * 8 * projection.BATCH * rows
