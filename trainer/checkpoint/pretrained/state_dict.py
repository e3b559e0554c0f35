"""Reads a table's weights from a state dict: a safetensors file, or one that `torch.save` wrote.

Both hold each tensor's bytes as they lie in memory. So only the index is parsed, and the rows are
read from the file in blocks, on a disk or in an object store.
"""

import json
import pickle
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa
import torch
from torch import Tensor

from trainer.checkpoint.tensor_file import DTYPE_CODES
from trainer.core.errors import UserError, suggest
from trainer.core.schema import TableConfig
from trainer.io.object_file import opened

BLOCK_BYTES = 2**24
MAX_HEADER_BYTES = 10**8  # as in the safetensors library


@dataclass(frozen=True)
class StoredMatrix:
    """The `Pretrained` rows in one tensor of a state dict. Its row n is the table's row n."""

    path: str
    key: str
    offset: int  # of its first byte in the file
    like: Tensor  # has its shape, strides and dtype, on the meta device

    @classmethod
    def find(cls, path: str, name: str, table: TableConfig) -> Self:
        """Return the matrix that is meant for a table, or raise if there is none that fits."""
        with opened(path) as file:
            is_safetensors = path.lower().endswith(".safetensors")
            index = _safetensors_index(file, path) if is_safetensors else _torch_index(file, path)
            matrices = {
                key: cls(path, key, offset, like)
                for key, offset, like in index
                if like.dim() == 2 and like.is_floating_point()
            }
            matrix = matrices[_key_for(name, table, path, list(matrices))]
            matrix._check(name, table, file.size())
        return matrix

    def summary(self) -> str:
        return f"the {len(self.like):,} rows of {self.key!r} in {self.path}"

    def blocks(self, rows: range) -> Iterator[tuple[Tensor, Tensor]]:
        count, dim = self.like.shape
        row_bytes = dim * self.like.element_size()
        rows = range(rows.start, min(rows.stop, count))
        at_once = BLOCK_BYTES // row_bytes
        with opened(self.path) as file:
            for start in rows[::at_once]:
                ids = torch.arange(start, min(start + at_once, rows.stop))
                file.seek(self.offset + start * row_bytes)
                data = bytearray(file.read_buffer(len(ids) * row_bytes))
                yield ids, torch.frombuffer(data, dtype=self.like.dtype).view(len(ids), dim)

    def _check(self, name: str, table: TableConfig, file_bytes: int) -> None:
        rows, dim = self.like.shape
        subject = f"tables.{name}.init_from: {self.key!r} in {self.path}"
        if dim != table.dim:
            raise UserError(f"{subject} is {dim} wide. Set tables.{name}.dim to that.")
        if rows > (table.rows or 0):
            raise UserError(f"{subject} has {rows:,} rows. Raise tables.{name}.rows to that.")
        if not self.like.is_contiguous():
            raise UserError(f"{subject} is a view of another tensor. Save its `.contiguous()`.")
        if self.offset + self.like.nbytes > file_bytes:
            raise UserError(f"{subject} reaches past the file's end. Copy the file again.")


def _key_for(name: str, table: TableConfig, path: str, keys: list[str]) -> str:
    """Choose among the matrices. TorchRec calls a table's `...embedding_bags.NAME.weight`."""
    if not keys:
        raise UserError(f"tables.{name}.init_from: {path} holds no matrix of floats.")
    if table.init_key:
        if table.init_key not in keys:
            raise UserError(
                f"tables.{name}.init_key: {path} has no matrix {table.init_key!r}. "
                + suggest(table.init_key, keys)
            )
        return table.init_key
    named = [key for key in keys if f".{key}".removesuffix(".weight").endswith(f".{name}")]
    found, *others = named or keys
    if others:
        listed = ", ".join(map(repr, [found, *others[:19]]))
        raise UserError(
            f"tables.{name}.init_from: {path} has several matrices. Set tables.{name}.init_key to "
            f"one of {listed}{', ...' if others[19:] else '.'}"
        )
    return found


_Index = Iterator[tuple[str, int, Tensor]]  # each tensor's key, offset, and twin on the meta device


def _safetensors_index(file: pa.NativeFile, path: str) -> _Index:
    length = int.from_bytes(file.read(8), "little")
    try:
        entries = json.loads(file.read(length) if length <= MAX_HEADER_BYTES else b"")
        for key, entry in entries.items():
            if key != "__metadata__" and (dtype := DTYPE_CODES.get(entry["dtype"])):
                like = torch.empty(entry["shape"], dtype=dtype, device="meta")
                yield key, 8 + length + entry["data_offsets"][0], like
    except (ValueError, KeyError, TypeError, AttributeError):
        raise UserError(f"{path} is not a safetensors file.") from None


def _torch_index(file: pa.NativeFile, path: str) -> _Index:
    """Loading onto the meta device reads no tensor, and tells where each one's storage is."""
    if file.read(2) != b"PK":
        raise UserError(f"{path} is not a file that `torch.save` wrote, in torch 1.6 or later.")
    file.seek(0)
    try:
        tree = torch.load(file, map_location="meta", weights_only=True)
    except pickle.UnpicklingError:
        raise UserError(
            f"{path} holds other objects than plain tensors, and loading those could run code. "
            "Save a state dict of whole tensors: gather any that are sharded."
        ) from None
    except RuntimeError as error:
        raise UserError(f"{path} cannot be read: {error!s:.200}") from None
    for key, like in _tensors(tree):
        start = like.untyped_storage()._checkpoint_offset
        assert start is not None
        yield key, start + int(like.storage_offset()) * like.element_size(), like


def _tensors(tree: Any, key: str = "") -> Iterator[tuple[str, Tensor]]:
    """Yield the dense tensors in nested dicts, with their keys joined by dots."""
    if isinstance(tree, Mapping):
        for name, branch in tree.items():
            yield from _tensors(branch, f"{key}.{name}" if key else str(name))
    elif isinstance(tree, Tensor) and tree.layout == torch.strided:
        yield key, tree
