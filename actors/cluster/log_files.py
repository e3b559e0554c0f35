"""Reads the tails of an actor's log files on its node, with credentials masked.

`logs.py` sends this module to that node by value, so it must import nothing that loads torch.
"""

import os
from pathlib import Path

from trainer.io.masking import mask_credentials


def read_tails(files: dict[str, str], size: int) -> str:
    """Return the last `size` bytes of each file, under a heading. `files` maps names to paths."""
    sections = [f"--- {name} ---\n{_tail(path, size)}" for name, path in files.items()]
    return mask_credentials("".join(sections))


def _tail(path: str, size: int) -> str:
    try:
        with Path(path).open("rb") as file:
            end = file.seek(0, os.SEEK_END)
            start = file.seek(max(end - size, 0))
            lines = file.read(size).decode(errors="replace").splitlines()
    except OSError as error:
        return f"The file cannot be read: {error.strerror}.\n"
    # A cut first line is dropped, as half of a secret would not be masked.
    whole = lines[1:] if start else lines
    return "".join(f"{line}\n" for line in whole)
