"""Reads and writes safetensors files without a copy: tensors are views of the file's own bytes.

The safetensors library would copy them on the way in and out, and hold up the training thread
meanwhile.
"""

import json
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from trainer.checkpoint.manifest import MISSING, CorruptCheckpointError, File, checksum
from trainer.core import stalls
from trainer.io.folder import Folder, failure
from trainer.io.outage import storage_threads
from trainer.io.tensor_header import read_header

ALIGNMENT = 64
READERS = 8

DTYPE_CODES = {
    "I64": torch.int64,
    "F64": torch.float64,
    "I32": torch.int32,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}
_NAMES = {dtype: name for name, dtype in DTYPE_CODES.items()}

_File = TypeVar("_File", bound=File)


class FileLayout:
    """The header and total `bytes` of a file of tensors with the shapes and dtypes of `like`."""

    def __init__(self, like: Mapping[str, Tensor]) -> None:
        entries = {}
        self._tensors: dict[str, tuple[slice, torch.dtype, torch.Size]] = {}  # behind the header
        end = 0
        # The widest dtypes come first, so that every tensor is aligned.
        for name, tensor in sorted(like.items(), key=lambda item: -item[1].element_size()):
            span = [end, end + tensor.nbytes]
            end += tensor.nbytes
            shape = list(tensor.shape)
            entries[name] = {"dtype": _NAMES[tensor.dtype], "shape": shape, "data_offsets": span}
            self._tensors[name] = slice(*span), tensor.dtype, tensor.shape
        text = json.dumps(entries).encode()
        text += b" " * (-(8 + len(text)) % ALIGNMENT)
        self._header = len(text).to_bytes(8, "little") + text
        self.bytes = len(self._header) + end

    def place(self, memory: Tensor) -> dict[str, Tensor]:
        """Write the header into the uint8 `memory`, which is in RAM, and return its `views`."""
        memory.numpy().data[: len(self._header)] = self._header
        return self.views(memory)

    def views(self, memory: Tensor) -> dict[str, Tensor]:
        """Return each tensor as a view of the file's uint8 `memory`, on any device."""
        data = memory[len(self._header) :]
        return {
            name: data[span].view(dtype).view(shape)
            for name, (span, dtype, shape) in self._tensors.items()
        }


def read_file(folder: Folder, file: File) -> dict[str, Tensor]:
    """Return a file's tensors. Raise `CorruptCheckpointError` if it is missing or altered."""
    data = read_verified(folder, file)
    try:
        return _views(torch.from_numpy(np.frombuffer(data, np.uint8)))
    except ValueError as error:
        raise CorruptCheckpointError(file.file, f"is malformed: {error}") from None


def read_verified(folder: Folder, file: File) -> memoryview:
    """Return the bytes of any file of a checkpoint, or raise as `read_file` does."""
    try:
        with stalls.timed():
            data = folder.read(file.file)
    except FileNotFoundError:
        raise CorruptCheckpointError(file.file, MISSING) from None
    except OSError as error:  # the file may be intact, so do not fall back to an older checkpoint
        raise failure(f"Cannot read {folder.path(file.file)}", error) from None
    if checksum(data) != file.checksum:
        raise CorruptCheckpointError(file.file, "does not match its checksum")
    return data


def read_ahead(
    files: Iterable[_File], read: Callable[[_File], dict[str, Tensor]], memory: int
) -> Iterator[dict[str, Tensor]]:
    """Yield each file's tensors in order, while threads `read` up to `memory` bytes ahead."""
    ahead: deque[tuple[int, Future[dict[str, Tensor]]]] = deque()
    with storage_threads(READERS, "restore") as readers:
        for file in files:
            while ahead and (
                len(ahead) == READERS or sum(size for size, _ in ahead) + file.bytes > memory
            ):
                yield ahead.popleft()[1].result()
            ahead.append((file.bytes, readers.submit(read, file)))
        while ahead:
            yield ahead.popleft()[1].result()


def _views(memory: Tensor) -> dict[str, Tensor]:
    return {
        name: memory[entry.bytes].view(DTYPE_CODES[entry.dtype]).view(entry.shape)
        for name, entry in read_header(memory.numpy().data).items()
    }
