"""Which changes to the config a resume and a warm start take."""

import pytest

from tests.support.runs import run
from tests.support.samples import SEQUENCE, click_config, merged
from trainer.checkpoint import compatibility
from trainer.core.errors import UserError

BASE = {
    "data": {"label": ["label", "liked"], "group": "user"},
    "model": {"name": "transformer"},
    "features": SEQUENCE,
    "optimizer": {"dense": {"schedule": {"decay": "linear"}}},
}


@pytest.fixture(scope="module")
def saved(ranks, clicks_file):
    return run(ranks, 1, click_config(clicks_file, **BASE), 1)


def verdict(config, start, key):
    try:
        compatibility.check_config(config, start)
    except UserError as error:
        assert f"  {key}: the checkpoint has" in str(error)
        return "refused"
    return (
        "noted"
        if any(note.startswith(key) for note in compatibility.notes(config, start))
        else "free"
    )


@pytest.mark.parametrize(
    ("key", "value", "on_resuming", "on_a_warm_start"),
    [
        ("train.early_stopping.patience", 2, "free", "free"),
        ("data.group", "flag", "free", "free"),
        ("train.epochs", 2, "noted", "free"),
        ("train.exchange", "bf16", "noted", "free"),
        ("model.dropout", 0.1, "noted", "free"),
        ("data.label_weights.liked", 2, "noted", "free"),
        ("optimizer.dense.schedule.warmup_steps", 2, "noted", "free"),
        ("data.sample_weight", "importance", "refused", "free"),
        ("features.tags.weights", "strength", "refused", "free"),
        ("tables.item.precision", "fp16", "refused", "free"),
        ("data.label", ["liked", "label"], "refused", "refused"),
        ("features.tags.max_length", 3, "refused", "free"),
        ("features.history.max_length", 3, "refused", "refused"),
        ("model.layers", 3, "refused", "refused"),
        ("model.name", "deepfm", "refused", "refused"),
    ],
)
def test_each_config_change_is_refused_noted_or_allowed_as_documented(
    saved, key, value, on_resuming, on_a_warm_start
):
    for part in reversed(key.split(".")):
        value = {part: value}
    config = click_config("unused", **merged(BASE, value))
    assert verdict(config, saved.start(), key) == on_resuming
    assert verdict(config, saved.start(resumes=False), key) == on_a_warm_start
