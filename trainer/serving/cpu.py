"""Scores a request's pieces on the CPU, on the caller's thread."""

from collections.abc import Mapping, Sequence
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from trainer.ops.sequences import LEAST_TOKENS
from trainer.serving.lookup_kernels import look_up
from trainer.serving.program import Program
from trainer.serving.requests import Piece
from trainer.serving.spec import ExportSpec
from trainer.serving.tables import CPU, Table, describe

# A piece has at most so many rows, and so many places in its sequences.
MAX_ROWS = 1024
MAX_TOKENS = 2**16
TOUCHED_BYTES = 2**30  # of the smallest tables, which a warm-up brings into memory


class Engine(Protocol):
    """One version's dense model and tables, ready to score on some device."""

    program: Program
    tables: Mapping[str, Table]
    most_rows: int  # of a piece

    def __call__(self, piece: Piece) -> Tensor:
        """Return the fp32 logits [rows, outputs] or query vectors [rows, width], on the host."""

    def replaced(self, program: Program, tables: Mapping[str, Table]) -> Self:
        """Return the engine of a later version of the same model."""

    def warm_up(self) -> None:
        """Do now what the first requests would have to wait for."""


class CpuEngine:
    """The `Engine` of the CPU. It has no state, so any number of threads may call it at once."""

    def __init__(self, spec: ExportSpec, program: Program, tables: Mapping[str, Table]) -> None:
        self.program = program
        self.tables = tables
        self.most_rows = most_rows(spec)
        self._spec = spec
        self._shapes = spec.input_shapes
        self._sequences = len(spec.sequences)
        self._trims = spec.model.trims
        self._timed = [n for n, x in enumerate(spec.sequences) if x.times]
        self._look_up = HostLookup(list(tables.values()))

    def __call__(self, piece: Piece) -> Tensor:
        shapes = self._trimmed(piece) if self._trims else self._shapes
        floats = 2 + self._sequences
        arrays = [
            np.empty((piece.rows, *shape), np.float32 if n < floats else np.int64)
            for n, shape in enumerate(shapes)
        ]
        inputs = list(map(torch.from_numpy, arrays))
        fill_plain_inputs(piece, arrays[0], arrays[floats:], self._sequences)
        self._look_up(piece, inputs[1:floats])
        with torch.inference_mode():  # which spares each operator autograd's bookkeeping
            return self.program(inputs)

    def _trimmed(self, piece: Piece) -> list[list[int]]:
        """Return the inputs' shapes, with each sequence only as long as its longest here."""
        shapes = self._shapes.copy()
        for side, batch in piece.batches:
            for sequence, feature in side.lengths:
                most, dim = shapes[2 + sequence]
                longest = max(int(batch.lengths[feature].max()), LEAST_TOKENS)
                shapes[2 + sequence] = [min(longest, most), dim]
        shapes[2 + 2 * self._sequences :] = [shapes[2 + n][:1] for n in self._timed]
        return shapes

    def replaced(self, program: Program, tables: Mapping[str, Table]) -> Self:
        return type(self)(self._spec, program, tables)

    def warm_up(self) -> None:
        room = TOUCHED_BYTES
        for table in sorted(self.tables.values(), key=lambda table: table.bytes):
            room -= table.bytes
            if room >= 0:
                table.touch()


class HostLookup:
    """Looks up the features of those tables that are in the host's memory, and skips the others."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables  # the records below point into them
        self._described = describe(tables, CPU)

    def __call__(self, piece: Piece, embeddings: Sequence[Tensor]) -> None:
        """Fill the pooled features [rows, width], and then each sequence [rows, length, dim]."""
        targets = np.array([(x.data_ptr(), x.numel() // piece.rows) for x in embeddings])
        for side, batch in piece.batches:
            look_up(side.features, *self._described, *batch[1:], targets, piece.rows)


def most_rows(spec: ExportSpec) -> int:
    tokens = sum(x.max_length or 0 for x in spec.sequences)
    return max(min(MAX_ROWS, MAX_TOKENS // max(tokens, 1)), 1)


def fill_plain_inputs(
    piece: Piece, dense: np.ndarray, integers: Sequence[np.ndarray], sequences: int
) -> None:
    """Write the inputs that no table gives. `integers` are the sequences' lengths and any times."""
    for side, batch in piece.batches:
        if batch.dense.size:
            dense[:, side.dense] = batch.dense
        for sequence, feature in side.lengths:
            integers[sequence][:] = batch.lengths[feature]
        for timed, feature in side.times:
            times = integers[sequences + timed]
            lengths = batch.lengths[feature]
            padded = np.zeros((len(lengths), times.shape[1]), np.int64)
            padded[np.arange(times.shape[1]) < lengths[:, None]] = batch.of_feature(feature)
            times[:] = padded
