"""The files that describe a publishing folder. The names of the fields are the stored format.

    versions.json          the `Index`: a version exists exactly when it is listed here
    full-000000000001/     an export, and its `Full` as files.json
    delta-000000000002/    chunks of changed rows, the dense model, and their `Delta` as delta.json
    staging-000000000001/  for a while, the workers' rows from which an export is made

The index has the checksums of those two JSON files, and they have the checksums of all others.
"""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Literal, Self, TypeVar

from pydantic import BaseModel, Field, FiniteFloat, ValidationError, model_validator

from trainer.checkpoint.manifest import (
    Chunk,
    CorruptCheckpointError,
    File,
    SavedHorizon,
    Total,
    check_layer,
)
from trainer.checkpoint.tensor_file import read_verified
from trainer.core.errors import UserError
from trainer.io.folder import Folder
from trainer.io.stored_json import first_fault, json_checksum, parse_stored

FORMAT = 1
INDEX = "versions.json"
DELTA = "delta.json"
FULL = "files.json"

Kind = Literal["full", "delta", "staging"]

_FOLDER = re.compile(r"(full|delta|staging)-(\d{12})/")

Listing = TypeVar("Listing", bound=BaseModel)


def folder_name(kind: Kind, number: int) -> str:
    return f"{kind}-{number:012}"


def owner_of(file: str) -> tuple[str, int] | None:
    """Return the kind and the version's number of a file, or None if it is not a version's."""
    found = _FOLDER.match(file)
    return found and (found[1], int(found[2]))


class Entry(BaseModel):
    """One version. It has a full export, a delta on the version before it, or both."""

    number: Total  # it only rises, even when the step goes back
    chain: str  # shared by a full export and all versions that deltas lead to from it
    step: Total
    time: FiniteFloat  # Unix time at which the weights were taken
    full: File | None = None  # its `Full`
    delta: File | None = None  # its `Delta`

    @property
    def key(self) -> tuple[str, int]:
        """Identifies the version, even if its folder was emptied and its number given out again."""
        return self.chain, self.number


class Full(BaseModel):
    """All files of a full export."""

    files: list[File]


class Delta(BaseModel):
    """What has changed since the version before."""

    chunks: list[Chunk]  # as in a checkpoint, with no optimizer state
    dense: File
    dims: dict[str, Annotated[int, Field(gt=0, lt=2**31)]]  # of each table
    horizons: dict[str, SavedHorizon]  # each keyed table's evictions so far

    @model_validator(mode="after")
    def _check(self) -> Self:
        check_layer(self.chunks, self.dims, self.horizons)
        return self

    @property
    def files(self) -> list[File]:
        return [*self.chunks, self.dense]


class Index(BaseModel):
    """The folder's versions, oldest first."""

    versions: list[Entry] = []

    @classmethod
    def read(cls, folder: Folder) -> Self:
        """Return the folder's index, which is empty if it has none yet.

        Raise `CorruptCheckpointError` if it is damaged.
        """
        try:
            body = parse_stored(folder.read(INDEX), FORMAT, folder.path(INDEX))
        except FileNotFoundError:
            return cls()
        except UserError:
            raise
        except ValueError:
            raise CorruptCheckpointError(INDEX, "is not a list of versions") from None
        if body.get("checksum") != json_checksum(body.get("versions")):
            raise CorruptCheckpointError(INDEX, "does not match its checksum")
        with _refusing(INDEX):
            return cls.model_validate(body)

    def encode(self) -> bytes:
        versions = self.model_dump(mode="json")["versions"]
        body = {"format": FORMAT, "checksum": json_checksum(versions), "versions": versions}
        return json.dumps(body, indent=1).encode()

    @property
    def fulls(self) -> list[Entry]:
        return [entry for entry in self.versions if entry.full]

    @property
    def newest(self) -> Entry | None:
        """The last version that a server can reach. Deltas may be listed before their export."""
        chains = {entry.chain for entry in self.fulls}
        return next((entry for entry in reversed(self.versions) if entry.chain in chains), None)

    def after(self, start: Entry) -> list[Entry]:
        """Return the versions whose deltas lead on from `start`, up to any gap."""
        deltas = {x.number: x for x in self.versions if x.delta and x.chain == start.chain}
        found = list[Entry]()
        while entry := deltas.get(start.number + len(found) + 1):
            found.append(entry)
        return found


def read_listing(folder: Folder, file: File, kind: type[Listing]) -> Listing:
    """Return the `Full` or `Delta` in a file that the index names."""
    data = bytes(read_verified(folder, file))
    with _refusing(file.file):
        return kind.model_validate_json(data)


def write_listing(folder: Folder, name: str, listing: Full | Delta) -> File:
    data = listing.model_dump_json().encode()
    folder.write(name, data)
    return File.of(name, data)


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise CorruptCheckpointError(name, f"is malformed: {first_fault(error)}") from None
