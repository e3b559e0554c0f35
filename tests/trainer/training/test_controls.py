"""Labels, weights, schedules, regularisers and narrow types, against the plain model."""

from itertools import islice

import pyarrow.parquet as pq
import pytest
import torch
from sklearn.metrics import log_loss, roc_auc_score

from tests.support.plain import Plain
from tests.support.runs import (
    ALONE,
    assert_identical,
    assert_matches_plain,
    assert_resumes_exactly,
    plan_for,
    run,
)
from tests.support.samples import (
    MIXED,
    PIPELINES,
    SEQUENCE,
    SMOOTH,
    click_config,
    load_splits,
    merged,
    sharded,
    tiered,
)
from trainer.core.errors import UserError
from trainer.core.sections.optimizer import DenseOptimizerConfig
from trainer.training.trainer import Trainer

SCHEDULE = {"warmup_steps": 4, "hold_steps": 2, "decay": "cosine", "final_share": 0.1}
FP16 = {name: {"precision": "fp16"} for name in ("item", "tag", "flag")}


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ({}, [8, 8, 8, 8, 8, 8]),
        ({"warmup_steps": 4}, [2, 4, 6, 8, 8, 8]),
        ({"warmup_steps": 2, "decay": "linear"}, [4, 8, 8, 6, 4, 2]),
        ({"hold_steps": 1, "decay": "linear", "decay_steps": 2}, [8, 8, 4, 0, 0, 0]),
        ({"decay": "cosine", "decay_steps": 3, "final_share": 0.5}, [8, 7, 5, 4, 4, 4]),
    ],
)
def test_a_schedule_gives_these_rates_from_any_step(schedule, rates):
    optimizer = DenseOptimizerConfig(lr=8, schedule=schedule)
    for done in (0, 3):
        assert list(islice(optimizer.rates(done, 6), 6 - done)) == pytest.approx(rates[done:])


@pytest.mark.parametrize("pipeline", ["sync", "delayed"])
def test_each_update_takes_its_own_steps_rate(one_or_two, spread_file, few_clicks, pipeline):
    """`max_steps` is no part of the schedule, and a cache that grows keeps to it."""
    optimizer = {
        "sparse": {"lr": 5, "schedule": SCHEDULE | {"decay_steps": 9}},
        "dense": {"schedule": {"warmup_steps": 3, "decay": "linear"}},
    }
    train = PIPELINES[pipeline] | {"max_steps": 20}
    changes = tiered("device", "host", "device", "device", train=train, optimizer=optimizer)
    changes["tables"]["tag"]["sharding"] = "data_parallel"
    config = click_config(spread_file, data={"valid": few_clicks}, **changes)
    assert_matches_plain(assert_resumes_exactly(*one_or_two, config, 7, 20), config, 7, 20)


@pytest.mark.parametrize("name", ["sgd", "adagrad", "adam", "adamw"])
def test_clipping_and_weight_decay_match_torchs_own(one_or_two, clicks_file, name):
    dense = {"name": name, "lr": 0.01, "eps": 1e-3, "weight_decay": 0.1, "clip_norm": 0.05}
    config = click_config(clicks_file, optimizer={"dense": dense})
    assert_matches_plain(run(*one_or_two, config, 10), config, 10)


def test_labels_and_samples_count_by_their_weights(one_or_two, clicks_file):
    data = {"label": ["label", "liked"], "label_weights": {"liked": 0.25}, "group": "flag"}
    data |= {"sample_weight": "importance", "shuffle": False}
    config = click_config(clicks_file, data=data, tables=sharded(*MIXED))
    outcome = assert_resumes_exactly(*one_or_two, config, 7, 20, scored=True)
    logits, labels = assert_matches_plain(outcome, config, 20).score("valid")

    table, metrics = pq.read_table(clicks_file), outcome.valid.metrics(config.data.label)
    weights, groups = table["importance"].to_numpy(), table["flag"].to_numpy()
    for n, (name, found) in enumerate(metrics.pop("labels").items()):
        assert labels[:, n].tolist() == table[name].to_pylist()

        def score(metric, at=..., n=n):
            return metric(labels[at, n], logits[at, n].sigmoid(), sample_weight=weights[at])

        aucs = [score(roc_auc_score, groups == g) * weights[groups == g].sum() for g in (0, 1)]
        assert found["auc"] == pytest.approx(score(roc_auc_score), abs=1e-4)
        assert found["gauc"] == pytest.approx(sum(aucs) / weights.sum(), abs=1e-4)
        assert found["logloss"] == pytest.approx(score(log_loss), abs=1e-5)
        assert found["rows"] == 1001
        assert (found == metrics) == (n == 0)


def test_dropout_acts_only_in_training_and_resumes_exactly(one_or_two, clicks_file):
    config = click_config(clicks_file, model={"dropout": 0.5})
    outcome = assert_resumes_exactly(*one_or_two, config, 7, 20, scored=True)
    without = Plain(click_config(clicks_file), splits := load_splits(config)).train(20)
    assert not torch.allclose(outcome.tensors()["user/weights"], without.tables["user"], atol=1e-3)

    restored = Trainer(config, plan_for(config, 1), splits, ALONE, start=outcome.start())
    assert restored.evaluate("valid").totals.loss == pytest.approx(outcome.valid.totals.loss)


@pytest.mark.parametrize("optimizer", ["sgd", "adagrad", "rowwise_adagrad"])
def test_fp16_tables_match_a_plain_model_that_rounds_its_rows(
    one_or_two, spread_file, few_clicks, optimizer
):
    def configured(*tiers):
        sparse = {"name": optimizer, "lr": 0.5 if optimizer == "sgd" else 0.05, "eps": 1e-4}
        changes = tiered(*tiers, sharding=["row_wise"], optimizer={"sparse": sparse}, model=SMOOTH)
        changes = merged(changes, {"tables": FP16, "data": {"valid": few_clicks}})
        changes["tables"]["flag"] |= {"sharding": "data_parallel", "storage": "device"}
        changes["storage"] |= {"preallocate": optimizer == "adagrad"}
        return click_config(spread_file, features=SEQUENCE, **changes)

    config = configured("device", "disk", "host")
    outcome = assert_resumes_exactly(*one_or_two, config, 7, 20)
    tensors, plain = outcome.tensors(), Plain(config, load_splits(config)).train(20)
    initial = Plain(config, None)
    assert tensors["user/weights"].dtype == torch.float32
    for name in FP16:
        assert tensors[f"{name}/weights"].dtype == torch.float16
        # Up to four of fp16's last bits: a gradient's own last bit can decide which way a row is
        # rounded, and FBGEMM's Adagrad on a CPU rounds the step too.
        assert (tensors[f"{name}/weights"] - plain.tables[name]).abs().max() <= 2**-10
        assert (tensors[f"{name}/weights"] - initial.tables[name]).abs().max() > 2**-7
    if one_or_two[0].device == "cpu":
        assert_identical(outcome, run(*one_or_two, configured("device"), 20))


def test_a_warm_start_may_halve_a_table(ranks, clicks_file):
    whole, halved = click_config(clicks_file), click_config(clicks_file, tables=FP16)
    trained = run(ranks, 1, whole, 3)
    start = trained.start(resumes=False)
    trainer = Trainer(halved, plan_for(halved, 1), load_splits(halved), ALONE, start=start)
    (rows,) = (x["weights"] for shard, x in trainer.tables.tensors() if shard.table == "item")
    assert torch.equal(rows, trained.tensors()["item/weights"].half())


@pytest.mark.gpu
def test_stochastic_rounding_keeps_steps_that_are_too_small_for_fp16(gpu_ranks, clicks_file):
    def moved(stochastic):
        sparse = {"lr": 1e-3, "stochastic_rounding": stochastic}
        config = click_config(clicks_file, tables=FP16, optimizer={"sparse": sparse})
        before = Plain(config, None).tables["item"]
        after = run(gpu_ranks, 1, config, 17).tensors()["item/weights"]
        return int((after != before)[before.abs() > 0.125].sum())

    assert moved(True) > moved(False) == 0


def test_stochastic_rounding_is_refused_on_a_cpu():
    optimizer = {"sparse": {"stochastic_rounding": True}}
    with pytest.raises(UserError, match="only on a GPU"):
        plan_for(click_config("unused", tables=FP16, optimizer=optimizer), 1)


@pytest.mark.parametrize("fixture", ["ranks", pytest.param("gpu_ranks", marks=pytest.mark.gpu)])
def test_an_exchange_in_bf16_learns_nearly_the_same(request, clicks_file, fixture):
    changes = {"tables": sharded(*MIXED[::-1]), "features": SEQUENCE, "model": SMOOTH}
    changes["tables"]["item"]["sharding"] = "row_wise"
    config = click_config(clicks_file, train={"exchange": "bf16"}, **changes)
    outcome = run(request.getfixturevalue(fixture), 2, config, 20)
    plain = Plain(config, load_splits(config)).train(20)
    for name in ("user", "item"):
        assert 1e-6 < (outcome.tensors()[f"{name}/weights"] - plain.tables[name]).abs().max() < 2e-3
