"""Turns the Python values of a config and its overrides into what the config's loader takes."""

import os
import re
from collections.abc import Mapping, Sequence
from numbers import Number
from typing import Any

import numpy as np

from launch.config.loader import MAX_DEPTH, load_config
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.config import SPLITS

_DATA_KEYS = {f"data.{split}" for split in SPLITS}


def checked_config(config: Any, overrides: Any) -> tuple[Config, dict[str, Any]]:
    """Return the config, and the tables in its data, by the names that stand for them there."""
    if not isinstance(config, str | os.PathLike | Mapping):
        raise TypeError(f"Give a file, a recipe's name or a dict, not {type(config).__name__}.")
    if not isinstance(overrides, Mapping):
        raise TypeError('Give the overrides as a dict, such as {"optimizer.sparse.lr": 0.1}.')
    tables: dict[str, Any] = {}

    def as_in_yaml(value: Any, path: tuple[str, ...]) -> Any:
        """Make each scalar text, as the loader does, so that a dict means what its file would."""
        key = ".".join(path)
        if len(path) > MAX_DEPTH:
            raise UserError(f"{path[0]} is nested over {MAX_DEPTH} deep, the limit.")
        if value is None:
            return None
        if isinstance(value, os.PathLike):
            return os.fspath(value)
        if isinstance(value, bool | np.bool_):
            return str(value).lower()
        if isinstance(value, str | Number):
            return str(value)
        if isinstance(value, Sequence | np.ndarray) and not isinstance(value, bytes):
            return [as_in_yaml(part, path) for part in value]
        if key in _DATA_KEYS or re.fullmatch(r"tasks\..+\.items", key):
            name = f"<table {len(tables)}>"
            tables[name] = value
            return name
        if isinstance(value, Mapping):
            return {str(name): as_in_yaml(part, (*path, str(name))) for name, part in value.items()}
        if isinstance(value, type) and key == "model.name":
            return f"{value.__module__}:{value.__qualname__}"
        raise UserError(
            f"{key}: a config holds text, numbers, lists and dicts, not {type(value).__name__}."
        )

    checked = load_config(as_in_yaml(config, ()), as_in_yaml(overrides, ()))
    if checked.model.name.startswith("__main__:"):
        raise UserError(
            "model.name: workers import the class, and cannot import a notebook or the script "
            "that is running. Move it to a file of its own, in a notebook with %%writefile."
        )
    return checked, tables
