"""Scores a request's pieces on a GPU: one copy in, the lookups, a CUDA graph, and one copy out.

A graph reads its weights and inputs from fixed addresses. So all versions of a model share one
`_Runner` that owns those, and take turns. A version's weights are copied in when its turn comes
after another's, which takes microseconds.
"""

import math
import threading
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Self

import numpy as np
import torch
from torch import Tensor

from trainer.core.errors import UserError
from trainer.data.records.collation import InputArrays
from trainer.runtime.cuda_graph import Graph
from trainer.runtime.gpus import missing_build_tool
from trainer.serving import gpu_kernels
from trainer.serving.cpu import HostLookup, fill_plain_inputs, most_rows
from trainer.serving.lookup_kernels import stage
from trainer.serving.program import Program
from trainer.serving.requests import Piece
from trainer.serving.spec import ExportSpec
from trainer.serving.tables import CPU, Table, describe

TABLES_SHARE = 0.8  # of the GPU's free memory; the rest is for graphs and updates
LEAST_ROWS = 32  # of a graph
STAGED_WORDS = 2**16  # at first; the buffers grow as requests need

_CAPTURING = threading.Lock()  # a capture waits for the whole device, which would ruin another


class GpuEngine:
    """The `Engine` of a GPU. The tables that have no room there are looked up on the CPU."""

    def __init__(self, runner: "_Runner", program: Program, tables: Mapping[str, Table]) -> None:
        self.program = program
        self.tables = tables
        self.most_rows = runner.sizes[-1]
        self._runner = runner
        each = list(tables.values())
        self.on_host = HostLookup(each) if any(x.device == CPU for x in each) else None
        first, second = (x.view(np.int64) for x in describe(each, runner.device))
        self.described = (
            torch.tensor(first).to(runner.device),
            torch.tensor(second).to(runner.device),
        )
        # The runner has a stream of its own, which must find all of this in place.
        torch.cuda.current_stream(runner.device).synchronize()

    @classmethod
    def of(
        cls,
        spec: ExportSpec,
        program: Program,
        tables: Mapping[str, Table],
        device: torch.device,
        like: object,
    ) -> Self:
        """Copy the tables to the GPU, the smallest first. `like` may be an earlier engine."""
        if missing := missing_build_tool():  # Triton needs them
            raise UserError(f"{missing} Or choose the device cpu.")
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        room = TABLES_SHARE * (torch.cuda.mem_get_info(device)[0] + cached)
        placed = dict(tables)
        for table in sorted(tables.values(), key=lambda table: table.bytes):
            room -= table.bytes
            placed[table.name] = table.on(device) if room >= 0 else table
        if left := [name for name, table in placed.items() if table.device == CPU]:
            message = (
                f"The GPU has no room for the tables {', '.join(left)}, so the CPU reads them."
            )
            warnings.warn(message, stacklevel=2)
        if isinstance(like, GpuEngine) and like.program.graph is program.graph:
            return cls(like._runner, program, placed)
        return cls(_Runner(spec, program, device), program, placed)

    def __call__(self, piece: Piece) -> Tensor:
        return self._runner(self, piece)

    def replaced(self, program: Program, tables: Mapping[str, Table]) -> Self:
        return type(self)(self._runner, program, tables)

    def warm_up(self) -> None:
        self._runner.capture_all()


class Staging:
    """The bags of a piece, put together in one buffer that reaches the device in one copy."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._allocate(STAGED_WORDS)

    def send(self, sides: Sequence[tuple[np.ndarray, InputArrays]]) -> list[gpu_kernels.StagedBags]:
        """Start to copy each side's `FEATURE` records and batch. Return where they will lie."""
        places = []
        end = 0
        for features, batch in sides:
            offsets = end + features.nbytes // 8
            ids = offsets + batch.lengths.size + 1
            places.append(gpu_kernels.StagedBags(end, offsets, ids, ids + len(batch.ids)))
            end = ids + len(batch.ids) + (len(batch.weights) + 1) // 2
        if end > len(self._words):
            self._allocate(2 * end)
        for (features, batch), at in zip(sides, places, strict=True):
            stage(self._words, at.features, features.view(np.int64), *batch[1:])
        self.staged[:end].copy_(self._host[:end], non_blocking=True)
        return places

    def _allocate(self, words: int) -> None:
        self._host = torch.empty(words, dtype=torch.int64, pin_memory=self._device != CPU)
        self._words = self._host.numpy()
        self.staged = torch.empty_like(self._host, device=self._device)


class _Runner:
    """A model's buffers on the GPU, and its graph for each of some numbers of rows."""

    def __init__(self, spec: ExportSpec, program: Program, device: torch.device) -> None:
        self.device = device
        self.sizes = _sizes(most_rows(spec))
        self._lock = threading.Lock()
        self._stream = torch.cuda.Stream(device)
        self._staging = Staging(device)
        self._program = replace(program, weights=tuple(x.clone() for x in program.weights))
        self._loaded = program.weights
        self._graphs: dict[int, Callable[[], Sequence[Tensor]]] = {}
        self._widest = max((table.dim for table in spec.tables.values()), default=1)
        self._sequences = len(spec.sequences)
        floats = 2 + self._sequences
        shapes = [(self.sizes[-1], *shape) for shape in spec.input_shapes]
        # The graphs copy in the inputs that no table gives.
        self._embeddings = [torch.zeros(shape, device=device) for shape in shapes[1:floats]]
        self._plain = [
            torch.zeros(shapes[0], pin_memory=True),
            *(torch.zeros(x, dtype=torch.int64, pin_memory=True) for x in shapes[floats:]),
        ]
        self._plain_arrays = [x.numpy() for x in self._plain]
        targets = [(x.data_ptr(), math.prod(x.shape[1:])) for x in self._embeddings]
        self._targets = torch.tensor(targets, device=device)

    def __call__(self, engine: GpuEngine, piece: Piece) -> Tensor:
        rows = piece.rows
        size = next(size for size in self.sizes if size >= rows)
        with self._lock, self._stream:
            try:
                graph = self._graph(size)
                if self._loaded is not engine.program.weights:
                    torch._foreach_copy_(self._program.weights, engine.program.weights)
                    self._loaded = engine.program.weights
                self._look_up(engine, piece)
                dense, *integers = (x[:rows] for x in self._plain_arrays)
                fill_plain_inputs(piece, dense, integers, self._sequences)
                for array in self._plain_arrays:
                    array[rows:size] = 0
                return graph()[0][:rows].cpu()
            except BaseException:
                self._stream.synchronize()  # the next request overwrites what it may be reading
                raise

    def capture_all(self) -> None:
        for size in reversed(self.sizes):
            with self._lock, self._stream:
                self._graph(size)

    def _look_up(self, engine: GpuEngine, piece: Piece) -> None:
        if engine.on_host:  # the kernels then overwrite the columns of the other tables
            found = [torch.empty(piece.rows, *x.shape[1:]) for x in self._embeddings]
            engine.on_host(piece, found)
            for buffer, values in zip(self._embeddings, found, strict=True):
                buffer[: piece.rows].copy_(values)
        sides = [(side.features, batch) for side, batch in piece.batches if len(side.features)]
        for (features, batch), at in zip(sides, self._staging.send(sides), strict=True):
            shape = len(features), batch.lengths.shape[1]
            outputs = self._targets, piece.rows, self._widest
            gpu_kernels.look_up(self._staging.staged, at, shape, engine.described, *outputs)

    def _graph(self, size: int) -> Callable[[], Sequence[Tensor]]:
        """Return the dense model for the first `size` rows of the buffers."""
        if size in self._graphs:
            return self._graphs[size]

        # Not a closure over `self`: that cycle would keep a replaced model's buffers on the GPU.
        plain, embeddings = ([x[:size] for x in kind] for kind in (self._plain, self._embeddings))
        run = partial(_dense_pass, self._program, plain, embeddings, self.device)
        with _CAPTURING:
            self._graphs[size] = run if self._program.reads_values else Graph(run, [])
        return self._graphs[size]


def _dense_pass(
    program: Program, plain: Sequence[Tensor], embeddings: Sequence[Tensor], device: torch.device
) -> list[Tensor]:
    dense, *integers = (x.to(device, non_blocking=True) for x in plain)
    return [program([dense, *embeddings, *integers])]


def _sizes(most: int) -> list[int]:
    """Return the numbers of rows that requests are padded to, each 1.5 times the last at most."""
    sizes = (
        LEAST_ROWS * 2**power * halves // 2
        for power in range(most.bit_length())
        for halves in (2, 3)
    )
    return [*(size for size in sizes if size < most), most]
