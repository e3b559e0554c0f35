"""Scores a request's pieces on the CPU, on the caller's thread."""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol, Self

import numpy as np
import torch
from torch import Tensor

from trainer.serving.lookup_kernels import look_up
from trainer.serving.program import Program
from trainer.serving.requests import Piece
from trainer.serving.spec import ExportSpec
from trainer.serving.tables import CPU, Table, describe

# A piece has at most so many rows, and so many places in its sequences.
MAX_ROWS = 1024
MAX_TOKENS = 2**16

_NO_WEIGHTS = np.zeros(0, np.float32)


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
        """Do whatever the first request of some size would have to wait for."""


class CpuEngine:
    """The `Engine` of the CPU. It has no state, so any number of threads may call it at once."""

    def __init__(self, spec: ExportSpec, program: Program, tables: Mapping[str, Table]) -> None:
        self.program = program
        self.tables = tables
        self.most_rows = most_rows(spec)
        self._spec = spec
        self._shapes = spec.input_shapes
        self._sequences = len(spec.sequences)
        self._look_up = HostLookup(list(tables.values()))

    def __call__(self, piece: Piece) -> Tensor:
        floats = 2 + self._sequences
        inputs = [
            np.empty((piece.rows, *shape), np.float32 if n < floats else np.int64)
            for n, shape in enumerate(self._shapes)
        ]
        fill_plain_inputs(piece, inputs[0], inputs[floats:], self._sequences)
        self._look_up(piece, inputs[1:floats])
        return self.program(list(map(torch.from_numpy, inputs)))

    def replaced(self, program: Program, tables: Mapping[str, Table]) -> Self:
        return type(self)(self._spec, program, tables)

    def warm_up(self) -> None:
        """Nothing here depends on a request's size."""


class HostLookup:
    """Looks up the features of those tables that are in the host's memory, and skips the others."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self._tables = tables  # the records below point into them
        self._described = describe(tables, CPU)

    def __call__(self, piece: Piece, embeddings: Sequence[np.ndarray]) -> None:
        """Fill the pooled features [rows, width], and then each sequence [rows, length, dim]."""
        targets = np.array([(x.ctypes.data, math.prod(x.shape[1:])) for x in embeddings])
        for side, batch in piece.batches:
            # Ids are always int64, so that the kernel is compiled only once.
            ids = batch.array("ids").astype(np.int64, copy=False)
            weights = _NO_WEIGHTS if batch.layout.weights is None else batch.array("id_weights")
            bags = batch.array("lengths"), ids, weights
            look_up(side.features, *self._described, *bags, targets, piece.rows)


def most_rows(spec: ExportSpec) -> int:
    tokens = sum(x.max_length or 0 for x in spec.sequences)
    return max(min(MAX_ROWS, MAX_TOKENS // max(tokens, 1)), 1)


def fill_plain_inputs(
    piece: Piece, dense: np.ndarray, integers: Sequence[np.ndarray], sequences: int
) -> None:
    """Write the inputs that no table gives. `integers` are the sequences' lengths and any times."""
    for side, batch in piece.batches:
        if len(side.dense) == dense.shape[1]:
            dense[:] = batch.array("dense")
        elif len(side.dense):
            dense[:, side.dense] = batch.array("dense")
        for sequence, feature in side.lengths:
            integers[sequence][:] = batch.array("lengths")[feature]
        for timed, feature in side.times:
            times = integers[sequences + timed]
            lengths, seconds = batch.bags(feature)
            padded = np.zeros((len(lengths), times.shape[1]), np.int64)
            padded[np.arange(times.shape[1]) < lengths[:, None]] = seconds
            times[:] = padded
