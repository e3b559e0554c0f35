"""A user's own model."""

import re

import pytest

from tests.support.runs import (
    ALONE,
    assert_matches_plain,
    assert_resumes_exactly,
    plan_for,
    run,
)
from tests.support.samples import MIXED, SEQUENCE, click_config, load_splits, sharded
from trainer.checkpoint import compatibility
from trainer.core.errors import UserError
from trainer.models.build import build_model
from trainer.models.sizes import model_sizes
from trainer.models.trial import check_own_model
from trainer.training.trainer import Trainer

MODULE = "tests.support.own_models"


def own(path, name, options=(), **changes):
    name = name if "." in name else f"{MODULE}:{name}"
    model = {"name": name, "bottom": None, "top": None, **dict(options)}
    return click_config(path, model=model, features=SEQUENCE, **changes)


@pytest.mark.parametrize(("name", "on_gpu"), [("Untidy", 1e-5), ("Recurrent", 1e-3)])
def test_weights_of_any_kind_train_as_in_plain_torch(one_or_two, clicks_file, name, on_gpu):
    """cuDNN's backward pass computes in TF32."""
    config = own(clicks_file, name, tables=sharded(*MIXED))
    check_own_model(config.model_spec)
    outcome = assert_resumes_exactly(*one_or_two, config, 7, 20)
    tolerance = 1e-5 if one_or_two[0].device == "cpu" else on_gpu
    assert_matches_plain(outcome, config, 20, tolerance=tolerance)


def test_all_workers_start_from_the_first_ones_weights(ranks, clicks_file):
    config = own(clicks_file, "Unseeded")
    case = config, plan_for(config, 2), load_splits(config)
    first, second = ranks.run(2, lambda comm: Trainer(*case, comm).dense.model.head.bias.item())
    assert first == second


def test_all_workers_evaluate_with_the_batch_statistics_that_are_saved(one_or_two, clicks_file):
    config = own(clicks_file, "Normalised", train={"compile": True})
    outcome = assert_resumes_exactly(*one_or_two, config, 7, 20, scored=True)
    assert outcome.tensors()["model/norm.num_batches_tracked"] == 20
    restored = Trainer(
        config, plan_for(config, 1), load_splits(config), ALONE, start=outcome.start()
    )
    assert restored.evaluate("valid").totals.loss == pytest.approx(outcome.valid.totals.loss)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "why"),
    [
        ("Untidy", None),
        ("Branching", "branching"),
        ("Waiting", "synchroniz"),
        ("Counting", "recompile"),
        ("Averaging", "replaces a buffer"),
    ],
)
def test_a_model_that_cannot_be_captured_runs_eagerly_and_says_why(
    gpu_ranks, clicks_file, name, why
):
    config = own(clicks_file, name, train={"compile": True})
    case = config, plan_for(config, 1, "cuda"), load_splits(config)
    (warning,) = gpu_ranks.run(1, lambda comm: Trainer(*case, comm).dense.warning)
    assert re.search(f"{name} cannot be compiled.*{why}", warning) if why else warning is None
    assert_matches_plain(run(gpu_ranks, 1, config, 20), config, 20)


def test_arguments_get_the_type_of_their_annotation_or_else_what_they_look_like():
    given = {"widths": ["8", "4"], "code": "1.10", "name_of": "7", "rate": "1e-3"}
    others = {"flag": "True", "count": "2_000", "id": "007", "nested": {"a": ["0", "x"]}}
    guessed = {"flag": True, "count": 2000, "id": "007", "nested": {"a": [0, "x"]}}
    model = build_model(own("unused", "Options", given | others).model_spec)
    assert model.given == ([8, 4], "1.10", "7", 0.001, guessed)

    given = {"a": {"x": "false"}, "b": "64", "c": ["1"], "d": "2", "e": "0.5", "f": ["1.0", "x"]}
    model = build_model(own("unused", "Annotated", given).model_spec)
    assert model.given == ({"x": False}, 64, (1,), 2, 0.5, ["1.0", "x"])


def test_a_module_that_is_hidden_or_exits_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "json").mkdir()
    (tmp_path / "json" / "ranker.py").touch()
    (tmp_path / "script.py").write_text("raise SystemExit(2)")
    for name, message in (("json.ranker:A", "is hidden by"), ("script:A", "cannot be imported")):
        with pytest.raises(UserError, match=f"{name} {message}"):
            check_own_model(click_config("unused", model={"name": name}).model_spec)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("no.such.module:Model", {}, "cannot be imported.*No module named 'no'"),
        (f"{MODULE}.Linear", {}, "Write it as package.module:Class"),
        ("models/ranker.py:Ranker", {}, "Write it as package.module:Class"),
        ("Linaer", {}, "has no nn.Module 'Linaer'. Did you mean 'Linear'"),
        ("Linear", {"output": "1"}, "model.output is not an argument of.*Did you mean 'outputs'"),
        ("Linear", {"outputs": "one"}, "model.outputs: .* should be a valid integer"),
        ("Options", {}, "model.widths is missing"),
        ("Shapeless", {}, "cannot be built. TypeError"),
        ("Linear", {"outputs": "2"}, r"returned shape \[3, 2\].*shape \[3, 1\]"),
        ("Transposed", {}, r"returned shape \[1, 3\]"),
        ("Paired", {}, "returned <class 'tuple'>"),
        ("PairedInEvaluation", {}, "returned <class 'tuple'>"),
        ("Dividing", {}, "not finite on .* empty bags and histories"),
        ("Detached", {}, "no gradient"),
        ("Double", {}, "has scale in its state"),
        ("Mistyped", {}, r"KeyError: 'histroy' \(at .*own_models.py, line \d+\)"),
    ],
)
def test_a_mistake_in_a_users_model_names_the_class(name, options, message):
    with pytest.raises(UserError, match=message) as error:
        check_own_model(own("unused", name, options).model_spec)
    assert name in str(error.value)


def test_the_planner_sizes_a_model_that_looks_at_its_values():
    config = own("unused", "Branching")
    (weights, small), (_, large) = (
        model_sizes(config.model_spec, 10),
        model_sizes(config.model_spec, 1010),
    )
    assert (weights, large - small) == (48, 47 * 1000)


def test_a_resume_notes_other_arguments_and_refuses_other_weights(ranks, clicks_file):
    start = run(ranks, 1, own(clicks_file, "Options", {"widths": ["1"]}), 1).start()
    changed = own(clicks_file, "Options", {"widths": ["1"], "rate": "2"})
    compatibility.check_config(changed, start)
    assert compatibility.notes(changed, start) == [
        'model.rate: the checkpoint has null; the config has "2"'
    ]

    other = own(clicks_file, "Untidy")
    with pytest.raises(UserError, match=r"model\.name: the checkpoint has"):
        compatibility.check_config(other, start)
    with pytest.raises(UserError, match="For frozen, the checkpoint has none"):
        Trainer(other, plan_for(other, 1), load_splits(other), ALONE, start=start)
