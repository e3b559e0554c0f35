"""Whether a config, and its data, fit the checkpoint that it would start from."""

import glob
import json
from collections.abc import Container, Iterator
from fnmatch import fnmatchcase
from typing import Any

from trainer.checkpoint.restore_point import RestorePoint
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.models.config import OwnModelConfig

MAX_SHOWN = 10

# What the saved numbers mean. `*` is any name.
MODEL_KEYS = (
    "tables.*.rows",
    "tables.*.dim",
    "tables.*.ids",
    "tables.*.init_scale",
    "features.*.table",
    "features.*.pooling",
    "model.*",
    "data.dense",
    "data.dense_transform",
    "data.vectors.*",
)
# What makes the next step the one that would have come anyway.
RUN_KEYS = (
    "run.seed",
    "tables.*.precision",
    "features.*.*",
    "data.label",
    "data.sample_weight",
    "data.valid_share",
    "data.valid_from",
    "data.encoding",
    "data.columns",
    "data.quoting",
    "data.decimal",
    "data.generate.*",
    "data.shuffle",
    "data.shuffle_window",
    "data.streams",
    "data.in_memory",
    "train.batch_size",
    "optimizer.*.name",
)
# These change what is learnt from here on, which is often the point.
NOTED_KEYS = (
    "optimizer.*.*",
    "model.*",
    "data.label_weights.*",
    "train.pipeline",
    "train.semi_sync.*",
    "train.precision",
    "train.exchange",
)


def check_config(config: Config, start: RestorePoint) -> None:
    saved = Config.model_validate(start.manifest.config)
    found = [
        f"{section}: the checkpoint has {', '.join(old)}; the config has {', '.join(new)}"
        for section, arranged in (("tables", sorted), ("features", list))
        if (old := arranged(getattr(saved, section))) != (new := arranged(getattr(config, section)))
    ]
    keys = MODEL_KEYS + RUN_KEYS * start.resumes
    if start.resumes and config.run.init_from:  # another one than before would have no effect
        keys += ("run.init_from",)
    if start.resumes and config.checkpoint.best == "gauc" and saved.data.group:
        keys += ("data.group",)  # or the best would be picked by figures that do not compare
    if len(config.data.label) + len(saved.data.label) > 2:  # each has a head of its own
        keys += ("data.label",)
    if config.model.name == "transformer":  # it has weights for each position
        keys += tuple(
            f"features.{glob.escape(name)}.max_length" for name in config.inputs.sequences
        )
    _refuse(start, found + _differences(saved, config, keys, but=_free_model_keys(saved, config)))


def _free_model_keys(saved: Config, config: Config) -> set[str]:
    """What a user's arguments mean is unknown here. The workers compare the weights' shapes."""
    own = (x.model for x in (saved, config) if isinstance(x.model, OwnModelConfig))
    arguments = (_leaves(model.model_extra, "model") for model in own)
    return {"model.dropout", *(key for leaves in arguments for key, _ in leaves)}


def refuse_changed_data(change: str, start: RestorePoint) -> None:
    """The position in the data is a count of rows, which means nothing in other files."""
    _refuse(start, [f"data.train: {change}"])


def check_nothing_ignored(config: Config, start: RestorePoint, more_keys: tuple[str, ...]) -> None:
    """Refuse changes to what is learnt, for a run with no step left that could honour them."""
    saved = Config.model_validate(start.manifest.config)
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
    if start.resumes:
        decays = any(optimizer.schedule.follows_epochs for _, optimizer in config.optimizer)
        keys = NOTED_KEYS + ("train.epochs",) * decays
        keys += ("checkpoint.best",) * bool(config.train.early_stopping)
        return _differences(Config.model_validate(start.manifest.config), config, keys)
    return [
        f"optimizer.{part} is not the checkpoint's, so its state starts afresh"
        for part in ("sparse", "dense")
        if not start.keeps_state(config, part)
    ]


def _differences(
    saved: Config, config: Config, patterns: tuple[str, ...], but: Container[str] = ()
) -> list[str]:
    old, new = (dict(_leaves(c.model_dump(mode="json"))) for c in (saved, config))
    # Any other key that only one side has follows from a difference that is named anyway.
    optional = (
        "data.label_weights.",
        "data.vectors.",
        *["model."] * (saved.model.name == config.model.name),
    )
    keys = (key for key in new | old if (key in old and key in new) or key.startswith(optional))
    return [
        f"{key}: the checkpoint has {json.dumps(old.get(key))}; "
        f"the config has {json.dumps(new.get(key))}"
        for key in keys
        if old.get(key) != new.get(key)
        and key not in but
        and any(fnmatchcase(key, pattern) for pattern in patterns)
    ]


def _leaves(tree: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    if isinstance(tree, dict):
        for name, branch in tree.items():
            yield from _leaves(branch, f"{key}.{name}" if key else name)
    else:
        yield key, tree


def _refuse(start: RestorePoint, differences: list[str]) -> None:
    if not differences:
        return
    key = "run.init_from"
    remedy = "Undo that, or remove run.init_from."
    if start.resumes:
        key = "run.dir"
        remedy = (
            "Undo that to resume, or choose another run.dir. With run.init_from set to this one, a "
            "new run takes the trained model to other data or settings."
        )
    listed = "".join(f"  {line}\n" for line in differences[:MAX_SHOWN])
    raise UserError(
        f"{key}: this run does not fit the checkpoint of step {start.manifest.step} in "
        f"{start.folder}.\n{listed}{remedy}"
    )
