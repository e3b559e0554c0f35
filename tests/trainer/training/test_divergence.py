"""What the workers measure for the verdict on divergence, and what a snapshot refuses to write."""

import math
from functools import partial

import numpy as np
import pytest
import torch

from tests.support.runs import ALONE, committed, plan_for, run, save, saves_in, state_of
from tests.support.samples import click_config, click_tree, load_splits, tiered
from trainer.checkpoint.writer import is_finite
from trainer.config import Config
from trainer.core.errors import DivergedError
from trainer.monitoring.divergence import DIVERGED_BLOCKS, DivergenceWatch, StepLosses
from trainer.runtime.comm import Communicator
from trainer.tasks.binary import BinaryHead
from trainer.tasks.head import Scored
from trainer.tasks.task import Task
from trainer.training.trainer import Trainer

BATCH = 100
DEVICES = ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)]


def losses_of(logits, labels, weights=None, label_weights=(1,), batch=BATCH):
    """`logits` and `labels` are [steps, BATCH], or [steps, BATCH, labels]. `batch` cuts anew."""
    shape = (-1, len(label_weights))
    scored = Scored(np.float32(logits).reshape(shape), labels.reshape(shape), weights, None)
    count = len(label_weights)
    task = Task(("label", "liked")[:count], (BinaryHead(),) * count, tuple(label_weights))
    return StepLosses.of(scored, [batch] * (len(scored.logits) // batch), task)


def ordinary(steps, mean=-1):
    """Return the logits of a calibrated model, and its labels."""
    rng = np.random.default_rng(0)
    logits = rng.normal(mean, 1.5, size=(steps, BATCH))
    return logits, rng.random((steps, BATCH)) < 1 / (1 + np.exp(-logits))


def watch_after(losses, gains=()):
    watch = DivergenceWatch(gains)
    watch.observe(len(losses.weights), losses, None)
    return watch


def spikes_at_the_end(losses):
    return watch_after(losses).is_spiking


def test_batches_without_a_positive_do_not_hide_a_model_that_misses_every_positive():
    logits, labels = ordinary(2 * DIVERGED_BLOCKS)
    labels[:] = False
    labels[9::10, 0] = True
    with pytest.raises(DivergedError, match=f"at step 1, .* by step {DIVERGED_BLOCKS + 3}\\."):
        watch_after(losses_of(logits - 500, labels))


@pytest.mark.parametrize("batch", [1, 4, BATCH])
def test_rare_positives_that_the_model_misses_by_far_are_no_spike(batch):
    logits, labels = ordinary(50, mean=-40)
    labels[9::10, 0] = True
    watch = watch_after(losses_of(logits, labels, batch=batch))
    assert not watch.awaits_validation
    assert watch.accepts(losses_of(logits[-6:], labels[-6:], batch=batch))


def test_huge_logits_that_separate_the_classes_are_no_spike():
    logits, _ = ordinary(50)
    assert not spikes_at_the_end(losses_of(1e4 * logits, logits > 0))


@pytest.mark.parametrize("batch", [1, 4, BATCH])
@pytest.mark.parametrize("weight", [1e-9, 1, 1e9])
def test_a_spike_is_seen_and_passes_at_any_batch_size_and_scale_of_weights(batch, weight):
    logits, labels = ordinary(60)
    logits[20:30] *= -10

    def spikes_after(steps):
        weights = np.full(steps * BATCH, weight)
        return spikes_at_the_end(losses_of(logits[:steps], labels[:steps], weights, batch=batch))

    assert [spikes_after(steps) for steps in (20, 30, 60)] == [False, True, False]


def test_a_spike_a_little_short_of_divergence_passes():
    logits, labels = ordinary(2 * DIVERGED_BLOCKS)
    logits[: DIVERGED_BLOCKS - 10] *= 1e6
    assert not spikes_at_the_end(losses_of(logits, labels))


def test_the_base_rates_loss_is_a_recovery_only_for_a_model_that_was_no_better():
    logits, labels = ordinary(100)
    gains = watch_after(losses_of(logits, labels)).gains
    logits = np.random.default_rng(1).normal(-0.7, 0.01, logits.shape)
    logits[:10] *= 1e6
    assert not watch_after(losses_of(logits, labels)).is_spiking
    assert watch_after(losses_of(logits, labels), gains).is_spiking


def test_a_spike_has_not_passed_while_some_rows_keep_huge_logits():
    logits, labels = ordinary(100)
    logits[:10] *= 1e6
    logits[:, :10] = np.where(labels[:, :10], 1e6, -1e6)
    assert spikes_at_the_end(losses_of(logits, labels))


@pytest.mark.parametrize(("wild_steps", "is_accepted"), [(6, True), (30, False)])
def test_rescoring_overrules_only_a_spike_that_has_just_begun(wild_steps, is_accepted):
    logits, labels = ordinary(100)
    rescored = losses_of(logits[-6:], labels[-6:])
    logits[-wild_steps:] *= 1e6
    watch = watch_after(losses_of(logits, labels))
    assert watch.is_spiking
    assert watch.accepts(rescored) == is_accepted


def test_a_validation_counts_only_from_a_spike_until_one_is_sound():
    logits, labels = ordinary(100)
    rescored = losses_of(logits[-6:], labels[-6:])
    logits[:10] *= 1e6
    watch = watch_after(losses_of(logits, labels))
    verdicts = []
    for log_loss in (19, 0.5, 19):
        watch.validated(log_loss)
        verdicts.append(watch.accepts(rescored))
    assert verdicts == [False, True, True]


def test_one_outlier_in_every_batch_is_no_spike():
    logits, labels = ordinary(300)
    logits[:, 0] = 1e4
    labels[:, 0] = False
    assert not spikes_at_the_end(losses_of(logits, labels))


def test_samples_and_labels_of_weight_zero_do_not_count():
    logits, labels = ordinary(300)
    both = np.stack([logits, 1e9 * logits], -1), np.stack([labels, labels], -1)
    assert spikes_at_the_end(losses_of(*both, label_weights=(1, 1)))
    assert not spikes_at_the_end(losses_of(*both, label_weights=(1, 0)))
    logits[:, ::2] *= 1e9
    assert not spikes_at_the_end(losses_of(logits, labels, np.arange(logits.size) % 2))


def test_a_bad_batch_among_rows_that_always_had_one_score_is_no_collapse():
    logits, labels = ordinary(300)
    logits[:] = -1
    logits[10] = 1e9
    assert not spikes_at_the_end(losses_of(logits, labels))


def test_the_losses_do_not_depend_on_the_number_of_workers(ranks, clicks_file):
    config = click_config(clicks_file)
    (alone,), (shared,) = (run(ranks, workers, config, 9).training for workers in (1, 3))
    assert alone.step_losses.weights.tolist() == shared.step_losses.weights.tolist() == [61] * 9
    assert np.array_equal(alone.step_losses.positives, shared.step_losses.positives)
    assert alone.step_losses.losses == pytest.approx(shared.step_losses.losses, rel=1e-4)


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
    return Trainer(
        config, plan_for(config, 1, device.type), load_splits(config), Communicator(device)
    )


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
            assert trainer.rescore().weights.tolist() == [7] * 10
        list(trainer.train(20))
        states.append(state_of(trainer))
    torch.testing.assert_close(*states, atol=0 if device == "cpu" else 1e-5, rtol=0)
