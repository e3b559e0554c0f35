from collections import Counter
from functools import partial

import pytest

from benchmarks.harness.batches import generated_splits
from benchmarks.scaling.traffic import ALL_TO_ALL, counted_bytes, predicted_bytes
from benchmarks.workloads import WORKLOADS
from tests.support.runs import plan_for
from tests.support.samples import (
    MIXED,
    UNPOOLED,
    click_config,
    load_splits,
    sharded,
    write_clicks,
)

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
def test_the_sockets_carry_the_bytes_that_the_cost_model_predicts(
    ranks, clicks_file, workers, nodes, types, features, exchange
):
    """The batch and the model are large enough for gloo's own headers not to matter."""
    train = {"batch_size": 12_000, "exchange": exchange}
    changes = {"features": features, "train": train, "model": {"top": [512, 1024]}}
    pooled = {} if features else {"exchange": "pooled"}
    tables = {name: table | pooled for name, table in sharded(*types).items()}
    config = click_config(clicks_file, tables=tables, **changes)
    plan = plan_for(config, workers, nodes=nodes)
    splits = load_splits(config)
    by_rank = ranks.run(workers, partial(counted_bytes, config, plan, splits, STEPS))
    counted = {collective: size / STEPS for collective, size in sum(by_rank, Counter()).items()}
    assert counted == pytest.approx(predicted_bytes(config, plan, splits), rel=0.01)


def test_rows_take_the_bytes_that_the_cost_model_predicts(ranks, tmp_path):
    sizes = "train.batch_size=6000", "data.generate.train_rows=12000", "model.top=[8]"
    keys = "sharding=row_wise", "exchange=rows"
    by_rows = [f"tables.C{n}.{key}" for n in range(1, 27) for key in keys]
    config = WORKLOADS["everyday"].small().with_settings([*sizes, *by_rows]).config()
    plan = plan_for(config, 3)
    splits = generated_splits(config, str(tmp_path))
    by_rank = ranks.run(3, partial(counted_bytes, config, plan, splits, STEPS))
    counted = sum(by_rank, Counter())[ALL_TO_ALL] / STEPS
    assert counted == pytest.approx(predicted_bytes(config, plan, splits)[ALL_TO_ALL], rel=0.03)
