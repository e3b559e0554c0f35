"""What a checkpoint holds. A folder is a checkpoint once it has a manifest, which comes last."""

from typing import Any, Literal

from pydantic import BaseModel

from trainer.data.scaling import Scaling

MANIFEST = "manifest.json"
DENSE = "dense.safetensors"


class Chunk(BaseModel):
    """A safetensors file of some rows of one table: `ids`, `weights` and the optimizer's state."""

    table: str
    file: str
    rows: int
    columns: tuple[int, int]


class Table(BaseModel):
    """A row or column that is in no chunk still has its initial value, and no optimizer state."""

    rows: int
    dim: int
    init_scale: float


class Manifest(BaseModel):
    format: Literal[1] = 1
    step: int
    samples: int
    seed: int
    tables: dict[str, Table]
    chunks: list[Chunk]
    scaling: Scaling | None
    config: dict[str, Any]
