"""Reads the ends of an actor's log files, on its node, and masks the credentials in them.

This module is sent to that node whole, so it imports only the standard library.
"""

import os
import re
from pathlib import Path

SHORTEST_SECRET = 6  # a shorter value is a switch, and masking it would garble the text

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD|PASSWD|CREDENTIALS?)(_|$)", re.IGNORECASE)
_URL_PASSWORD = re.compile(r"(://[^\s/:@]*:)[^\s/]+@")


def read_tails(files: dict[str, str], size: int) -> str:
    """Return up to `size` bytes of each file, under its name."""
    return masked("".join(f"--- {name} ---\n{_tail(path, size)}" for name, path in files.items()))


def masked(text: str) -> str:
    """Put each credential's name in place of its value, for those in this process's environment."""
    names = {
        value.strip(): name
        for name, value in os.environ.items()
        if _SECRET_NAME.search(name) and len(value.strip()) >= SHORTEST_SECRET
    }
    for value in sorted(names, key=len, reverse=True):  # one secret may hold another
        text = text.replace(value, f"<{names[value]}>")
    return _URL_PASSWORD.sub(r"\1<password>@", text)


def _tail(path: str, size: int) -> str:
    try:
        with Path(path).open("rb") as file:
            start = file.seek(max(file.seek(0, os.SEEK_END) - size, 0))
            lines = file.read(size).decode(errors="replace").splitlines()
    except OSError as error:
        return f"The file cannot be read: {error.strerror}.\n"
    whole = lines[1:] if start else lines  # half of a secret would not be masked
    return "".join(f"{line}\n" for line in whole)
