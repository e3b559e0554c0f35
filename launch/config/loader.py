"""From a YAML file and dotted overrides to a validated config."""

import os
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar

import yaml
from pydantic import ValidationError

import configs
from launch.config.errors import explain
from trainer.config import Config
from trainer.core.errors import UserError, suggest

MAX_CONFIG_BYTES = 2**20
MAX_VALUES = 1_000_000  # with every alias written out
MAX_DEPTH = 32


class _Loader(yaml.SafeLoader):
    """Leaves scalars as text for the config's types to convert, and refuses repeated keys.

    YAML's own guesses would turn a column called `no` into False and `010` into 8.
    """

    yaml_implicit_resolvers: ClassVar = {  # type: ignore[misc]
        first: [(tag, pattern) for tag, pattern in rules if tag.endswith((":null", ":merge"))]
        for first, rules in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        seen = set()
        for key, value in node.value:
            if str(key.value) in seen:
                problem = f"{key.value!r} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
            # An unquoted # or ~ reads as null. As an empty string, it is refused with a hint.
            if key.value == "separator" and value.value in ("", "~"):
                value.tag = self.DEFAULT_SCALAR_TAG
                value.value = ""
        return node


def load_config(
    source: str | dict[str, Any], overrides: Sequence[str] | dict[str, Any] = ()
) -> Config:
    """Load a YAML file, the recipe of that name or a parsed tree, and apply the overrides.

    Those are texts of the form `key.path=value`, or values by their dotted keys.
    """
    tree = source if isinstance(source, dict) else _read(_locate(source))
    pairs = overrides.items() if isinstance(overrides, dict) else map(_parse_override, overrides)
    for key, value in pairs:
        tree = _with_value(tree, key, value)
    try:
        config = Config.model_validate(tree)
    except ValidationError as error:
        raise UserError(explain(error)) from None
    config.wandb.check(os.environ)
    if config.data.has_expressions:  # only then is it worth the import
        from trainer.data.transforms.derivation import Derivation

        Derivation.of(config.data).whole_query()  # called only for its checks
    return config


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is over 1 MiB, the limit for a config. Is it a data file?")
    try:
        tree = _parse(path.read_bytes(), str(path))
    except OSError as error:
        raise UserError(f"{path} cannot be read: {error.strerror}.") from None
    if not isinstance(tree, dict):
        raise UserError(f"{path} is not a config: it needs the sections data, tables and features.")
    return tree


def _locate(name: str) -> Path:
    """Return the file at `name`, or else the recipe of that name."""
    path = Path(name)
    if path.is_file():
        return path
    folder = Path(configs.__file__).parent
    recipes = {recipe.stem: recipe for recipe in sorted(folder.glob("*.yaml"))}
    if name not in recipes:
        raise UserError(f"{name!r} is neither a file nor a recipe. {suggest(name, recipes)}")
    return recipes[name]


def _parse(source: bytes | str, origin: str) -> Any:
    """Parse YAML within the limits of size and depth. `origin` names it in messages."""
    try:
        node = yaml.compose(source, _Loader)
        if _count_values(node, {}, 0) > MAX_VALUES:
            raise UserError(
                f"{origin}: its aliases stand for over {MAX_VALUES:,} values, the limit."
            )
        return node and _Loader("").construct_document(node)
    except RecursionError:
        raise UserError(f"{origin} is nested over {MAX_DEPTH} deep, the limit.") from None
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Put a value that starts with * in quotes." if "alias" in str(error) else ""
        raise UserError(f"{origin}{line} is not valid YAML: {error.problem}.{hint}") from None
    except yaml.YAMLError:
        raise UserError(f"{origin} is not a YAML text. Save it as UTF-8.") from None


def _parse_override(override: str) -> tuple[str, Any]:
    """Split `key.path=value`. The value is plain text unless it is null, quoted or in brackets."""
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise UserError(f"{override!r} is not an override. Write it as key.path=value.")
    is_yaml = text in ("", "null", "~") or text.startswith(("[", "{", '"', "'"))
    return key, _parse(text, key) if is_yaml else text


def _count_values(node: yaml.Node | None, known: dict[int, int], depth: int) -> int:
    """Count a node's values with its aliases expanded. `known` caches the counts, by node."""
    if depth > MAX_DEPTH:
        raise RecursionError
    if isinstance(node, yaml.CollectionNode) and id(node) not in known:
        children = chain(*node.value) if isinstance(node, yaml.MappingNode) else node.value
        known[id(node)] = 1 + sum(_count_values(child, known, depth + 1) for child in children)
    return known.get(id(node), 1)


def _with_value(tree: dict[str, Any], key: str, value: Any) -> dict[str, Any]:
    """Return a copy with `key` set. Editing in place would also change a section's aliases."""
    # A column's name may itself hold dots.
    known = [name for name in tree if f"{key}.".startswith(f"{name}.")]
    head = max(known, key=len, default=key.partition(".")[0])
    if head == key:
        return tree | {key: value}
    section = tree.get(head)
    section = section if isinstance(section, dict) else {}
    return tree | {head: _with_value(section, key[len(head) + 1 :], value)}
