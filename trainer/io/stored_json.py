"""What the JSON files of checkpoints, exports and publishing folders have in common.

Each has the number of its `format`, and a `checksum` of its content.
"""

import json
from pathlib import PurePosixPath
from typing import Annotated, Any

import xxhash
from pydantic import AfterValidator, ValidationError

from trainer.core.errors import UserError


def parse_stored(data: bytes | memoryview, latest: int, path: str) -> dict[str, Any]:
    """Return a file's keys. Raise `ValueError` if it is no JSON object.

    A format after the `latest` is a `UserError`, as that file may be sound.
    """
    try:
        body = json.loads(bytes(data))
    except RecursionError:
        raise ValueError("it nests too deeply") from None
    if not isinstance(body, dict):
        raise ValueError("it is no JSON object")
    version = body.get("format")
    if isinstance(version, int) and version > latest:
        raise UserError(
            f"{path} has format {version}, and this release of Shardline reads up to {latest}. "
            "Upgrade it."
        )
    return body


def json_checksum(content: object) -> str:
    """Return a checksum that neither white space nor the order of keys changes."""
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def first_fault(error: ValidationError) -> str:
    """Return the key that does not fit a file's schema and why, to be part of a sentence."""
    first = error.errors()[0]
    key = ".".join(map(str, first["loc"]))
    fault = first["msg"].removeprefix("Value error, ").rstrip(".")
    return f"{key:.200}: {fault:.300}" if key else f"{fault:.300}"


def _inside(name: str) -> str:
    if name.startswith("/") or ".." in PurePosixPath(name).parts or not name.isprintable():
        raise ValueError(f"{name!a:.200} lies outside the folder")
    return name


FileName = Annotated[str, AfterValidator(_inside)]  # relative to the folder of the file that has it
