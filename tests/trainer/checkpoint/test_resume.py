"""A run that is interrupted learns what one that is not does."""

from unittest.mock import patch

import pytest
import torch

from tests.support.runs import (
    assert_identical,
    assert_matches_plain,
    learn,
    plan_for,
    run,
    save,
    saves_in,
    start_at,
    state_of,
    with_host_rows,
)
from tests.support.samples import (
    BRISK,
    MIXED,
    PIPELINES,
    click_config,
    load_splits,
    merged,
    tiered,
    write_clicks,
)
from trainer.checkpoint.whole_tensors import read_manifest, read_table
from trainer.models.build import build_model
from trainer.runtime.comm import Communicator
from trainer.training.trainer import Trainer

# An epoch has 14 steps. Twice in its middle, at its very end, and then into the next.
STOPS = (8, 9, 14, 18)
SHORT_EPOCH = {"batch_size": 29, "epochs": 2}
OPTIMIZERS = {"sgd": "adamw", "adagrad": "sgd", "rowwise_adagrad": "adam", "adam": "adagrad"}
ALL_TIERS = ("disk", "host", "device", "device")
ALL_SHARDINGS = ("column_wise", "row_wise", "table_wise", "data_parallel")
gpu = pytest.mark.gpu


def config_of(path, sparse="adagrad", tiers=ALL_TIERS, sharding=ALL_SHARDINGS, **changes):
    optimizer = {"sparse": {"name": sparse, "lr": 0.1}, "dense": {"name": OPTIMIZERS[sparse]}}
    optimizer["dense"]["lr"] = 0.01
    changes = merged({"optimizer": optimizer, "train": SHORT_EPOCH}, changes)
    return click_config(path, **tiered(*tiers, sharding=sharding, **changes))


def resumed(ranks, workers, config, *stops, start=None):
    """New workers take each stretch. Their disk tables have a host cache of a few rows."""
    plan = with_host_rows(plan_for(config, workers, ranks.device), 5)
    for stop in stops:
        outcome = run(ranks, workers, config, stop, plan=plan, start=start)
        start = outcome.start()
    return outcome


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
@pytest.mark.parametrize("sparse", ["sgd", "adagrad", "rowwise_adagrad"])
def test_each_optimizer_resumes_bit_for_bit_in_each_tier(ranks, spread_file, sparse, tier):
    config = config_of(spread_file, sparse, [tier, tier, tier, "device"])
    start = resumed(ranks, 2, config, 7, *STOPS[:-1]).start()  # the first two saves are full
    assert len(start.manifest.layers) == 3
    interrupted = resumed(ranks, 2, config, STOPS[-1], start=start)
    assert_identical(interrupted, run(ranks, 2, config, STOPS[-1]))


@pytest.mark.parametrize("pipeline", ["semi_sync", "delayed"])
def test_semi_sync_resumes_bit_for_bit_given_the_same_saves(ranks, spread_file, pipeline):
    train = merged(PIPELINES[pipeline], {"semi_sync": {"warmup_steps": 9}})
    config = config_of(spread_file, train=train, optimizer=BRISK | {"sparse": {"lr": 1}})
    assert_identical(resumed(ranks, 2, config, 8, 12, 18), run(ranks, 2, config, 8, 12, 18))


def test_a_run_in_bf16_saves_its_weights_in_fp32_and_resumes_bit_for_bit(ranks, spread_file):
    config = config_of(spread_file, tiers=["device"], train={"precision": "bf16"})
    whole = run(ranks, 1, config, 9)
    assert_identical(resumed(ranks, 1, config, 4, 9), whole)
    weights = whole.tensors()["model/top.hidden.0.weight"]
    assert weights.dtype == torch.float32
    assert (weights != weights.bfloat16()).float().mean() > 0.9


def test_batches_in_memory_go_on_where_they_were(ranks, spread_file):
    config = config_of(spread_file, data={"in_memory": True})
    assert_identical(resumed(ranks, 1, config, 17, 35), run(ranks, 1, config, 35))


@pytest.fixture(scope="module")
def saved_by_two(ranks, spread_file):
    return run(ranks, 2, config_of(spread_file), 8, 9).start()


@pytest.mark.parametrize(
    ("workers", "tiers", "sharding"),
    [
        (1, ["device"], ["table_wise"]),
        (1, ["host", "disk"], ["table_wise"]),
        (3, ["device"], ["data_parallel", "column_wise", "row_wise"]),
        (3, ["host", "disk", "disk"], ["column_wise", "column_wise", "row_wise"]),
    ],
)
def test_any_workers_sharding_and_tiers_resume(
    ranks, spread_file, saved_by_two, workers, tiers, sharding
):
    config = config_of(spread_file, "adagrad", tiers, sharding)
    outcome = resumed(ranks, workers, config, 11, 18, start=saved_by_two)
    assert_matches_plain(outcome, config, 18)


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_another_plan_starts_from_the_mean_of_the_column_shards_state(ranks, spread_file, tier):
    saved = run(ranks, 3, config_of(spread_file, "rowwise_adagrad", sharding=["column_wise"]), 6, 7)
    before = read_table(saved.checkpoint, "item")
    assert not torch.equal(before["sum"][:, 0], before["sum"][:, -1])

    whole = {"max_deltas": 0}
    config = config_of(spread_file, "rowwise_adagrad", [tier], ["row_wise"], checkpoint=whole)
    after = read_table(resumed(ranks, 2, config, 7, start=saved.start()).checkpoint, "item")
    assert torch.equal(after["weights"], before["weights"])
    torch.testing.assert_close(after["sum"][:, 0], before["sum"].mean(1), rtol=1e-6, atol=0)


def with_dropout(spec):
    model = build_model(spec)
    model.register_forward_hook(lambda _, inputs, logits: torch.dropout(logits, 0.5, True))
    return model


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=gpu)])
def test_a_model_that_draws_random_numbers_goes_on_drawing_the_same(tmp_path, clicks_file, device):
    config = click_config(clicks_file, train={"compile": True})
    comm = Communicator(torch.device(device))
    parts = config, plan_for(config, 1, comm.device.type), load_splits(config), comm
    with patch("trainer.training.dense.build_model", with_dropout):
        list((first := Trainer(*parts)).train(4))
        checkpoint = save(first, saves_in(tmp_path, config))
        expected = learn(first, 8)
        actual = learn(Trainer(*parts, start=start_at(checkpoint)), 8)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)
    assert not torch.allclose(state_of(first), learn(Trainer(*parts), 8)[1:])


def test_a_warm_start_takes_the_model_to_the_start_of_new_data(ranks, tmp_path, spread_file):
    source = run(ranks, 2, config_of(spread_file), 8, 9)
    other = write_clicks(tmp_path / "new.parquet", 300, seed=1, spread=5)
    config = config_of(other, run={"seed": 7}, sharding=MIXED, tiers=["device"])
    untrained = run(ranks, 1, config, 0, start=source.start(resumes=False))
    assert_identical(untrained, source)

    outcome = run(ranks, 1, config, 3, start=source.start(resumes=False))
    manifest = read_manifest(outcome.checkpoint)
    assert (manifest.step, manifest.updates, manifest.seed) == (3, 12, 0)
    assert all(file.file.startswith("step-000000000003/") for file in manifest.files)


def test_a_warm_start_under_other_optimizers_takes_only_the_weights(ranks, spread_file):
    source = run(ranks, 1, config_of(spread_file, "rowwise_adagrad"), 5)
    config = config_of(spread_file, "adagrad")
    taken = run(ranks, 1, config, 0, start=source.start(resumes=False)).tensors()
    assert torch.equal(taken["user/weights"], source.tensors()["user/weights"])
    assert not taken["user/sum"].any()


@gpu
@pytest.mark.parametrize("workers", [1, 2])
@pytest.mark.parametrize("sparse", OPTIMIZERS)
def test_each_optimizer_resumes_bit_for_bit_on_a_gpu(gpu_ranks, spread_file, sparse, workers):
    config = config_of(spread_file, sparse)
    interrupted = resumed(gpu_ranks, workers, config, *STOPS).tensors()
    whole = run(gpu_ranks, workers, config, STOPS[-1]).tensors()
    torch.testing.assert_close(interrupted, whole, atol=0, rtol=0)


@gpu
def test_a_checkpoint_goes_from_a_gpu_to_a_cpu_and_back(ranks, gpu_ranks, spread_file):
    config = config_of(spread_file)
    elsewhere = config_of(spread_file, tiers=["device"], sharding=MIXED)
    start = run(gpu_ranks, 2, config, 7, 8).start()
    start = resumed(ranks, 3, elsewhere, 12, start=start).start()
    assert_matches_plain(resumed(gpu_ranks, 1, config, 18, start=start), config, 18)
