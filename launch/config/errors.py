"""Pydantic's validation errors, reworded to name the key and the remedy."""

import re
from collections.abc import Iterator
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from trainer.config import Config
from trainer.core.errors import nearest, suggest
from trainer.core.section import Section
from trainer.models.config import OWN

MAX_SHOWN = 10


def explain(error: ValidationError) -> str:
    """Return a line for each of a config's first few mistakes."""
    details = error.errors()
    # A mistyped key also makes the right one go missing, which is not worth saying.
    unknown = [detail for detail in details if detail["type"] == "extra_forbidden"]
    return "\n".join(_sentence(detail) for detail in (unknown or details)[:MAX_SHOWN])


def _sentence(detail: ErrorDetails) -> str:
    """Word one of pydantic's errors for the user."""
    path = [str(part) for part in detail["loc"]]
    # `model` is a tagged union, so pydantic puts the model's name in the path: model.dlrm.top.
    model = path.pop(1) if path[:1] == ["model"] and len(path) > 1 else None
    key = ".".join(path)
    given = detail["input"]
    context = detail.get("ctx", {})
    match detail["type"]:
        case "value_error":
            # A section's own checks name their keys. A table's or feature's do not know its name.
            if isinstance(given, dict) and path[:1] not in (["tables"], ["features"], ["tasks"]):
                return str(context["error"])
            return f"{key}: {context['error']}"
        case "missing":
            return f"{key} is missing. Add it."
        case "extra_forbidden":
            owner = f" of {model}" if model else ""
            return f"{key} is not a config key{owner}. {_suggest_key(path, model)}"
        case "literal_error":
            choices = re.findall(r"'(\w+)'", context["expected"])
            return f"{key}: {given!r:.60} is not a choice. {suggest(str(given), choices)}"
        case "union_tag_invalid":
            tags = re.findall(r"'(\w+)'", context["expected_tags"])
            given = context["tag"]
            choices = [tag for tag in tags if tag != OWN]
            return (
                f"{key}.name: {given!r:.60} is not a choice. {suggest(given, choices)} "
                "Your own class is written package.module:Class."
            )
        case "model_type" | "model_attributes_type" | "dict_type":
            return f"{key} should hold `key: value` pairs, not {given!r:.60}."
        case "string_too_short":
            return f'{key} is empty. Give a value, in quotes if it is a sign such as "|".'
        case _:
            return f"{key}: {detail['msg'][0].lower()}{detail['msg'][1:]}, not {given!r:.60}."


def _suggest_key(path: list[str], model: str | None) -> str:
    """Suggest a similar key in the same section, or else the same key in another section."""
    *parent, word = path
    keys = dict.fromkeys(_keys(Config, (), model))
    siblings = [
        key[-1]
        for key in keys
        if len(key) == len(path)
        and key[-1] != word
        and all(part in ("*", given) for part, given in zip(key[:-1], parent, strict=True))
    ]
    elsewhere = [".".join(key) for key in keys if key[-1] == word and key[:-1] != tuple(parent)]
    if match := nearest(word, siblings):
        return f"Did you mean {'.'.join([*parent, match])}?"
    if elsewhere:
        return f"Did you mean {' or '.join(elsewhere)}?"
    return suggest(word, siblings)


def _keys(annotation: Any, prefix: tuple[str, ...], model: str | None) -> Iterator[tuple[str, ...]]:
    """Yield every key below a type, with `*` for the names that users choose.

    Given a `model`, the other models' keys are left out.
    """
    if get_origin(annotation) is dict:
        yield from _keys(get_args(annotation)[1], (*prefix, "*"), model)
    elif get_origin(annotation):
        for argument in get_args(annotation):
            yield from _keys(argument, prefix, model)
    elif isinstance(annotation, type) and issubclass(annotation, Section):
        if model and prefix == ("model",) and annotation.model_fields["name"].default != model:
            return
        for name, field in annotation.model_fields.items():
            yield (*prefix, name)
            yield from _keys(field.annotation, (*prefix, name), model)
