"""Masks credentials in text that is about to be shown or stored, such as logs and errors."""

import os
import re
from collections.abc import Mapping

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
        if _SECRET_NAME.search(name) and len(value.strip()) >= SHORTEST_SECRET
    }
    return _URL_PASSWORD.sub(r"\1<password>@", mask_secrets(text, secrets))
