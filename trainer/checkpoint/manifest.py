"""What a checkpoint holds. It exists once it has a manifest, which comes last."""

import json
from typing import Any, Literal, Self

import xxhash
from pydantic import BaseModel

from trainer.core.errors import UserError
from trainer.core.schema import Precision
from trainer.data.fingerprint import Fingerprints
from trainer.data.transforms.normalize import Scaling

FORMAT = 1
MANIFEST = "manifest.json"
MISSING = "is missing"


class CorruptCheckpointError(Exception):
    """Its arguments are a file among the checkpoints, and what is wrong with it."""


def folder_name(step: int) -> str:
    return f"step-{step:012}"


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


class File(BaseModel):
    """A safetensors file, named from the folder that holds all of a run's checkpoints."""

    file: str
    bytes: int
    checksum: str


class Chunk(File):
    """Some rows of one table: their `ids`, `weights` and optimizer state. Ranges are half-open."""

    table: str
    rows: int
    ids: tuple[int, int]
    columns: tuple[int, int]


class SavedTable(BaseModel):
    """A row that is in no chunk still has its initial value, and no optimizer state."""

    rows: int
    dim: int
    init_scale: float
    precision: Precision = "fp32"


class Progress(BaseModel):
    """Of the whole run, across resumes."""

    step: int = 0
    samples: int = 0
    seconds: float = 0  # spent training
    restarts: int = 0
    validations: int = 0  # at earlier steps
    valid: dict[str, Any] | None = None  # the metrics at this very step, once there are any
    gains: list[float] = []  # the level that the model must get back to after a spike

    @property
    def name(self) -> str:
        return f"{folder_name(self.step)}/{MANIFEST}"


class Manifest(Progress):
    format: Literal[1] = 1
    epoch_steps: int
    updates: int  # the sparse optimizer's steps, with those before a warm start
    seed: int  # of the rows' initial values
    tables: dict[str, SavedTable]
    layers: list[list[Chunk]]  # a full save, and then the deltas to lay over it in turn
    dense: File
    random: list[File]  # each worker's generators
    scaling: Scaling | None
    lists: list[str] = []  # the features that came as lists, with no separator
    signs_in_ids: dict[str, str] = {}  # those that were text in a feature's ids, and no separator
    table_versions: dict[str, int] = {}  # of each Delta Lake table, by its id
    data: Fingerprints
    config: dict[str, Any]

    @property
    def progress(self) -> Progress:
        return Progress(**{name: getattr(self, name) for name in Progress.model_fields})

    @property
    def files(self) -> list[File]:
        return [self.dense, *self.random, *(chunk for layer in self.layers for chunk in layer)]

    def encode(self) -> bytes:
        body = self.model_dump(mode="json")
        head = {"format": self.format, "checksum": _checksum_of(body)}
        return json.dumps(head | body, indent=1).encode()

    @classmethod
    def decode(cls, data: memoryview, name: str) -> Self:
        try:
            body = dict(json.loads(bytes(data)))
        except (ValueError, TypeError):
            raise CorruptCheckpointError(name, "is not a manifest") from None
        if isinstance(version := body.get("format"), int) and version > FORMAT:
            raise UserError(
                f"The checkpoint {name} has format {version}, and this release of Shardline reads "
                f"up to {FORMAT}. Upgrade it."
            )
        if body.pop("checksum", None) != _checksum_of(body):
            raise CorruptCheckpointError(name, "does not match its checksum")
        return cls.model_validate(body)


def _checksum_of(body: dict[str, Any]) -> str:
    return checksum(json.dumps(body, sort_keys=True).encode())
