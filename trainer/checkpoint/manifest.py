"""The schema of manifest.json, which lists a checkpoint's files and the run's progress.

The manifest is written last, so a checkpoint exists exactly when its manifest does. The names of
the fields here are the stored format.
"""

import json
from collections import Counter, defaultdict
from collections.abc import Container, Iterable, Mapping
from typing import Annotated, Any, Literal, Self

import xxhash
from pydantic import BaseModel, Field, ValidationError

from trainer.config import Config
from trainer.core.errors import UserError
from trainer.core.schema import Precision
from trainer.data.config import DataConfig, ValidFrom
from trainer.data.fingerprint import Fingerprints
from trainer.data.transforms.normalize import Scaling
from trainer.io.stored_json import FileName, first_fault, json_checksum, parse_stored

FORMAT = 2  # the latest; `coordinator.format_of` says which models need it
MANIFEST = "manifest.json"
MISSING = "is missing"

Buffer = bytes | memoryview
ChunkKind = Literal["rows", "unknown", "counts", "texts"]
# Kernels take these numbers, so each must fit its machine type.
Total = Annotated[int, Field(ge=0, lt=2**62)]
Positive = Annotated[Total, Field(gt=0)]
_Int32 = Annotated[int, Field(ge=-(2**31), lt=2**31)]
_Int64 = Annotated[int, Field(ge=-(2**63), lt=2**63)]
SavedHorizon = tuple[_Int32, _Int64, _Int32]  # as in `Horizon`


class CorruptCheckpointError(Exception):
    """A file is missing or damaged. `args` are its name, as in `File.file`, and the fault."""


def folder_name(step: int) -> str:
    return f"step-{step:012}"


def checksum(data: Buffer) -> str:
    return xxhash.xxh3_64_hexdigest(data)


class File(BaseModel):
    """A file of tensors or of items. Its name is relative to the folder of all checkpoints."""

    file: FileName
    bytes: Total
    checksum: str

    @staticmethod
    def of(name: str, data: Buffer) -> "File":
        return File(file=name, bytes=len(data), checksum=checksum(data))


class Chunk(File):
    """A file with some rows of one table: their `ids`, `weights` and optimizer state.

    A keyed table also has chunks of other kinds, which `keyed.py` describes.
    """

    table: str
    kind: ChunkKind = "rows"
    rows: Positive  # how many it has
    ids: tuple[Total, Total]  # a half-open range that contains all its ids or, if keyed, hashes
    columns: tuple[Total, Total]  # half-open


def check_layer(chunks: Iterable[Chunk], dims: Mapping[str, int], keyed: Container[str]) -> None:
    """Raise `ValueError` unless one save's chunks suit their tables, and cover all columns."""
    columns = defaultdict[str, set[tuple[int, int]]](set)
    for chunk in chunks:
        if chunk.table not in dims or (chunk.kind != "rows" and chunk.table not in keyed):
            raise ValueError(f"{chunk.file} belongs to none of its tables")
        columns[chunk.table].add(chunk.columns)
    for name, ranges in columns.items():
        starts, stops = zip(*sorted(ranges), strict=True)
        if (*starts, dims[name]) != (0, *stops) or (name in keyed and len(ranges) > 1):
            raise ValueError(f"the chunks of the table {name!r} do not have each column once")


class SavedTable(BaseModel):
    """A table's shape and initialiser. A row in no chunk has its initial value and zero state."""

    rows: Total  # if it is keyed, the ids that have a row
    dim: int
    init_scale: float
    precision: Precision = "fp32"
    trained_rows: Total | None = None
    horizon: SavedHorizon | None = None  # only a keyed table has one

    @property
    def scored_rows(self) -> int:
        """The rows that a scorer numbers. A keyed table's first is that of the unknown ids."""
        return self.rows + 1 if self.horizon else self.rows


class Progress(BaseModel):
    """How far the run has come, counted across resumes."""

    step: Total = 0
    samples: Total = 0
    seconds: float = 0  # spent training
    restarts: Total = 0
    validations: Total = 0  # how many there were at earlier steps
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
    epoch_steps: Positive
    updates: Total  # the sparse optimizer's steps, including those before a warm start
    earlier_steps: Total = 0  # of the runs that warm starts have led from to this one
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
    def run_config(self) -> Config:
        """`config` with the defaults of any keys that were added since it was saved."""
        return Config.model_validate(self.config)

    @property
    def files(self) -> list[File]:
        """Every file that a restore needs, including those of earlier saves in its chain."""
        chunks = (chunk for layer in self.layers for chunk in layer)
        return [self.dense, *self.random, *chunks, *filter(None, [self.catalogue])]

    def encode(self) -> bytes:
        """Return the JSON, with a checksum of its own content."""
        body = self.model_dump(mode="json")
        head = {"format": self.format, "checksum": json_checksum(body)}
        return json.dumps(head | body, indent=1).encode()

    @classmethod
    def decode(cls, data: memoryview, name: str) -> Self:
        """Parse and verify what `encode` wrote. `name` is the file's, for error messages.

        One that matches its checksum and yet makes no sense is a `UserError`, and not damage. It
        may be a later release's, so no resume must pass it over and then remove it.
        """
        try:
            body = parse_stored(data, FORMAT, f"The checkpoint {name}")
        except UserError:
            raise
        except ValueError:
            raise CorruptCheckpointError(name, "is not a manifest") from None
        if body.pop("checksum", None) != json_checksum(body):
            raise CorruptCheckpointError(name, "does not match its checksum")
        try:
            manifest = cls.model_validate(body)
            manifest._check()
        except ValueError as error:
            fault = first_fault(error) if isinstance(error, ValidationError) else error
            raise UserError(
                f"The checkpoint {name} cannot be read: {fault}. If a later release of Shardline "
                "wrote it, upgrade. If it was edited, put the original back."
            ) from None
        return manifest

    def _check(self) -> None:
        """Raise `ValueError` if its parts contradict each other."""
        config = self.run_config
        if self.tables.keys() != config.tables.keys():
            raise ValueError("its tables are not those of its config")
        keyed = config.input_schema.keyed
        chunks = [chunk for layer in self.layers for chunk in layer]
        for layer in self.layers:
            check_layer(layer, {name: table.dim for name, table in self.tables.items()}, keyed)
        listed = Counter[str]()
        for chunk in chunks:
            listed[chunk.table] += chunk.rows * (chunk.kind == "rows")
            is_beyond = chunk.table not in keyed and chunk.ids[1] > self.tables[chunk.table].rows
            if is_beyond or chunk.ids[0] >= chunk.ids[1] or chunk.rows > chunk.bytes:
                raise ValueError(f"{chunk.file} has rows that its table or its bytes cannot hold")
        for name, saved in self.tables.items():
            table = config.tables[name]
            has_rows = saved.rows <= listed[name] if table.is_keyed else saved.rows == table.rows
            form = saved.dim, saved.precision, bool(saved.horizon)
            if not has_rows or form != (table.dim, table.precision, table.is_keyed):
                raise ValueError(f"the table {name!r} is not as its config and its chunks have it")
        if keyed and self.earlier_steps + self.step >= 2**31:
            raise ValueError("its step is beyond what a keyed table can count")
        if any(feature.lacks_boundaries for feature in config.features.values()):
            raise ValueError("a feature has buckets and no boundaries")
        if config.retrieval and not self.catalogue:
            raise ValueError("it has no catalogue of items")
        self._check_scaling(config.data)

    def _check_scaling(self, data: DataConfig) -> None:
        expected = None
        if data.dense and data.dense_transform != "none":
            vectors = {data.dense.index(name): x for name, x in data.vector_widths.items()}
            expected = len(data.dense), len(data.dense), vectors
        scaling = self.scaling
        if expected != (scaling and (len(scaling.mean), len(scaling.std), scaling.vectors)):
            raise ValueError("its scaling does not fit its dense columns")
