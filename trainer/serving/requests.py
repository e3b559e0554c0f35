"""Encodes a request's columns as batches, with training's `Encoder`.

A request has two sides. The inputs that read only columns with one value for all rows are the
user's, and are encoded and looked up once. The others are the candidates'.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from trainer.core.errors import UserError
from trainer.data.records.collation import Collator, InputArrays
from trainer.data.records.layout import byte_offsets
from trainer.data.records.packing import Packer
from trainer.data.transforms.derivation import Derivation
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.notation import LIST_SIGNS
from trainer.data.transforms.structs import field_of
from trainer.inference.inputs.columns import keeping
from trainer.inference.inputs.frames import Frame, GivenColumns
from trainer.inference.inputs.separators import first_joined
from trainer.serving.lookup_kernels import FEATURE, Pooling
from trainer.serving.spec import ExportSpec, FeatureEntry

MAX_REMEMBERED = 64  # ways in which requests are laid out, for which the sides are kept
GLANCED_BYTES = 2**20

_STRING = pa.string().id


class Side:
    """Some of the model's inputs, how to encode them, and where they go among all."""

    def __init__(
        self,
        spec: ExportSpec,
        encoder: Encoder,
        header: list[str],
        shared: Collection[str],
        is_shared: bool,
    ) -> None:
        self.is_shared = is_shared
        self.encoder = encoder
        self._names = encoder.locate(header, Frame.path)
        self._columns = list(dict.fromkeys(self._names.values()))
        self._repeated = [x for x in enumerate(self._columns) if x[1] in shared and not is_shared]
        self._last: tuple[pa.Schema, Packer | None] = pa.schema([]), None
        self._collator = Collator(encoder.layout, spec.scaling_of(encoder.dense), pinned=False)
        # Its places in the model's dense input.
        places = np.flatnonzero([name in encoder.dense for name in spec.dense_owners])
        self.dense = slice(None) if len(places) == len(spec.dense_owners) else places
        names = [name for name, *_ in encoder.features]
        self.features = _described(spec)[[x.name in names for x in spec.features]]
        # For each of its sequences, and for their times: its index among all, and in a batch.
        sequences = [x.name for x in spec.sequences]
        timed = [x.name for x in spec.sequences if x.times]
        self.lengths = [(sequences.index(x), n) for n, x in enumerate(names) if x in sequences]
        carried = enumerate(encoder.carried, len(names))
        self.times = [(timed.index(x.of), n) for n, x in carried if x.of]

    def raw(self, given: GivenColumns) -> pa.RecordBatch:
        """Return its columns of a request. If it is shared, they have one row."""
        if not self._columns:  # an expression may read none
            return pa.record_batch([pa.nulls(1 if self.is_shared else given.rows)], [""])
        arrays = [given.arrays[name] for name in self._columns]
        for n, name in self._repeated:
            arrays[n] = given.repeated(name)
        if pa.ChunkedArray in map(type, arrays):
            arrays = [x.combine_chunks() if type(x) is pa.ChunkedArray else x for x in arrays]
        return pa.RecordBatch.from_arrays(arrays, self._columns)

    def encoded(self, raw: pa.RecordBatch, first_row: int) -> InputArrays:
        """Encode some rows from `raw`, or refuse them."""
        schema, packer = self._last
        if not raw.schema.equals(schema):
            packer = self.encoder.plain_packer(raw.schema, self._names)
            self._last = raw.schema, packer
        if packed := packer and packer.pack_plain(raw):
            return self._collator.inputs(*packed)
        records = self.encoder.encode(raw, self._names, Frame.path, first_row).column(0)
        data = np.frombuffer(records.buffers()[2], np.uint8)
        return self._collator.inputs(data, byte_offsets(records))


class Piece(NamedTuple):
    """Consecutive rows of a request, as each side's batch."""

    rows: int
    batches: list[tuple[Side, InputArrays]]


class Request(NamedTuple):
    """A request whose columns have been found, and whose values are yet to be encoded."""

    rows: int
    raws: list[tuple[Side, pa.RecordBatch]]  # any shared side comes first
    kept: dict[str, pa.ChunkedArray]

    @classmethod
    def of(cls, given: GivenColumns, sides: Sequence[Side], keep: Sequence[str]) -> "Request":
        raws = [(side, side.raw(given)) for side in sides]
        return cls(given.rows, raws, _kept(given, keep) if keep else {})

    def pieces(self, most_rows: int) -> Iterator[Piece]:
        rows, raws, _ = self
        shared = [(side, side.encoded(raw, 0)) for side, raw in raws if rows and side.is_shared]
        for start in range(0, rows, most_rows):
            batches = shared.copy()
            for side, raw in raws[len(shared) :]:
                part = raw if rows <= most_rows else raw.slice(start, most_rows)
                batches.append((side, side.encoded(part, start)))
            yield Piece(min(most_rows, rows - start), batches)


class RequestReader:
    """Reads the requests for one export, with the checks that a checkpoint's `Model` makes."""

    def __init__(self, spec: ExportSpec, with_seen: bool) -> None:
        self.encoder = spec.encoder(with_seen)
        self._optional = spec.optional
        self._separators = spec.separators()
        self._suspects = self._separators.suspects(self.encoder)
        doubted = [x for x in spec.columns_in_doubt() if not self.encoder.derivation.derived(x)]
        self._doubted = self.encoder.reading(doubted) if doubted else None
        self._keeping = lru_cache(MAX_REMEMBERED)(partial(_keeping, self.encoder))
        # Training's functions take long to set up, and only a few layouts ever come.
        self._sides: dict[Any, list[Side]] = {}
        self._known_table: tuple[pa.Schema, Side] | None = None  # the last, with its only side
        self._new_sides = partial(_sides, spec)

    def __call__(self, data: Any, keep: Sequence[str], separator: str | None) -> Request:
        # Taking a table apart and putting it together again costs as much as encoding it.
        has_checks = self._suspects != {} or self._doubted
        is_whole = type(data) is pa.Table and not (keep or separator or has_checks)
        known = self._known_table
        if is_whole and known and data.schema.equals(known[0]) and len(data):
            whole = data.to_batches()
            if len(whole) == 1:
                return Request(len(data), [(known[1], whole[0])], {})
        located = self._keeping(tuple(keep))
        given = GivenColumns.of(data, located, self._optional, Frame.path)
        header = list(given.arrays)
        if self._doubted:
            _refuse_joined(given, self._doubted)
        encoder = self._splitting(given, separator)
        splits = None
        if encoder is not self.encoder:
            splits = tuple(x.separator for _, x, _ in encoder.features)
            splits += tuple(x.feature.separator for x in encoder.carried)
        key = (*header, given.shared, splits)
        sides = self._sides.get(key)
        if sides is None:
            if len(self._sides) >= MAX_REMEMBERED:
                self._sides.clear()
            sides = self._sides[key] = self._new_sides(encoder, header, given.shared)
        if is_whole and not given.shared and len(sides) == 1 and not sides[0].is_shared:
            self._known_table = data.schema, sides[0]
        return Request.of(given, sides, keep)

    def blank(self, rows: int) -> Request:
        """Return a request whose rows have nothing. Expressions might refuse that, so none run."""
        encoder = replace(self.encoder, derivation=Derivation())
        given = GivenColumns(dict.fromkeys(encoder.names, pa.nulls(rows)), (), rows)
        return Request.of(given, self._new_sides(encoder, encoder.names, ()), ())

    def _splitting(self, given: GivenColumns, separator: str | None) -> Encoder:
        """Return the encoder that splits this request's lists, or refuse a wrong separator."""
        if not separator and self._suspects is not None:
            # The checks would take longer than the model, and most requests give them no cause.
            names = self.encoder.locate(list(given.arrays), Frame.path)
            if all(_lacks(given.arrays[names[x]], signs) for x, signs in self._suspects.items()):
                return self.encoder
        separators = replace(self._separators, given=separator)
        names = separators.reader(self.encoder).locate(list(given.arrays), Frame.path)
        return Frame(given.table(names.values())).splitting(self.encoder, separators)


def _refuse_joined(given: GivenColumns, doubted: Encoder) -> None:
    """Refuse text that looks like a list in columns that an earlier release says too little of."""
    for name, stored in doubted.locate(list(given.arrays), Frame.path).items():
        column = given.arrays[stored]
        if _lacks(column, LIST_SIGNS.encode()):
            continue
        if isinstance(column, pa.ChunkedArray):
            column = column.combine_chunks()
        if text := first_joined(field_of(column, name, stored)):
            raise UserError(
                f"{Frame.path}, column {name!r}: {text!r:.80} looks like a list, and this export "
                "does not say whether the model was trained on lists. Give each row a list, even "
                "of one id, or export the model again."
            )


def _lacks(column: pa.Array | pa.ChunkedArray, signs: bytes) -> bool:
    """Return True if a glance shows that no text in a column has any of these characters."""
    kind = getattr(column.type, "value_type", column.type)
    if kind.id != _STRING or not isinstance(column, pa.StringArray | pa.ListArray):
        return bool(pa.types.is_integer(kind) or pa.types.is_null(kind))
    data = column.buffers()[-1] or b""
    return len(data) < GLANCED_BYTES and len(bytes(data).translate(None, signs)) == len(data)


def _keeping(encoder: Encoder, keep: tuple[str, ...]) -> Encoder:
    return encoder.keeping(dict.fromkeys(keep, pa.null()))


def _kept(given: GivenColumns, keep: Sequence[str]) -> dict[str, pa.ChunkedArray]:
    """Return the columns to `keep`, with a value for each row."""
    encoder = Encoder.of_kept(keep)
    frame = Frame(given.table(encoder.locate(list(given.arrays), Frame.path).values()))
    encoder = keeping(encoder, keep, [frame])
    table = pa.Table.from_batches(frame.read(encoder), encoder.schema)
    return dict(zip(dict(encoder.kept), table.columns, strict=True))


def _sides(
    spec: ExportSpec, encoder: Encoder, header: list[str], shared: Collection[str]
) -> list[Side]:
    """Share out the encoder's inputs, given the columns that have one value for all rows."""

    def is_shared(*columns: str | None) -> bool:
        stored = encoder.reading(filter(None, columns)).locate(header, Frame.path)
        return all(name in shared for name in stored.values())

    dense = {name: is_shared(name) for name in encoder.dense}
    features = {x.name: is_shared(x.column, x.weights, x.times) for x in spec.features}
    for _ in range(2):  # a sequence is checked against its actions, which others may have too
        for x in (x for x in spec.features if x.actions):
            pair = x.name, str(x.actions)
            features |= dict.fromkeys(pair, all(features[name] for name in pair))
    sides = []
    for side in (True, False):
        own = replace(
            encoder,
            dense=tuple(name for name in encoder.dense if dense[name] == side),
            features=tuple(x for x in encoder.features if features[x[0]] == side),
            carried=tuple(x for x in encoder.carried if features.get(x.of or "", False) == side),
        )
        if own.dense or own.features or own.carried:
            sides.append(Side(spec, own, header, shared, side))
    return sides


def _described(spec: ExportSpec) -> np.ndarray:
    """Return a `FEATURE` record for each feature."""
    records = []
    tables = list(spec.tables)
    column = 0
    sequences = 0
    for feature in spec.features:
        sequences += feature.is_sequence
        place = (sequences, 0) if feature.is_sequence else (0, column)
        table = tables.index(feature.table)
        records.append((table, _pooling(feature), feature.is_weighted, *place))
        column += 0 if feature.is_sequence else spec.tables[feature.table].dim
    return np.array(records, FEATURE)


def _pooling(feature: FeatureEntry) -> Pooling:
    if feature.is_sequence:
        return Pooling.SEQUENCE
    return Pooling.MEAN if feature.needs_divisor else Pooling.SUM
