"""Checks a config against the checkpoint that a run resumes from, and explains what differs.

The two must agree on `FIXED_KEYS`. `NOTED_KEYS` may change, and the user is told. In these
patterns, `*` is any name. A warm start has none of these rules: see `warm_start`.
"""

import glob
import json
from collections.abc import Container, Iterator
from fnmatch import fnmatchcase
from typing import Any

import numpy as np

from trainer.checkpoint.contents import read_catalogue
from trainer.checkpoint.manifest import checksum
from trainer.checkpoint.restore_point import RestorePoint
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.core.schema import NONE
from trainer.core.sections.tasks import best_key, is_by_group
from trainer.data.catalogue import Catalogue
from trainer.data.splits import FILES_ORDER
from trainer.models.config import OwnModelConfig

MAX_SHOWN = 10

FIXED_KEYS = (
    # These give the saved weights their meaning.
    "tables.*.rows",
    "tables.*.dim",
    "tables.*.ids",
    "tables.*.init_scale",
    "features.*.*",
    "model.*",
    "data.label",
    "tasks.*.kind",
    "tasks.*.loss",
    "tasks.*.center",
    "tasks.*.scale",
    "tasks.*.classes",
    "tasks.*.item_features",
    "tasks.*.history",
    "tasks.*.temperature",
    "data.dense",
    "data.dense_transform",
    "data.vectors.*",
    "data.derive.*",
    "data.types.*",
    # These make a resumed run take the same next step as an uninterrupted one.
    "run.seed",
    "tables.*.precision",
    "tables.*.frozen",
    "data.sample_weight",
    "data.where",
    "data.valid_share",
    "data.encoding",
    "data.columns",
    "data.quoting",
    "data.decimal",
    "data.generate.*",
    "data.shuffle",
    "data.in_memory",
    "train.batch_size",
    "optimizer.*.name",
)
# These change what is learnt after the resume, which is often why they were changed.
NOTED_KEYS = (
    "optimizer.*.*",
    "tables.*.lr",
    "tables.*.min_count",
    "tables.*.ttl_steps",
    "tables.*.max_rows",
    "model.*",
    "data.label_weights.*",
    "tasks.*.delta",
    "tasks.*.power",
    "tasks.*.negative_rate",
    "tasks.*.negatives",
    "tasks.*.in_batch",
    "tasks.*.logq",
    "train.pipeline",
    "train.semi_sync.*",
    "train.precision",
    "train.exchange",
)


def check_config(config: Config, start: RestorePoint) -> None:
    """Raise a `UserError` that lists the differences, if the config cannot resume from `start`."""
    saved = start.config
    differences = []
    # The order of the features matters, as it is that of the model's inputs.
    for section, arranged in (("tables", sorted), ("features", list)):
        old = arranged(getattr(saved, section))
        new = arranged(getattr(config, section))
        if old != new:
            differences.append(
                f"{section}: the checkpoint has {', '.join(old)}; the config has {', '.join(new)}"
            )
    keys: tuple[str, ...] = FIXED_KEYS
    if config.run.init_from:  # a resume would silently ignore a new value
        keys += ("run.init_from",)
    for name, table in config.tables.items():
        if table.init_from:
            keys += (f"tables.{glob.escape(name)}.init_*",)
    keys += _keys_of_the_best_metric(saved, config)
    held_from = start.valid_from
    if held_from and config.data.valid_from not in ("auto", held_from):
        differences.append(
            f'data.valid_from: the checkpoint has "{held_from}"; '
            f'the config has "{config.data.valid_from}"'
        )
    differences += _differences(saved, config, keys, ignored=_free_model_keys(saved, config))
    _refuse(start, differences)


def check_following(config: Config, start: RestorePoint) -> None:
    """Refuse to begin or to cease following, or to follow other files, which are known by path."""
    saved = start.config
    if bool(saved.data.follow) != bool(config.data.follow):
        old, new = ("on", "off") if saved.data.follow else ("off", "on")
        _refuse(start, [f"data.follow: the checkpoint has it {old}; the config has it {new}"])
    if config.data.follow:
        _refuse(start, _differences(saved, config, ("data.train",)))


def _keys_of_the_best_metric(saved: Config, config: Config) -> tuple[str, ...]:
    """Return the keys under whose change earlier validations could not be compared with later."""
    best = config.checkpoint.best
    if not config.retrieval:
        return ("data.group",) if is_by_group(best) and saved.data.group else ()
    _, metric, _ = best_key(best)
    return ("tasks.*.seen",) * (best != "none") + ("data.group",) * metric.startswith("recall@")


def check_catalogue(config: Config, catalogue: Catalogue, start: RestorePoint) -> None:
    """Refuse to resume with other items, which would be other negatives and other rivals.

    The counts are not compared, as they follow from the training files.
    """
    assert config.retrieval and start.manifest.catalogue
    saved = read_catalogue(start.folder, start.manifest.catalogue)
    own_data = catalogue.to_bytes()
    if checksum(own_data) == start.manifest.catalogue.checksum:
        return
    # Another release of pyarrow writes other bytes, so both go through this one.
    own = Catalogue.from_bytes(own_data)
    if _uncounted(saved) == _uncounted(own):
        return
    added = np.count_nonzero(saved.find(own.keys) < 0)
    gone = len(saved) + added - len(own)
    change = f"the catalogue has gained {added:,} and lost {gone:,} of its items"
    if not (added or gone):
        change = "the items' features, or the types of their columns, have changed"
    _refuse(start, [f"tasks.{config.retrieval.label}.items: {change}"])


def _uncounted(catalogue: Catalogue) -> bytes:
    """Return it as bytes, in which NaN equals itself."""
    never = np.zeros(len(catalogue), np.int64)
    return catalogue.with_counts(never, never).to_bytes()


def _free_model_keys(saved: Config, config: Config) -> set[str]:
    """Return the `model` keys that may differ: dropout, and the arguments of a user's own model.

    What those arguments mean is unknown here, so the workers compare the weights' shapes instead.
    """
    own = (x.model for x in (saved, config) if isinstance(x.model, OwnModelConfig))
    arguments = (_leaves(model.model_extra, "model") for model in own)
    return {"model.dropout", *(key for leaves in arguments for key, _ in leaves)}


def refuse_changed_data(change: str, start: RestorePoint) -> None:
    """Refuse to resume on changed files: the saved position is a row count in the old ones."""
    _refuse(start, [f"data.train: {change}"])


def check_nothing_ignored(config: Config, start: RestorePoint, more_keys: tuple[str, ...]) -> None:
    """Refuse changed settings for a finished run, which has no step left to apply them to.

    `more_keys` are compared in addition to `NOTED_KEYS`.
    """
    saved = start.config
    differences = _differences(saved, config, NOTED_KEYS + more_keys)
    if "train.early_stopping" in more_keys and not saved.train.early_stopping:
        differences.append("train.early_stopping: the checkpoint has null; the config has it on")
    if differences:
        listed = "".join(f"  {line}\n" for line in differences)
        raise UserError(
            f"run.dir: the run in {start.folder.parent} ends at step {start.step}, and its result "
            f"is that of other settings.\n{listed}Choose another run.dir to train with these, or "
            "undo that. To go on from that step with them, raise train.epochs or train.max_steps, "
            "or the patience if it stopped early."
        )


def notes(config: Config, start: RestorePoint) -> list[str]:
    """Return a line for each allowed difference that the user should be told of."""
    keys: tuple[str, ...] = NOTED_KEYS
    if any(optimizer.schedule.follows_epochs for _, optimizer in config.optimizer):
        keys += ("train.epochs",)
    if config.train.early_stopping:
        keys += ("checkpoint.best",)
    return _differences(start.config, config, keys)


def order_notes(order: str, start: RestorePoint) -> list[str]:
    """Return a line if a run resumes in the middle of an epoch that began in another order."""
    manifest = start.manifest
    streams = manifest.config["data"].get("streams")  # a key of earlier releases
    was_in_files_order = not start.config.data.shuffle and (streams or 1) == 1
    earlier = manifest.order or (FILES_ORDER if was_in_files_order else None)
    if earlier == order or manifest.step % manifest.epoch_steps == 0:
        return []
    cause = "other settings" if manifest.order else "an earlier release"
    return [
        f"this epoch began in another order, under {cause}. It is finished in the new one, so some "
        "of its rows are left out and others come twice"
    ]


def _differences(
    saved: Config, config: Config, patterns: tuple[str, ...], ignored: Container[str] = ()
) -> list[str]:
    """Return a line for each key that matches one of the `patterns` and has changed."""
    old, new = (dict(_leaves(_spelt_out(c))) for c in (saved, config))
    # A key that only one side has counts only under these prefixes. Elsewhere it follows from
    # another difference, such as a new table, which is reported anyway.
    optional: tuple[str, ...] = ("data.label_weights.", "data.vectors.", "data.derive.")
    if saved.model.name == config.model.name:
        optional += ("model.",)
    keys = (key for key in new | old if (key in old and key in new) or key.startswith(optional))
    return [
        f"{key}: the checkpoint has {json.dumps(old.get(key))}; "
        f"the config has {json.dumps(new.get(key))}"
        for key in keys
        if old.get(key) != new.get(key)
        and key not in ignored
        and any(fnmatchcase(key, pattern) for pattern in patterns)
    ]


def _spelt_out(config: Config) -> dict[str, Any]:
    """Return the config's tree, with a task for every label, and with what it leaves implicit."""
    tree = config.model_copy(update={"tasks": config.label_tasks}).model_dump(mode="json")
    tree["train"]["eval_every_epochs"] = config.train.eval_every_epochs or 1
    tree["features"] = {name: dict(feature) for name, feature in config.features.items()}
    if retrieval := config.retrieval:
        tree["tasks"][retrieval.label] |= {
            "item_features": sorted(
                {*retrieval.item_features, *retrieval.item_dense} - {retrieval.target}
            ),
            "history": retrieval.history,
            "seen": retrieval.seen.column if retrieval.seen else NONE,
        }
    return tree


def _leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Flatten nested dicts into (dotted key, value) pairs."""
    if isinstance(tree, dict):
        for name, branch in tree.items():
            yield from _leaves(branch, f"{key}.{name}" if key else name)
    else:
        yield key, tree


def _refuse(start: RestorePoint, differences: list[str]) -> None:
    if not differences:
        return
    listed = "".join(f"  {line}\n" for line in differences[:MAX_SHOWN])
    raise UserError(
        f"run.dir: this run does not fit the checkpoint of step {start.manifest.step} in "
        f"{start.folder}.\n{listed}Undo that to resume, or choose another run.dir. With "
        "run.init_from set to this one, a new run takes the trained model to other data, features "
        "or settings."
    )
