"""Writes the config's reference from its types, and from the docstring under each key.

python -m launch.config.reference docs/reference/config.md
"""

import ast
import inspect
import json
import sys
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from trainer.config import Config
from trainer.core.section import Section
from trainer.models.config import BuiltInConfig

MARK = "<!-- `make docs` writes the rest from the config's types. -->\n"
_TYPE_NAMES = {int: "integer", float: "number", str: "text", bool: "true or false"}
_SHOWN_BELOW = 2**62  # a bound above this only keeps a count within 64 bits


def with_reference(page: str) -> str:
    """Return the page with all that follows `MARK` written anew: a table for each section."""
    lines = []
    for name, field in Config.model_fields.items():
        rows = _model_rows() if name == "model" else _rows_below(field.annotation, "", {})
        lines += ["", f"## {name}"]
        if text := _meaning(Config, name):
            lines += ["", text]
        lines += ["", "| Key | Takes | Default | Meaning |", "|---|---|---|---|", *rows]
    return page.partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


def _rows_below(annotation: Any, prefix: str, seen: dict[type, str]) -> Iterator[str]:
    """Yield a table row for each key below a type, with `prefix` before its name.

    `seen` has the prefix of each section that is listed already. A repeat only refers to it.
    """
    for section in _sections(annotation):
        if section in seen:
            yield f"| `{prefix}*` | | | As `{seen[section]}*`. |"
            return
        seen[section] = prefix
        name_first = sorted(section.model_fields.items(), key=lambda item: item[0] != "name")
        for name, field in name_first:
            if not any(_sections(field.annotation)):
                yield _row(f"`{prefix}{name}`", section, name)
                continue
            if text := _meaning(section, name):
                yield f"| `{prefix}{name}` | | off | {text} |"
            any_name = "NAME." if get_origin(field.annotation) is dict else ""
            yield from _rows_below(field.annotation, f"{prefix}{name}.{any_name}", seen)


def _model_rows() -> Iterator[str]:
    """Yield the keys that all built-in models share, and then those where a model differs."""
    common = BuiltInConfig.model_fields
    yield from (_row(f"`{name}`", BuiltInConfig, name) for name in common if name != "name")
    for model in _sections(Config.model_fields["model"].annotation):
        for name, field in model.model_fields.items():
            if name != "name" and (name not in common or field.default != common[name].default):
                yield _row(f"`{name}` of `{model.model_fields['name'].default}`", model, name)


def _row(key: str, section: type[Section], name: str) -> str:
    field = section.model_fields[name]
    meaning = _meaning(section, name)
    assert meaning, f"{section.__name__}.{name} needs a docstring"
    default = "required" if field.is_required() else "none"
    if not field.is_required() and field.default not in (None, [], {}):
        default = f"`{json.dumps(field.default)}`".replace('"', "")
    return f"| {key} | {_takes(field.annotation, field.metadata)} | {default} | {meaning} |"


def _sections(annotation: Any) -> Iterator[type[Section]]:
    """Yield the section classes in a type, looking inside unions and containers."""
    if isinstance(annotation, type) and issubclass(annotation, Section):
        yield annotation
    for argument in get_args(annotation):
        yield from _sections(argument)


def _takes(annotation: Any, bounds: list[Any]) -> str:
    """Describe the values of a type in words. `bounds` has pydantic's constraints on it."""
    origin = get_origin(annotation)
    arguments = get_args(annotation)
    if origin is Annotated:
        fields = [argument for argument in arguments[1:] if isinstance(argument, FieldInfo)]
        inner = [bound for field in fields for bound in field.metadata]
        return _takes(arguments[0], [*inner, *bounds])
    if origin in (Union, UnionType):
        return _takes(next(member for member in arguments if member is not NoneType), bounds)
    if origin is Literal:
        return ", ".join(f"`{choice}`" for choice in arguments)
    if origin in (list, tuple, dict):
        kind = _takes(arguments[-1], []).partition(",")[0]
        return {list: f"{kind}, or a list", tuple: f"two {kind}s", dict: f"{kind} by name"}[origin]
    most = min((bound.le for bound in bounds if hasattr(bound, "le")), default=_SHOWN_BELOW)
    name = _TYPE_NAMES[annotation]
    return f"{name}, up to {most:,}" if most < _SHOWN_BELOW else name


def _meaning(section: type, name: str) -> str:
    """Return a key's docstring, from its section or the nearest base class that has one."""
    for owner in section.__mro__[:-2]:  # the last two are BaseModel and object
        if text := _docstrings(owner).get(name):
            return text
    return ""


@cache
def _docstrings(section: type) -> dict[str, str]:
    """Return the docstring under each key of a class. Python drops them, so parse its source."""
    (definition,) = ast.parse(inspect.getsource(section)).body
    assert isinstance(definition, ast.ClassDef)
    return {
        ast.unparse(key.target): " ".join(ast.literal_eval(text.value).split())
        for key, text in pairwise(definition.body)
        if isinstance(key, ast.AnnAssign) and isinstance(text, ast.Expr)
    }


if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.write_text(with_reference(path.read_text()))
