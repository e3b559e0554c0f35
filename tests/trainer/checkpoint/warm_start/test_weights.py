"""The dense model's weights and their optimizer state stay with their inputs and labels."""

from functools import cache

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from tests.support.plain import Plain
from tests.support.runs import run
from tests.support.samples import (
    RANKERS,
    SEQUENCE,
    click_config,
    clicks,
    load_splits,
    merged,
    sharded,
)
from tests.support.warm import assert_same_scores, changed, plain_at, reversed_inputs
from trainer.checkpoint.warm_start.report import describe_warm_start
from trainer.checkpoint.whole_tensors import read_dense, read_table
from trainer.config import Config
from trainer.models.build import build_model

EPOCH = 3  # steps
SMALL = {
    "dcn_v2": {"cross_rank": 4},
    "din": {"attention": [6]},
    "transformer": {"width": 8, "layers": 1},
    "hstu": {"layers": 1, "dropout": 0},  # a warm start counts its steps anew, and so its masks
    "mmoe": {"experts": 3, "expert": [12]},
}
BASE = {
    "data": {
        "label": ["label", "liked"],
        "dense": ["price", "taste"],
        "vectors": {"taste": 3},
        "shuffle": False,
    },
    "features": SEQUENCE | {"tags": SEQUENCE["history"], "topic": {"table": "tag"}},
    "train": {"epochs": 10},
    # With a smaller eps, Adam would blow up the rounding errors of gradients that are nearly 0.
    "optimizer": {"dense": {"name": "adam", "lr": 0.02, "eps": 1e-4}},
}
CITY = {"tables": {"city": {"rows": 20, "dim": 6}}, "features": {"city": {"table": "city"}}}
MORE = merged(CITY, {"data": {"dense": ["importance", "price", "taste"]}})


@pytest.fixture(scope="module")
def saved(ranks, tmp_path_factory):
    """Gives the config and the outcome of a model's first steps, with keys of `data` or `model`."""
    rng = np.random.default_rng(0)
    rows = clicks(150)
    more = {
        "taste": [None if n % 9 == 0 else rng.normal(size=3).tolist() for n in range(150)],
        "topic": rng.integers(30, size=150),
        "city": rng.integers(9, size=150),
        "bought": rng.integers(2, size=150),
    }
    for name, values in more.items():
        rows = rows.append_column(name, [values])
    path = tmp_path_factory.mktemp("warm") / "clicks.parquet"
    pq.write_table(rows, path)

    @cache
    def trained(name, steps=EPOCH, **keys):
        model = {"name": name} | SMALL.get(name, {})
        config = click_config(path, **BASE, model=model)
        for key, value in keys.items():
            section = "model" if key in ("bottom", "top") else "data"
            config = changed(config, **{section: {key: value}})
        return config, run(ranks, 1, config, steps)

    return trained


def warm(ranks, config, source, steps=0, workers=1):
    return run(ranks, workers, config, steps, start=source.start(resumes=False))


@pytest.mark.parametrize(
    ("name", "keys"), [*((name, {}) for name in RANKERS), ("dlrm", {"bottom": ()})]
)
def test_a_reordered_model_trains_on_as_the_plain_one_in_the_old_order(ranks, saved, name, keys):
    config, source = saved(name, **keys)
    reordered = changed(reversed_inputs(config), tables=sharded("row_wise", "table_wise"))
    outcome = warm(ranks, reordered, source, EPOCH, workers=2)
    assert_same_scores(outcome.checkpoint, Plain(config, load_splits(config)).train(2 * EPOCH))


@pytest.mark.parametrize(
    ("name", "keys"),
    [
        ("dcn_v2", {}),
        ("dcn_v2", {"bottom": ()}),
        ("dcn_v2", {"top": ()}),
        ("dlrm", {}),
        ("din", {}),
        ("mmoe", {}),
        ("transformer", {}),
    ],
)
def test_added_inputs_change_no_score_until_training_moves_them(ranks, saved, name, keys):
    config, source = saved(name, **keys)
    larger = reversed_inputs(changed(config, **MORE))  # the new feature comes first
    untrained = warm(ranks, larger, source).checkpoint
    assert_same_scores(untrained, plain_at(source.checkpoint))

    trained = plain_at(warm(ranks, larger, source, EPOCH).checkpoint)
    assert not torch.equal(trained.tables["city"], read_table(untrained, "city")["weights"])
    dense, bags, *_ = next(trained.batches("valid"))
    trained.logits(dense.requires_grad_(), bags).sum().backward()
    importance = larger.data.dense_width - len(larger.data.dense) - 1
    assert dense.grad[:, importance].any()


@pytest.mark.parametrize("name", ["dcn_v2", "din", "mmoe"])
def test_the_first_dense_column_changes_no_score_and_is_trained(ranks, saved, name):
    config, source = saved(name, dense=())
    larger = changed(config, data={"dense": ["price"]})
    untrained = warm(ranks, larger, source).checkpoint
    assert_same_scores(untrained, plain_at(source.checkpoint))
    trained = warm(ranks, larger, source, EPOCH).checkpoint
    assert not torch.equal(*(read_dense(x)["model/bottom.0.weight"] for x in (untrained, trained)))


def test_a_new_table_of_zeros_changes_no_score_and_is_trained(ranks, saved):
    config, source = saved("dcn_v2")
    larger = changed(changed(config, **CITY), tables={"city": {"init_scale": 0}})
    assert_same_scores(warm(ranks, larger, source).checkpoint, plain_at(source.checkpoint))
    assert warm(ranks, larger, source, 1).tensors()["city/weights"].any()


@pytest.mark.parametrize("name", RANKERS)
def test_dropped_inputs_score_as_if_they_were_zero(ranks, saved, name):
    config, source = saved(name)
    smaller = changed(
        config, tables={"flag": None}, features={"flag": None}, data={"dense": ["taste"]}
    )
    expected = plain_at(source.checkpoint)
    expected.tables["flag"] = torch.zeros_like(expected.tables["flag"])
    expected.model.register_forward_pre_hook(without_price)
    assert_same_scores(warm(ranks, smaller, source).checkpoint, expected)


def without_price(model, arguments):
    arguments[0].dense[:, [0, 4]] = 0  # its value and its flag


@pytest.mark.parametrize("name", ["dcn_v2", "deepfm", "mmoe"])
def test_a_label_keeps_its_head_as_others_come_and_go(ranks, saved, name):
    config, source = saved(name, label="liked")
    several = changed(config, data={"label": ["bought", "liked", "label"]})
    grown = warm(ranks, several, source)
    assert_same_scores(grown.checkpoint, plain_at(source.checkpoint))
    # Back to the one label, every weight and all its state are as they were.
    back = warm(ranks, config, grown)
    torch.testing.assert_close(back.tensors(), source.tensors(), atol=0, rtol=0)


def test_a_lone_label_keeps_its_head_under_another_name(ranks, saved):
    config, source = saved("mmoe", label="liked")
    renamed = changed(config, data={"label": "bought"})
    torch.testing.assert_close(warm(ranks, renamed, source).tensors(), source.tensors())


def test_a_label_whose_expression_has_changed_gets_a_fresh_head(saved):
    config, source = saved("dcn_v2")
    flipped = changed(config, data={"derive": {"liked": "1 - liked"}})
    lines = describe_warm_start(flipped, source.start(resumes=False))
    assert "  Labels: kept label; fresh liked (it was derived otherwise)." in lines
    assert any("extended top.head" in line for line in lines)


def test_a_longer_history_keeps_the_weights_of_its_latest_positions(ranks, saved):
    config, source = saved("transformer")
    longer = changed(config, features={"history": {"max_length": 6}})
    ages = warm(ranks, longer, source).tensors()["model/summaries.0.ages"]
    assert torch.equal(ages[:4], source.tensors()["model/summaries.0.ages"])
    assert torch.equal(ages[4:], build_model(longer.model_spec).summaries[0].ages[4:])


def test_a_layer_that_no_longer_fits_starts_fresh_with_its_bias_and_state(ranks, saved):
    config, source = saved("dcn_v2")
    wider = changed(config, model={"top": [20]})
    before = source.tensors()
    after = warm(ranks, wider, source).tensors()
    for name, initial in build_model(wider.model_spec).state_dict().items():
        is_fresh = name.startswith("top.")
        assert torch.equal(after[f"model/{name}"], initial if is_fresh else before[f"model/{name}"])
        assert after[f"optimizer/{name}/exp_avg"].any() != is_fresh


def test_adam_keeps_its_corrected_moments_and_does_not_hurl_fresh_weights(ranks, saved):
    config, source = saved("dcn_v2", steps=30)
    larger = changed(config, data={"label": ["label", "liked", "bought"]})
    before = source.tensors()
    after = warm(ranks, larger, source).tensors()
    for kind, beta in (("exp_avg", 0.9), ("exp_avg_sq", 0.999)):
        old, new = (
            x[f"optimizer/bottom.0.weight/{kind}"]
            / (1 - beta ** float(x["optimizer/bottom.0.weight/step"]))
            for x in (before, after)
        )
        torch.testing.assert_close(new, old, atol=0, rtol=1e-5)

    # At a tiny rate, with a whole epoch in each batch, the gradient is the same in every step.
    steady = changed(
        larger,
        train={"batch_size": 150, "epochs": 20},
        optimizer={"dense": {"lr": 1e-5, "eps": 1e-8}, "sparse": {"lr": 1e-9}},
    )
    moved = warm(ranks, steady, source, 20).tensors()["model/top.head.bias"]
    rates = float((moved - after["model/top.head.bias"])[2].abs()) / (20 * 1e-5)
    assert 0.9 < rates < 1.13

    unchanged = warm(ranks, reversed_inputs(config), source).tensors()
    assert unchanged["optimizer/bottom.0.weight/step"] == 30


def test_changes_under_kept_weights_are_noted(saved):
    config, source = saved("dcn_v2")
    other = changed(
        config,
        tables={"user": {"init_scale": 0}},
        features={"flag": {"pooling": "sum"}, "city": {"table": "user"}},
    )
    lines = describe_warm_start(other, source.start(resumes=False))
    noted = [line.split()[1] for line in lines if line.startswith("Note: ")]
    assert noted == ["tables.user.init_scale", "features.flag.pooling", "features.city"]


def test_a_users_model_goes_by_name_and_shape(ranks, clicks_file):
    config = click_config(clicks_file, optimizer=BASE["optimizer"])
    tree = config.model_dump(mode="json") | {"model": {"name": "tests.support.own_models:Untidy"}}
    config = Config.model_validate(tree)
    source = run(ranks, 1, config, 2)
    torch.testing.assert_close(warm(ranks, config, source).tensors(), source.tensors())

    smaller = changed(config, features={"history": None}, run={"seed": 1})
    after = warm(ranks, smaller, source, workers=2).tensors()
    for name, initial in build_model(smaller.model_spec).state_dict().items():
        expected = source.tensors()[f"model/{name}"] if name.startswith("unused.") else initial
        assert torch.equal(after[f"model/{name}"], expected)

    start = source.start(resumes=False)
    assert "by name and shape alone" in describe_warm_start(reversed_inputs(config), start)[-1]
    assert not any(line.startswith("Note") for line in describe_warm_start(config, start))
