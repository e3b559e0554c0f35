"""Masks credentials in text that is about to be shown or stored, such as logs and errors."""

import os
import re
from collections.abc import Mapping
from typing import Any

MASKED = "<masked>"
SHORTEST_SECRET = 6  # a shorter value is a switch, and masking it would garble the text

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)[^\s/]+@")


def mask_secrets(text: str, secrets: Mapping[str, str]) -> str:
    """Replace each value of `secrets` with its name, as in `<WANDB_API_KEY>`."""
    names = {value: name for name, value in secrets.items()}
    if not names:
        return text
    # The longest goes first, as one secret may contain another.
    pattern = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    return re.sub(pattern, lambda match: f"<{names[match[0]]}>", text)


def mask_credentials(text: str) -> str:
    """Mask the credentials in this process's environment, and the password of any URL."""
    secrets = {
        name: value.strip()
        for name, value in os.environ.items()
        if _is_named_as_secret(name) and len(value.strip()) >= SHORTEST_SECRET
    }
    return _URL_PASSWORD.sub(r"\1<password>@", mask_secrets(text, secrets))


def mask_config(tree: dict[str, Any]) -> dict[str, Any]:
    """Return a config as it may be shown or uploaded.

    A user's own model takes any arguments. Those that are named like credentials are masked, as
    are the credentials that `mask_credentials` finds in any value.
    """

    def masked(value: Any, is_argument: bool, is_secret: bool = False) -> Any:
        if isinstance(value, dict):
            return {
                key: masked(part, is_argument, is_secret or _is_named_as_secret(key))
                for key, part in value.items()
            }
        if isinstance(value, list):
            return [masked(part, is_argument, is_secret) for part in value]
        if not isinstance(value, str):
            return value
        is_masked = is_argument and is_secret and len(value) >= SHORTEST_SECRET
        return MASKED if is_masked else mask_credentials(value)

    model = tree.get("model")
    has_own_model = isinstance(model, dict) and ":" in str(model.get("name"))
    return {name: masked(x, has_own_model and name == "model") for name, x in tree.items()}


def _is_named_as_secret(name: Any) -> bool:
    return bool(_SECRET_NAME.search(str(name)))
