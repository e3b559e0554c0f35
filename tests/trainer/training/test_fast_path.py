"""What only a GPU does: streams, the compiled model and bf16."""

from itertools import cycle
from unittest.mock import patch

import pytest
import torch

from tests.support.runs import assert_matches_plain, learn, plan_for, run, state_of
from tests.support.samples import (
    BRISK,
    PIPELINES,
    RANKERS,
    SEQUENCE,
    SMOOTH,
    UNPOOLED,
    click_config,
    load_splits,
    merged,
    sharded,
)
from trainer.embeddings.sharding.assemble import dtype_of_sums
from trainer.ops import cross
from trainer.training.trainer import Trainer

pytestmark = pytest.mark.gpu

MIXED = sharded("row_wise", "data_parallel", "column_wise", "table_wise")
CONTROLS = {
    "sparse": {"schedule": {"decay": "cosine", "decay_steps": 99}},
    "dense": {"clip_norm": 1},
}


@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("pipeline", PIPELINES)
def test_the_compiled_model_matches_the_plain_model(gpu_ranks, clicks_file, workers, pipeline):
    train = PIPELINES[pipeline] | {"compile": True}
    config = click_config(clicks_file, tables=MIXED, train=train, optimizer=BRISK)
    assert_matches_plain(run(gpu_ranks, workers, config, 7, 20), config, 7, 20)


@pytest.mark.parametrize(
    ("workers", "pipeline", "storage"),
    [(1, "sync", "device"), (2, "semi_sync", "device"), (1, "semi_sync", "host")],
)
def test_tables_trained_by_the_triton_kernels_match_the_plain_model(
    gpu_ranks, clicks_file, workers, pipeline, storage
):
    alike = {"dim": 16, "storage": storage}
    tables = {name: table | alike for name, table in sharded("row_wise", "table_wise").items()}
    optimizer = merged(BRISK, CONTROLS)
    config = click_config(
        clicks_file, tables=tables, train=PIPELINES[pipeline], optimizer=optimizer
    )
    assert_matches_plain(run(gpu_ranks, workers, config, 7, 20), config, 7, 20)


@pytest.mark.parametrize("model", ["din", "transformer"])
def test_the_compiled_model_matches_the_plain_model_with_sequences(gpu_ranks, clicks_file, model):
    changes = {"features": UNPOOLED, "model": {"name": model}, "train": {"compile": True}}
    config = click_config(clicks_file, tables=sharded("row_wise"), **changes)
    assert_matches_plain(run(gpu_ranks, 2, config, 20), config, 20)


@pytest.mark.parametrize(("workers", "model"), list(zip(cycle([1, 2]), RANKERS)))
def test_bf16_learns_what_fp32_does(gpu_ranks, clicks_file, workers, model):
    def metrics(**train):
        # Behind a transformer, rounding flips enough ReLUs to move the AUC by up to 0.006.
        section = {"name": model} | (SMOOTH if model == "transformer" else {})
        changes = {"model": section, "features": SEQUENCE if model != "dcn_v2" else {}}
        config = click_config(clicks_file, tables=MIXED, train=train, **changes)
        return run(gpu_ranks, workers, config, 51, scored=True).valid.totals.metrics()

    fast, exact = metrics(compile=True, precision="auto"), metrics()
    assert fast["logloss"] != exact["logloss"]
    assert fast["logloss"] == pytest.approx(exact["logloss"], abs=3e-3)
    assert fast["auc"] == pytest.approx(exact["auc"], abs=3e-3)


def test_fused_cross_layers_learn_what_the_plain_ones_do(gpu_ranks, clicks_file):
    if torch.cuda.get_device_properties().major < cross.HOPPER:
        pytest.skip("this GPU runs the plain layers")
    tables = {name: table | {"dim": 16} for name, table in sharded("table_wise").items()}
    model = {"name": "dcn_v2", "bottom": [8], "cross_rank": 8}

    def learnt(**train):
        config = click_config(clicks_file, tables=tables, model=model, train=train, optimizer=BRISK)
        case = config, plan_for(config, 1, "cuda"), load_splits(config)

        def work(comm):
            with patch.object(cross, "_launch", wraps=cross._launch) as launch:
                trainer = Trainer(*case, comm)
            before = state_of(trainer)
            list(trainer.train(5))
            return state_of(trainer) - before, launch.called

        return gpu_ranks.run(1, work)[0]

    (fused, launched), (plain, _) = learnt(compile=True, precision="bf16"), learnt()
    assert launched
    assert (fused - plain).norm() < 0.1 * plain.norm()


@pytest.mark.parametrize(("workers", "exchange"), [(1, "pooled"), (2, "pooled"), (2, "rows")])
@pytest.mark.parametrize("sharding", ["table_wise", "row_wise"])
def test_sums_carried_in_bf16_change_no_bit(gpu_ranks, clicks_file, workers, exchange, sharding):
    tables = sharded(sharding, dim=16, exchange=exchange)
    sums = {"history": {"pooling": "sum"}, "flag": {"pooling": "sum"}}
    changes = {"train": {"precision": "bf16"}, "optimizer": {"sparse": {"name": "rowwise_adagrad"}}}
    config = click_config(clicks_file, tables=tables, features=sums, **changes)
    case = config, plan_for(config, workers, "cuda"), load_splits(config)

    def work(comm):
        assert dtype_of_sums(config.embedding_spec, comm.device) == torch.bfloat16
        with patch("trainer.embeddings.sharding.assemble.allows_bf16_sums", return_value=False):
            in_fp32 = learn(Trainer(*case, comm), 20)
        assert torch.equal(learn(Trainer(*case, comm), 20), in_fp32)

    gpu_ranks.run(workers, work)


@pytest.mark.parametrize("features", [{}, UNPOOLED], ids=["pooled", "unpooled"])
@pytest.mark.parametrize(("workers", "storage"), [(1, "device"), (2, "device"), (1, "host")])
def test_no_stage_of_a_step_synchronises_with_the_gpu(
    gpu_ranks, clicks_file, workers, storage, features
):
    tables = MIXED | {name: MIXED[name] | {"storage": storage} for name in ("user", "tag")}
    train, data = {"compile": True, "log_every_steps": 2}, {"in_memory": True}
    config = click_config(
        clicks_file, tables=tables, train=train, data=data, features=features, optimizer=CONTROLS
    )
    splits, plan = load_splits(config), plan_for(config, workers, "cuda")

    def work(comm):
        trainer = Trainer(config, plan, splits, comm)
        list(trainer.train(17))  # in which the caches meet their longest batch
        torch.cuda.set_sync_debug_mode("error")
        try:
            return [report.step for report in trainer.train(24)]
        finally:
            torch.cuda.set_sync_debug_mode("default")

    assert gpu_ranks.run(workers, work) == [[18, 20, 22, 24]] * workers
