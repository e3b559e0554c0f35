"""What the workers measure for the verdict on divergence, and what a snapshot refuses to write."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from tests.support.runs import ALONE, committed, plan_for, run, save, saves_in, state_of
from tests.support.samples import click_config, click_tree, load_splits, tiered
from trainer.checkpoint.snapshot import is_finite
from trainer.config import Config
from trainer.divergence import DIVERGED_LEVEL, DivergedError, DivergenceWatch, LogitCounts
from trainer.grouped import Scored
from trainer.peers import Peers
from trainer.trainer import Trainer

BATCH = 100
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def counts_of(logits, labels, weights=None, label_weights=(1,)):
    """`logits` and `labels` are [steps, BATCH], or [steps, BATCH, labels]."""
    shape = (-1, len(label_weights))
    scored = Scored(np.float32(logits).reshape(shape), labels.reshape(shape), weights, None)
    return LogitCounts.of(scored, [BATCH] * len(logits), label_weights)


def ordinary(steps):
    rng = np.random.default_rng(0)
    return rng.normal(size=(steps, BATCH)), rng.random((steps, BATCH)) < 0.3


def spikes_at_the_end(counts):
    watch = DivergenceWatch()
    watch.observe(len(counts.samples), counts, None)
    return watch.is_spiking


def test_batches_without_a_positive_do_not_hide_a_model_that_misses_every_positive():
    logits, labels = ordinary(10 * DIVERGED_LEVEL)
    labels[:] = False
    labels[9::10, 0] = True
    with pytest.raises(DivergedError, match=f"at step 10, .* by step {10 * DIVERGED_LEVEL}\\."):
        spikes_at_the_end(counts_of(logits - 500, labels))


def test_a_spike_one_step_short_of_divergence_passes():
    logits, labels = ordinary(2 * DIVERGED_LEVEL)
    logits[: DIVERGED_LEVEL - 1] *= 1e6
    assert not spikes_at_the_end(counts_of(logits, labels))


def test_one_outlier_in_every_batch_is_no_spike():
    logits, labels = ordinary(300)
    logits[:, 0] = 1e4
    labels[:, 0] = False
    assert not spikes_at_the_end(counts_of(logits, labels))


def test_samples_and_labels_of_weight_zero_do_not_count():
    logits, labels = ordinary(300)
    both = np.stack([logits, 1e9 * logits], -1), np.stack([labels, labels], -1)
    assert not spikes_at_the_end(counts_of(*both, label_weights=(1, 0)))
    logits[:, ::2] *= 1e9
    assert not spikes_at_the_end(counts_of(logits, labels, np.arange(logits.size) % 2))


def test_a_bad_batch_among_rows_that_always_had_one_score_is_no_collapse():
    logits, labels = ordinary(300)
    logits[:] = -1
    logits[10] = 1e9
    assert not spikes_at_the_end(counts_of(logits, labels))


def test_the_counts_do_not_depend_on_the_number_of_workers(ranks, clicks_file):
    config = click_config(clicks_file)
    (alone,), (shared,) = (run(ranks, workers, config, 9).training for workers in (1, 3))
    assert alone.logit_counts.samples.sum(axis=1).tolist() == [61] * 9
    assert np.array_equal(alone.logit_counts.samples, shared.logit_counts.samples)
    assert alone.logit_counts.magnitudes == pytest.approx(shared.logit_counts.magnitudes, rel=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_the_check_for_finite_values_is_right_at_the_edges_of_each_type(dtype):
    largest = torch.finfo(dtype).max
    assert is_finite(torch.tensor([largest, -largest, 0.0, -0.0], dtype=dtype))
    assert is_finite(torch.tensor(1, dtype=dtype))
    assert is_finite(torch.zeros(0, dtype=dtype))
    for value in (math.inf, -math.inf, math.nan, -math.nan):
        assert not is_finite(torch.tensor([1, value, -1], dtype=dtype))


def trainer_on(device, config):
    device = torch.device(device)
    return Trainer(config, plan_for(config, 1, device.type), load_splits(config), Peers(device))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("precision", ["fp32", "fp16"])
@pytest.mark.parametrize("place", ["weights", "sum", "model/", "optimizer/"])
def test_a_value_that_is_not_finite_is_never_committed(
    tmp_path, clicks_file, device, precision, place
):
    optimizers = {"sparse": {"name": "adagrad", "lr": 0.05}, "dense": {"name": "adam", "lr": 1e-3}}
    config = click_config(
        clicks_file, tables={"flag": {"precision": precision}}, optimizer=optimizers
    )
    trainer = trainer_on(device, config)
    saves = saves_in(tmp_path, config)
    list(trainer.train(2))
    good = save(trainer, saves)
    list(trainer.train(4))
    tensors = next(kinds for shard, kinds in trainer.tables.tensors() if shard.table == "flag")
    tensors = tensors | trainer.dense.tensors()
    spoilt = next(tensor for name, tensor in tensors.items() if name.startswith(place))
    spoilt[(0,) * spoilt.dim()] = -math.inf
    with pytest.raises(DivergedError, match=f"not finite, in {place}"):
        save(trainer, saves)
    assert committed(tmp_path) == [good]


def test_a_users_model_may_hold_infinities_by_design(tmp_path, clicks_file):
    model = {"name": "tests.support.own_models:Masked"}
    config = Config.model_validate(click_tree(clicks_file) | {"model": model})
    trainer = Trainer(config, plan_for(config, 1), load_splits(config), ALONE)
    list(trainer.train(2))
    assert [save(trainer, saves_in(tmp_path, config))] == committed(tmp_path)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("pipeline", ["sync", "semi_sync"])
def test_rescoring_changes_nothing_that_is_learnt(spread_file, device, pipeline):
    train = {"pipeline": pipeline, "compile": device != "cpu"}
    changes = tiered("device", "host", "disk", train=train, model={"dropout": 0.2})
    make = partial(trainer_on, device, click_config(spread_file, **changes))
    states = []
    for rescores in (False, True):
        trainer = make()
        list(trainer.train(10))
        if rescores:
            assert trainer.rescore().samples.sum(axis=1).tolist() == [7] * 4
        list(trainer.train(20))
        states.append(state_of(trainer))
    torch.testing.assert_close(*states, atol=0 if device == "cpu" else 1e-5, rtol=0)
