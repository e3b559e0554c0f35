"""Builds a user's own model class, which the config names as package.module:Class.

The other keys under `model` are its keyword arguments. Errors in the user's code become a
`UserError`.
"""

import importlib
import inspect
import json
import re
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from pydantic import ConfigDict, ValidationError, create_model
from torch import nn

from trainer.core.errors import UserError, suggest
from trainer.models.config import OwnModelConfig
from trainer.models.interface import Shapes

# A traceback's frames in these folders, or in generated code such as <string>, are not the user's.
_LIBRARY_FOLDERS = (
    Path(torch.__file__).parent,
    Path(importlib.__file__).parent,
    Path(__file__).parents[1],
)
_LIBRARY_PREFIXES = ("<", *(f"{folder}/" for folder in _LIBRARY_FOLDERS))


def build_own(shapes: Shapes, config: OwnModelConfig) -> nn.Module:
    kind = _import(config.name)
    arguments = _arguments(kind, config)
    with as_user_error(config.name, "cannot be built"):
        return kind(shapes, **arguments)


@contextmanager
def as_user_error(name: str, failure: str) -> Iterator[None]:
    """Report an error in the user's code as theirs, with the last line of it that ran."""
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not frame.filename.startswith(_LIBRARY_PREFIXES)]
        location = f" (at {own[-1].filename}, line {own[-1].lineno})" if own else ""
        cause = f"{type(error).__name__}: {error!s:.500}"
        raise UserError(f"model.name: {name} {failure}. {cause}{location}") from None


def gist(error: Exception) -> str:
    """Shorten a compiler's error, which runs to pages, to its first line and its last location."""
    lines = [line.strip() for line in str(error).splitlines() if line.strip()] or [""]
    frames = [line for line in lines if line.startswith('File "')]
    location = f" ({frames[-1]})" if frames else ""
    return f"{type(error).__name__}: {lines[0]:.300}{location}"


def _import(name: str) -> type[nn.Module]:
    if not re.fullmatch(r"\w+(\.\w+)*:\w+", name) or ".py:" in name:
        raise UserError(
            f"model.name: {name!r} is not the name of a class. Write it as package.module:Class, "
            "such as models.ranker:Ranker for models/ranker.py."
        )
    module_name, _, class_name = name.partition(":")
    here = str(Path.cwd())
    if here not in sys.path:  # as under `python -m launch`
        sys.path.insert(0, here)
    # A package of the same name that is already imported would shadow the user's file.
    package = module_name.partition(".")[0]
    loaded = getattr(sys.modules.get(package), "__file__", None)
    local = {path.resolve() for path in (Path(package, "__init__.py"), Path(f"{package}.py"))}
    is_here = Path(*module_name.split(".")).with_suffix(".py").exists()
    if is_here and loaded and Path(loaded).resolve() not in local:
        raise UserError(f"model.name: {name} is hidden by {loaded}. Rename your {package!r}.")
    # The module may import TorchRec, which needs this first on a machine with no GPU driver.
    importlib.import_module("trainer.ops.fbgemm")
    with as_user_error(name, f"cannot be imported, from {here} or from the installed packages"):
        module = importlib.import_module(module_name)
    classes = {
        key: value
        for key, value in vars(module).items()
        if isinstance(value, type) and issubclass(value, nn.Module)
    }
    if class_name not in classes:
        remedy = suggest(class_name, classes) if classes else "It has none at all."
        where = module.__file__ or module_name
        raise UserError(f"model.name: {name}: {where} has no nn.Module {class_name!r}. {remedy}")
    return classes[class_name]


def _arguments(kind: type[nn.Module], config: OwnModelConfig) -> dict[str, Any]:
    """Return the class's keyword arguments from the config, checked against its signature."""
    parameters = list(inspect.signature(kind).parameters.values())[1:]
    named = {p.name: p for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}
    given = config.model_extra or {}
    for key, parameter in named.items():
        if parameter.default is parameter.empty and key not in given:
            raise UserError(f"model.{key} is missing, which {config.name} needs. Add it.")
    arguments = {}
    for key, value in given.items():
        if key not in named and not any(p.kind is p.VAR_KEYWORD for p in parameters):
            remedy = suggest(key, named) if named else "It takes none."
            raise UserError(f"model.{key} is not an argument of {config.name}. {remedy}")
        try:
            arguments[key] = _converted(value, kind, named.get(key))
        except ValidationError as error:
            problem = error.errors()[0]["msg"].removeprefix("Input ")
            raise UserError(
                f"model.{key}: for {config.name} it {problem}, not {value!r:.60}."
            ) from None
    return arguments


def _converted(value: Any, kind: type[nn.Module], parameter: inspect.Parameter | None) -> Any:
    """Convert a config's value, which is text, to the type that its argument is annotated with."""
    wanted = parameter.annotation if parameter else Any
    if parameter and wanted is parameter.empty:
        wanted = type(parameter.default) if isinstance(parameter.default, str | bool) else Any
    if isinstance(wanted, str):  # under `from __future__ import annotations`
        try:
            wanted = eval(wanted, inspect.unwrap(kind.__init__).__globals__)
        except NameError:  # it is imported only for a type checker
            wanted = Any
    any_type = ConfigDict(arbitrary_types_allowed=True)
    validator = create_model("Argument", __config__=any_type, value=(wanted, ...))
    with suppress(ValidationError):
        return dict(validator(value=_guessed(value)))["value"]
    return dict(validator(value=value))["value"]


def _guessed(value: Any) -> Any:
    """Turn text that looks like a boolean or a number into one. 007 stays text."""
    if isinstance(value, list):
        return list(map(_guessed, value))
    if isinstance(value, dict):
        return {key: _guessed(part) for key, part in value.items()}
    if isinstance(value, str) and value.lower() in ("true", "false"):
        return json.loads(value.lower())
    if isinstance(value, str) and re.match(r"[-+]?(\.\d|[1-9]|0($|\.))", value):
        for number in (int, float):
            with suppress(ValueError):
                return number(value)
    return value
