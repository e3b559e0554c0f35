"""Reads an export's `spec.json`, and makes of it the encoder and the task that training had."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, Field, ValidationError, model_validator

from trainer.checkpoint.manifest import File, Total
from trainer.core.errors import UserError
from trainer.core.schema import NONE, FeatureConfig, Precision, TableConfig
from trainer.data.config import ColumnType
from trainer.data.transforms.columns import Carried, times_column
from trainer.data.transforms.derivation import Derivation
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.normalize import Scaling
from trainer.inference.inputs.separators import Separators
from trainer.io.folder import Folder, failure, reason
from trainer.io.paths import local_path
from trainer.io.stored_json import FileName, first_fault, json_checksum, parse_stored

SPEC = "spec.json"
FORMAT = 2  # the latest


def is_export(location: str) -> bool:
    try:
        return Folder(location).has(SPEC)
    except OSError as error:
        raise failure(f"Cannot read {location}", error) from None


@contextmanager
def refusing_damage(path: Path, *kinds: type[Exception]) -> Iterator[None]:
    """Turn whatever goes wrong in making sense of an export's file into a `UserError`."""
    faults: tuple[type[Exception], ...]
    faults = OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, *kinds
    try:
        yield
    except UserError:
        raise
    except faults as error:
        fault = f"is damaged: {error!s:.300}"
        if isinstance(error, FileNotFoundError):
            fault = "is missing"
        elif isinstance(error, OSError):
            fault = f"cannot be read: {reason(error)}"
        elif isinstance(error, ValidationError):
            fault = f"is damaged: {first_fault(error)}"
        remedy = "Copy the export again, or write it anew."
        raise UserError(f"{path} {fault.rstrip('.')}. {remedy}") from None


class FeatureEntry(FeatureConfig):
    """A feature as the config had it. Format 1 calls it by its column."""

    name: str

    @model_validator(mode="before")
    @classmethod
    def _as_in_config(cls, entry: Any) -> Any:
        entry = {"name": entry["column"], **entry}
        declared = entry.pop("declared_none", [])
        return entry | dict.fromkeys(declared, NONE)

    @model_validator(mode="after")
    def _check_boundaries(self) -> Self:
        if self.lacks_boundaries:
            raise ValueError("it has buckets and no boundaries")
        return self


class Standard(BaseModel):
    mean: list[float]
    std: list[float]


class DenseEntry(BaseModel):
    columns: list[str]
    vectors: dict[str, Annotated[int, Field(gt=0, le=2**20)]] = {}
    scaling: Standard | None


class Initial(BaseModel):
    key: str  # hexadecimal
    scale: float
    precision: Precision


class TableEntry(BaseModel):
    rows: Total
    dim: int
    ids: Literal["hash", "direct", "keyed"]
    precision: Literal["fp32", "fp16", "int8"]
    whole: bool
    files: list[FileName]
    initial: Initial | None = None
    unknown: list[float] | None = None

    @property
    def config(self) -> TableConfig:
        """As much of its config as an encoder needs."""
        if self.ids == "keyed":
            return TableConfig(dim=self.dim)
        return TableConfig(rows=self.rows, dim=self.dim, ids=self.ids)


class InputEntry(BaseModel):
    name: str
    shape: list[int | None]


class ModelEntry(BaseModel):
    file: FileName
    inputs: list[InputEntry]
    trims: bool = False  # it takes sequences that are padded to less than their `max_length`


class RetrievalEntry(BaseModel):
    file: FileName
    items: int
    width: int
    seen: FeatureEntry | None


class ExportSpec(BaseModel):
    """The keys of `spec.json`, which docs/reference/formats.md explains."""

    format: Literal[1, 2]
    step: Total
    labels: Annotated[list[str], Field(min_length=1)]
    tasks: list[dict[str, Any]] | None = None
    derive: dict[str, str] = {}
    types: dict[str, ColumnType] = {}
    dense: DenseEntry
    features: list[FeatureEntry]
    lists: list[str] | None = None
    signs_in_ids: dict[str, str] = {}
    optional: list[str] = []
    gpu_precision: Literal["fp32", "bf16"] = "fp32"
    retrieval: RetrievalEntry | None = None
    model: ModelEntry
    tables: dict[str, TableEntry]
    files: list[File] = []  # all that is loaded; earlier releases listed none

    @classmethod
    def read(cls, folder: Path) -> Self:
        if not folder.is_dir():
            raise UserError(f"{folder} is no folder. Give one that `shardline export` has written.")
        with refusing_damage(folder / SPEC):
            entries = parse_stored((folder / SPEC).read_bytes(), FORMAT, str(folder / SPEC))
            if "checksum" in entries and entries.pop("checksum") != json_checksum(entries):
                raise ValueError("it does not match its checksum")
            json.dumps(entries, ensure_ascii=False).encode()  # Arrow takes no half of a character
            return cls.model_validate(entries)

    @model_validator(mode="after")
    def _check(self) -> Self:
        """Kernels write the model's inputs by address, so their sizes must be beyond doubt."""
        dense = self.dense
        if dense.scaling and {len(dense.scaling.mean), len(dense.scaling.std)} != {
            len(dense.columns)
        }:
            raise ValueError("the scaling does not fit the dense columns")
        if len({x.name for x in self.features}) < len(self.features):
            raise ValueError("two features have one name")
        if [x.shape[1:] for x in self.model.inputs] != self.input_shapes:
            raise ValueError("the model's inputs do not fit its features")
        return self

    @property
    def sequences(self) -> list[FeatureEntry]:
        return [feature for feature in self.features if feature.is_sequence]

    @property
    def dense_owners(self) -> list[str]:
        """The column that each number of the model's dense input comes from."""
        dense = self.dense
        values = [name for name in dense.columns for _ in range(dense.vectors.get(name, 1))]
        return values + dense.columns if dense.scaling else values

    @property
    def input_shapes(self) -> list[list[int]]:
        """The shape of one sample in each of the model's inputs."""
        pooled = sum(self.tables[x.table].dim for x in self.features if not x.is_sequence)
        return [
            [len(self.dense_owners)],
            [pooled],
            *([x.max_length or 0, self.tables[x.table].dim] for x in self.sequences),
            *([] for _ in self.sequences),
            *([x.max_length or 0] for x in self.sequences if x.times),
        ]

    def without_weights(self) -> object:
        """Return all that training does not change, by which two versions are of one model."""
        changing: dict[str, Any] = dict.fromkeys(["step", "tables", "files"], True)
        tables = [(name, table.config) for name, table in self.tables.items()]
        return self.model_dump(exclude=changing | {"retrieval": {"items"}}), tables

    def scaling_of(self, columns: tuple[str, ...]) -> Scaling | None:
        """Return the scaling of some of the dense columns."""
        if not (standard := self.dense.scaling):
            return None
        indices = list(map(self.dense.columns.index, columns))
        return Scaling([standard.mean[n] for n in indices], [standard.std[n] for n in indices])

    def separators(self) -> Separators:
        """Without `lists`, those are the features whose settings make sense only for lists."""
        lists = self.lists
        if lists is None:
            unsplit = (x for x in self.features if not x.separator)
            lists = [x.name for x in unsplit if x.max_length or x.pooling != "sum"]
        return Separators({x.name: x for x in self.features}, lists, self.signs_in_ids)

    def columns_in_doubt(self) -> list[str]:
        """Return the columns of ids that may have had lists in training, for all that it says."""
        if self.lists is not None:
            return []
        lists = self.separators().lists
        unsplit = (x for x in self.features if not (x.separator or x.name in lists))
        return [x.column_or(x.name) for x in unsplit if not x.bucket_count]

    def encoder(self, with_seen: bool) -> Encoder:
        """Return the encoder of the model's inputs and, if wanted, of the items that were seen."""
        carried = [times_column(x.name, x) for x in self.features if x.times]
        if with_seen and self.retrieval and self.retrieval.seen:
            carried.append(Carried("seen", f"tasks.{self.labels[0]}.seen", self.retrieval.seen))
        return Encoder(
            labels=(),
            dense=tuple(self.dense.columns),
            features=tuple((x.name, x, self.tables[x.table].config) for x in self.features),
            lists=tuple(self.separators().lists),
            vectors=tuple(self.dense.vectors.items()),
            derivation=Derivation(tuple(self.derive.items()), None, tuple(self.types.items())),
            carried=tuple(carried),
            packs=True,
        )


def local_folder(location: str | Path) -> Path:
    """Return an export's folder, which must be local, as its tables are mapped into memory."""
    if path := local_path(str(location)):
        return path
    raise UserError(f"{location}: an export is mapped into memory. Copy it to a local disk.")
