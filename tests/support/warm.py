"""Changes a config between two runs, and scores what a checkpoint holds with the plain model."""

import torch

from tests.support.plain import Plain
from tests.support.samples import load_splits, merged
from trainer.checkpoint.whole_tensors import read_dense, read_manifest, read_table
from trainer.config import Config


def changed(config, **changes):
    """Lay changes over a config. A table or feature that is set to None is removed."""
    return Config.model_validate(merged(config.model_dump(mode="json"), changes))


def reversed_inputs(config):
    """The same run, with its tables, features, dense columns and labels in the opposite order."""
    tree = config.model_dump(mode="json")
    for section in ("tables", "features"):
        tree[section] = dict(reversed(tree[section].items()))
    tree["data"] |= {"dense": config.data.dense[::-1], "label": config.data.label[::-1]}
    return Config.model_validate(tree)


def plain_at(checkpoint):
    """Return the plain model with a checkpoint's weights, rows' state and scaling."""
    manifest = read_manifest(checkpoint)
    config = Config.model_validate(manifest.config)
    plain = Plain(config, load_splits(config, scaling=manifest.scaling))
    dense = read_dense(checkpoint)
    plain.model.load_state_dict({name: dense[f"model/{name}"] for name in plain.model.state_dict()})
    for name in config.tables:
        plain.states[name] = read_table(checkpoint, name)
        plain.tables[name] = plain.states[name].pop("weights").float().requires_grad_()
    return plain


def logits_by_label(plain):
    logits, _ = plain.score("valid")
    return dict(zip(plain.config.data.label, logits.view(len(logits), -1).T, strict=True))


def assert_same_scores(checkpoint, expected, tolerance=1e-5):
    """`expected` is a plain model. The labels that both have are compared."""
    ours = logits_by_label(plain_at(checkpoint))
    theirs = logits_by_label(expected)
    shared = ours.keys() & theirs.keys()
    assert shared
    for label in shared:
        assert theirs[label].std() > 100 * tolerance  # or any model would pass
        torch.testing.assert_close(ours[label], theirs[label], atol=tolerance, rtol=0)
