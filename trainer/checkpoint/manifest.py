"""The schema of manifest.json, which lists a checkpoint's files and the run's progress.

The manifest is written last, so a checkpoint exists exactly when its manifest does. The names of
the fields here are the stored format.
"""

import json
from typing import Any, Literal, Self

import xxhash
from pydantic import BaseModel

from trainer.core.errors import UserError
from trainer.core.schema import Precision
from trainer.data.config import ValidFrom
from trainer.data.fingerprint import Fingerprints
from trainer.data.transforms.normalize import Scaling

FORMAT = 2  # the latest; `coordinator.format_of` says which models need it
MANIFEST = "manifest.json"
MISSING = "is missing"

ChunkKind = Literal["rows", "unknown", "counts", "texts"]


class CorruptCheckpointError(Exception):
    """A file is missing or damaged. `args` are its name, as in `File.file`, and the fault."""


def folder_name(step: int) -> str:
    return f"step-{step:012}"


def checksum(data: bytes | memoryview) -> str:
    return xxhash.xxh3_64_hexdigest(data)


class File(BaseModel):
    """A file of tensors or of items. Its name is relative to the folder of all checkpoints."""

    file: str
    bytes: int
    checksum: str


class Chunk(File):
    """A file with some rows of one table: their `ids`, `weights` and optimizer state.

    A keyed table also has chunks of other kinds, which `keyed.py` describes.
    """

    table: str
    kind: ChunkKind = "rows"
    rows: int  # how many it has
    ids: tuple[int, int]  # a half-open range that contains all its ids or, if keyed, hashes
    columns: tuple[int, int]  # half-open


class SavedTable(BaseModel):
    """A table's shape and initialiser. A row in no chunk has its initial value and zero state."""

    rows: int  # if it is keyed, the ids that have a row
    dim: int
    init_scale: float
    precision: Precision = "fp32"
    trained_rows: int | None = None
    horizon: tuple[int, int, int] | None = None  # only a keyed table has one, as in `Horizon`

    @property
    def scored_rows(self) -> int:
        """The rows that a scorer numbers. A keyed table's first is that of the unknown ids."""
        return self.rows + 1 if self.horizon else self.rows


class Progress(BaseModel):
    """How far the run has come, counted across resumes."""

    step: int = 0
    samples: int = 0
    seconds: float = 0  # spent training
    restarts: int = 0
    validations: int = 0  # how many there were at earlier steps
    valid: dict[str, Any] | None = None  # the metrics at this very step, once there are any
    # For each label, by how much the model's recent log loss beats the base rate's. After a loss
    # spike, `DivergenceWatch` judges the recovery against this.
    gains: list[float] = []

    @property
    def name(self) -> str:
        """The manifest's path, relative to the folder of all the run's checkpoints."""
        return f"{folder_name(self.step)}/{MANIFEST}"


class Manifest(Progress):
    """Everything needed to restore or score a checkpoint, apart from the tensors themselves."""

    format: Literal[1, 2] = 1
    epoch_steps: int
    updates: int  # the sparse optimizer's steps, including those before a warm start
    earlier_steps: int = 0  # of the runs that warm starts have led from to this one
    seed: int  # of the rows' initial values
    tables: dict[str, SavedTable]
    layers: list[list[Chunk]]  # a full save, and then the deltas to apply in order
    dense: File  # the dense model and its optimizer's state
    random: list[File]  # the state of each worker's random generators
    catalogue: File | None = None  # of a retrieval task, as Parquet; it belongs to the full save
    scaling: Scaling | None
    lists: list[str] = []  # the features that came as lists, with no separator
    # For each feature, the characters that could be separators but occurred inside its ids.
    signs_in_ids: dict[str, str] = {}
    table_versions: dict[str, int] = {}  # of each Delta Lake table, by its id
    order: str | None = None  # as `Splits.order`
    valid_from: ValidFrom | None = None  # what `data.valid_from: auto` came to
    data: Fingerprints
    config: dict[str, Any]

    @property
    def progress(self) -> Progress:
        return Progress(**{name: getattr(self, name) for name in Progress.model_fields})

    @property
    def files(self) -> list[File]:
        """Every file that a restore needs, including those of earlier saves in its chain."""
        chunks = (chunk for layer in self.layers for chunk in layer)
        return [self.dense, *self.random, *chunks, *filter(None, [self.catalogue])]

    def encode(self) -> bytes:
        """Return the JSON, with a checksum of its own content."""
        body = self.model_dump(mode="json")
        head = {"format": self.format, "checksum": _checksum_of(body)}
        return json.dumps(head | body, indent=1).encode()

    @classmethod
    def decode(cls, data: memoryview, name: str) -> Self:
        """Parse and verify what `encode` wrote. `name` is the file's, for error messages."""
        try:
            body = dict(json.loads(bytes(data)))
        except (ValueError, TypeError):
            raise CorruptCheckpointError(name, "is not a manifest") from None
        version = body.get("format")
        if isinstance(version, int) and version > FORMAT:
            raise UserError(
                f"The checkpoint {name} has format {version}, and this release of Shardline reads "
                f"up to {FORMAT}. Upgrade it."
            )
        if body.pop("checksum", None) != _checksum_of(body):
            raise CorruptCheckpointError(name, "does not match its checksum")
        return cls.model_validate(body)


def _checksum_of(body: dict[str, Any]) -> str:
    return checksum(json.dumps(body, sort_keys=True).encode())
