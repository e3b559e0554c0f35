"""`Export`, which scores raw columns from an export's folder. Start here.

    columns --RequestReader--> batches --Engine: tables, then the dense model--> logits --> scores

The encoding, its checks and the scores are training's own code, so they are those of `predict`.
"""

import copy
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import Tensor

from trainer.core.errors import RunError, UserError
from trainer.core.hashing import find_keys
from trainer.inference.inputs.columns import check_kept, list_fields
from trainer.inference.inputs.frames import column_list, results_for
from trainer.inference.lists import best_items, index_of
from trainer.inference.options import DEFAULT_TOP, checked_top
from trainer.serving.columns import InputColumn, input_columns
from trainer.serving.cpu import CpuEngine, Engine
from trainer.serving.files import verify_files
from trainer.serving.program import Program
from trainer.serving.requests import Piece, RequestReader
from trainer.serving.spec import SPEC, ExportSpec, RetrievalEntry, local_folder, refusing_damage
from trainer.serving.tables import CPU, Table, TableUpdate
from trainer.tasks.build import exported_task

__all__ = ["Export", "InputColumn", "TableUpdate"]

WARM_UP_ROWS = 64


@dataclass(frozen=True)
class ExportedItems:
    """A retrieval model's items, in rising order of their keys."""

    ids: pa.Array
    keys: np.ndarray  # [items], int64
    vectors: np.ndarray  # [items, width]; a score is the dot product with a query's vector

    @classmethod
    def read(cls, path: Path, entry: RetrievalEntry) -> Self:
        with refusing_damage(path, pa.ArrowException):
            table = pq.ParquetFile(path).read()
            table.validate(full=True)
            if len(table) != entry.items:
                raise ValueError(f"it has {len(table):,} items, and not {entry.items:,}")
            parts = [x.flatten().to_numpy() for x in table["embedding"].chunks]
            vectors = np.concatenate(parts).reshape(entry.items, entry.width)
            ids = table["id"].combine_chunks()
            keys = table["key"].to_numpy()
            if keys.dtype != np.int64 or (keys[1:] <= keys[:-1]).any():
                raise ValueError("its keys are not rising int64 numbers")
            if ids.null_count or pa.types.is_nested(ids.type) or vectors.dtype != np.float32:
                raise ValueError("not each of its items has an id and a vector in fp32")
            return cls(ids, keys, vectors)


class Export:
    """An exported model, ready to score. It never changes, and several threads may call it."""

    step: int  # of training
    labels: tuple[str, ...]
    is_retrieval: bool
    columns: tuple[InputColumn, ...]  # the raw columns that a request has
    outputs: tuple[pa.Field, ...]  # of `predict` or, for a retrieval model, of `recommend`
    items: ExportedItems | None  # of a retrieval model

    def __init__(
        self,
        folder: Path,
        device: torch.device,
        precision: str | None,
        like: "Export | None",
        verify: bool,
    ) -> None:
        """Use `open`."""
        spec = ExportSpec.read(folder)
        verify_files(folder, spec, everything=verify)
        precision = precision or ("fp32" if device == CPU else spec.gpu_precision)
        self.step = spec.step
        self.labels = tuple(spec.labels)
        self.is_retrieval = bool(spec.retrieval)
        self._folder = folder
        with refusing_damage(folder / SPEC):
            self._model = spec.without_weights(), device, precision
            like = like if like and like._model == self._model else None
            self._task = exported_task(spec.labels, spec.tasks)
            self.columns = like.columns if like else input_columns(spec)
            tables = {name: Table.open(folder, name, x) for name, x in spec.tables.items()}
            self._readers: dict[bool, RequestReader] = (
                like._readers
                if like
                else {
                    with_seen: RequestReader(spec, with_seen)
                    for with_seen in {False, self.is_retrieval}
                }
            )
        earlier = like._engine if like else None
        self._model_file = folder / spec.model.file
        self._width = spec.retrieval.width if spec.retrieval else self._task.outputs
        program = Program.read(
            self._model_file, device, precision == "bf16", earlier.program if earlier else None
        )
        self._engine: Engine
        if device == CPU:
            self._engine = CpuEngine(spec, program, tables)
        else:
            from trainer.serving.gpu import GpuEngine  # Triton takes long to import

            self._engine = GpuEngine.of(spec, program, tables, device, earlier)
        self.outputs = tuple(self._task.score_fields)
        self.items = None
        if spec.retrieval:
            self.items = ExportedItems.read(folder / spec.retrieval.file, spec.retrieval)
            self.outputs = tuple(list_fields(self.items.ids))
            vectors = torch.from_numpy(self.items.vectors)
            self._index = index_of(vectors, device)
        self._schema = pa.schema(self.outputs)

    @classmethod
    def open(
        cls,
        folder: str | Path,
        device: str = "cpu",
        like: "Export | None" = None,
        precision: Literal["fp32", "bf16"] | None = None,
        verify: bool = False,
    ) -> Self:
        """Open an export on the device `cpu`, `cuda` or `cuda:N`. Damage is a `UserError`.

        `like` is the export that has been served so far. If it is the same model, all that was
        prepared for it is shared, and only the weights are read. `precision` is that of the linear
        layers: by default fp32 on the CPU, and on a GPU what `predict` takes there. `verify`
        checks every table against its checksum, and not only the smallest.
        """
        return cls(local_folder(folder), _device(device), precision, like, verify)

    def predict(
        self, data: Any, keep: str | Iterable[str] | None = None, *, separator: str | None = None
    ) -> Any:
        """Return the columns to `keep` and the scores, with a row for each of the data's.

        A pandas DataFrame gives one with the same index. Anything else gives an Arrow table. In a
        dict, a single value stands for every row, and so does a list whose only entry is a list.
        """
        self._check_kind(retrieves=False)
        names = column_list(keep)
        if names:
            check_kept(names, self.outputs)

        def table(kept: list[str]) -> pa.Table:
            request = self._readers[False](data, kept, separator)
            scores = [
                pa.RecordBatch.from_arrays(self._task.scores(logits), schema=self._schema)
                for logits in map(self._run, request.pieces(self._engine.most_rows))
            ]
            return self._table(request.kept, scores)

        return results_for(data, names, table)

    def score(self, data: Any, *, separator: str | None = None) -> np.ndarray:
        """Return [rows, outputs]: each label's probability or value, or that of each class."""
        scores = self.predict(data, separator=separator)
        return np.column_stack([scores[name].to_numpy() for name in self._task.output_columns])

    def recommend(
        self,
        data: Any,
        top: int = DEFAULT_TOP,
        keep: str | Iterable[str] | None = None,
        *,
        include_seen: bool = False,
        separator: str | None = None,
    ) -> Any:
        """Return the columns to `keep`, and lists of each row's `top` `items` and their `scores`.

        `data` and the result are as in `predict`.
        """
        self._check_kind(retrieves=True)
        top = checked_top(top)
        names = column_list(keep)
        check_kept(names, self.outputs)

        def table(kept: list[str]) -> pa.Table:
            request = self._readers[not include_seen](data, kept, separator)
            pieces = request.pieces(self._engine.most_rows)
            return self._table(request.kept, [x for each in pieces for x in self._best(each, top)])

        return results_for(data, names, table)

    def queries(self, data: Any, *, separator: str | None = None) -> np.ndarray:
        """Return a retrieval model's query vectors [rows, width], to search `items` with."""
        self._check_kind(retrieves=True)
        assert self.items
        pieces = self._readers[False](data, [], separator).pieces(self._engine.most_rows)
        return np.concatenate([self.items.vectors[:0], *(self._run(x).numpy() for x in pieces)])

    def warm_up(self) -> None:
        """Compile and load all that the first request would otherwise wait for."""
        with self._blaming_the_model():
            self._engine.warm_up()
        blank = self._readers[False].blank(WARM_UP_ROWS)
        for piece in blank.pieces(self._engine.most_rows):
            if self.is_retrieval:
                self._best(piece, 1)
            else:
                self._task.scores(self._run(piece))

    def updated(
        self, step: int, dense: Mapping[str, Tensor], tables: Mapping[str, TableUpdate]
    ) -> Self:
        """Return the export of a later step. This one stays as it is, and may go on serving.

        `dense` is the model's state dict. What is given is copied, so the caller may reuse it.
        """
        if self.is_retrieval:
            raise UserError("A retrieval model takes no updates, as its items' vectors change too.")
        engine = self._engine
        changed = dict(engine.tables)
        for name, update in tables.items():
            if name not in changed:
                raise UserError(f"The update does not fit the export, which has no table {name!r}.")
            changed[name] = changed[name].updated(update)
        later = copy.copy(self)
        later.step = step
        later._engine = engine.replaced(engine.program.with_weights(dense), changed)
        return later

    def _check_kind(self, retrieves: bool) -> None:
        if self.is_retrieval and not retrieves:
            raise UserError(f"{self._folder}: this model retrieves items. Use recommend.")
        if retrieves and not self.is_retrieval:
            raise UserError(
                f"{self._folder}: this model ranks given candidates, and cannot find any. Score "
                "them with predict."
            )

    def _run(self, piece: Piece) -> Tensor:
        """Return the logits [rows, outputs] or the query vectors [rows, width]."""
        with self._blaming_the_model():
            outputs = self._engine(piece)
            if (outputs.shape, outputs.dtype) != ((piece.rows, self._width), torch.float32):
                raise ValueError(f"it does not return [{piece.rows}, {self._width}] in fp32")
        return outputs

    @contextmanager
    def _blaming_the_model(self) -> Iterator[None]:
        """The inputs have been checked, and a graph's operators may raise any kind of error."""
        try:
            yield
        except Exception as error:
            raise RunError(f"{self._model_file} has failed: {error!s:.300}") from error

    def _best(self, piece: Piece, top: int) -> list[pa.RecordBatch]:
        assert self.items
        seen = None
        for side, batch in piece.batches:
            if (feature := side.encoder.index_of("seen")) is not None:
                items = find_keys(self.items.keys, batch.of_feature(feature))
                seen = np.r_[0, batch.lengths[feature].cumsum()], items
        found = best_items(self._index, self.items.ids, self._run(piece), seen, top)
        return [pa.record_batch(lists, schema=self._schema) for _, lists in found]

    def _table(self, kept: Mapping[str, pa.ChunkedArray], parts: list[pa.RecordBatch]) -> pa.Table:
        table = pa.Table.from_batches(parts, self._schema)
        for index, (name, column) in enumerate(kept.items()):
            table = table.add_column(index, name, column)
        return table


def _device(name: str) -> torch.device:
    if name == "cpu":
        return CPU
    found = re.fullmatch(r"cuda(?::(\d+))?", name)
    if not found:
        raise UserError(f"device: give cpu, cuda or cuda:N, not {name!r:.60}.")
    if (index := int(found[1] or 0)) >= torch.cuda.device_count():
        raise UserError(
            f"device: {name} is not there. This machine has {torch.cuda.device_count()} GPUs."
        )
    return torch.device("cuda", index)
