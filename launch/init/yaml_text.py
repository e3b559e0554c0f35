"""Writes values as YAML text, for configs with comments, which a YAML library would not write."""

import json
import re
from typing import Any


def quoted(text: str) -> str:
    """Write text as a YAML scalar, in quotes only if it needs them."""
    is_plain = re.fullmatch(r"[\w./][\w./@-]*", text, re.ASCII) and text.lower() != "null"
    return text if is_plain else json.dumps(text, ensure_ascii=not text.isprintable())


def flow(value: Any) -> str:
    """Write a text, a number, a boolean, or a list or mapping of such, on one line."""
    if isinstance(value, dict):
        return f"{{{', '.join(f'{quoted(key)}: {flow(x)}' for key, x in value.items())}}}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(flow, value))}]"
    return quoted(value) if isinstance(value, str) else json.dumps(value)


def comment(text: str) -> str:
    """Write a comment. It is escaped, as a line break in a file's name would otherwise end it."""
    return f"# {text if text.isprintable() else json.dumps(text)}"
