"""Which changes to the config a resume takes."""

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
    ("key", "value", "expected"),
    [
        ("train.early_stopping.patience", 2, "free"),
        ("data.group", "flag", "free"),
        ("train.epochs", 2, "noted"),
        ("train.exchange", "bf16", "noted"),
        ("model.dropout", 0.1, "noted"),
        ("data.label_weights.liked", 2, "noted"),
        ("optimizer.dense.schedule.warmup_steps", 2, "noted"),
        ("data.sample_weight", "importance", "refused"),
        ("features.tags.weights", "strength", "refused"),
        ("tables.item.precision", "fp16", "refused"),
        ("data.label", ["liked", "label"], "refused"),
        ("tables.user.rows", 202, "refused"),
        ("data.dense", ["price", "importance"], "refused"),
        ("features.tags.pooling", "mean", "refused"),
        ("features.tags.max_length", 3, "refused"),
        ("features.history.max_length", 3, "refused"),
        ("model.layers", 3, "refused"),
        ("model.name", "deepfm", "refused"),
    ],
)
def test_each_config_change_is_refused_noted_or_allowed_as_documented(saved, key, value, expected):
    for part in reversed(key.split(".")):
        value = {part: value}
    config = click_config("unused", **merged(BASE, value))
    assert verdict(config, saved.start(), key) == expected
