"""Completes a config from the training data: the types of expressions' inputs, and the buckets.

Both are then part of the config that checkpoints save, so scoring never looks at them again, and
resumes and warm starts inherit them.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from trainer.core.errors import UserError, suggest
from trainer.data.config import DataConfig, DataSpec
from trainer.data.discovery.survey import HEAD_FILES, HEAD_ROWS, heads, spread
from trainer.data.sources.parquet import ParquetSource
from trainer.data.sources.source import UserFile
from trainer.data.sources.text.csv import TextFile
from trainer.data.sources.text.json_lines import JsonLinesFile
from trainer.data.sources.text.parts import SplitError
from trainer.data.sql.column_types import DATE, LIST, MISFITS, converted, type_of, without_gaps
from trainer.data.transforms.derivation import Derivation
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.buckets import bucket_numbers, quantiles
from trainer.data.transforms.parsing.decimals import with_decimal_point
from trainer.data.transforms.parsing.values import fold, locating_errors, plain
from trainer.io.outage import storage_threads

TYPED_ROWS = 2**16  # of each of some files, from which the types of text are told
PLACES = 64  # row groups, parts of text or files, from which the quantiles come
QUANTILE_VALUES = 2**23  # at most, of each feature; the places share them
HELD_VALUES = 2**26  # at most, of all features together

# What text may stand for, in the order in which that is tried. A leading zero marks a code.
_WHOLE = r"(0|[1-9]\d*)"
_WRITTEN_AS = {
    "bigint": rf"[+-]?{_WHOLE}",
    "ubigint": _WHOLE,
    "varchar": rf"[+-]?{_WHOLE}",  # ids that no integer holds
    "double": rf"(?i)[+-]?(({_WHOLE}(\.\d*)?|\.\d+)(e[+-]?\d{{1,3}})?|inf|infinity)",
    "boolean": "(?i)true|false",
    "date": DATE,
    "timestamp": rf"{DATE}([T ]\d.*)?",
}
# Where files differ, the last of these that any has is taken, as it can hold the others.
_WIDENING = ["boolean", "bigint", "ubigint", "float", "double", "date", "timestamp", "varchar"]


def inheriting(spec: DataSpec, saved: DataSpec) -> DataSpec:
    """Fill in what a config leaves open from that of the checkpoint which it starts from."""
    derivation = Derivation.of(spec.data)
    given = set(map(fold, spec.data.types))
    read = set(map(fold, derivation.whole_query().inputs)) - given
    types = {name: kind for name, kind in saved.data.types.items() if fold(name) in read}
    features = dict(spec.features)
    for name in features.keys() & saved.features.keys():
        feature = features[name]
        earlier = saved.features[name]
        is_alike = feature.buckets == earlier.buckets and not is_redefined(
            earlier.column_or(name), saved, feature.column_or(name), spec
        )
        if feature.lacks_boundaries and is_alike:
            features[name] = feature.model_copy(update={"boundaries": earlier.boundaries})
    data = spec.data.model_copy(update={"types": types | spec.data.types})
    return replace(spec, data=data, features=features)


def is_redefined(earlier: str, saved: DataSpec, column: str, spec: DataSpec) -> bool:
    """Return whether a `column` of `spec` has another meaning than the `earlier` one of `saved`.

    A stored column may be renamed. One that was stored and is now derived, or the reverse, is
    taken to be the same too, unless it is derived from the stored one.
    """
    old = Derivation.of(saved.data).query([earlier])
    new = Derivation.of(spec.data).query([column])
    if old.expressions and new.expressions:
        texts = [sorted(sql.split() for sql in x.expressions.values()) for x in (old, new)]
        return texts[0] != texts[1]
    return fold(column if old.expressions else earlier) in map(fold, old.inputs | new.inputs)


def completed(spec: DataSpec, files: Sequence[UserFile]) -> DataSpec:
    """Return the spec with its types and boundaries, having tried every expression on the files."""
    if not files:  # they are all empty, which is reported later
        return spec
    if spec.data.has_expressions:
        types = _types(spec.data, files)
        spec = replace(spec, data=spec.data.model_copy(update={"types": types}))
        # Also those that nothing uses, so that no mistake waits for the day when something does.
        heads(files[:1], Encoder.of(spec).reading(spec.data.derive or Encoder.of(spec).labels))
    unmeasured = [name for name, x in spec.features.items() if x.lacks_boundaries]
    return _with_boundaries(spec, unmeasured, files) if unmeasured else spec


def _types(data: DataConfig, files: Sequence[UserFile]) -> dict[str, str]:
    """Return `data.types`, with an entry for each input that one of those types can hold."""
    inputs = Derivation.of(data).whole_query().inputs
    for name in data.types:
        if fold(name) not in map(fold, inputs):
            raise UserError(f"data.types: no expression reads {name!r}. {suggest(name, inputs)}")
    given = set(map(fold, data.types))
    unknown = {name: key for name, key in inputs.items() if fold(name) not in given}
    return data.types | input_types(unknown, files)


def input_types(inputs: Mapping[str, str], files: Sequence[UserFile]) -> dict[str, str]:
    """Tell these columns' types from the first rows. Each comes with the key that names it."""
    if not inputs:
        return {}
    chosen = spread(files, HEAD_FILES)
    for name in inputs:
        if all(file.lacks(name) for file in chosen):
            chosen += [file for file in files if not file.lacks(name)][-1:]
    with storage_threads(HEAD_FILES, "survey") as pool:
        told = list(pool.map(partial(_types_in, reader=Encoder.of_stored(inputs)), chosen))
    types = {}
    for name in inputs:
        found = [types_of_file[name] for types_of_file in told if name in types_of_file]
        # A file that states a type is believed before one whose text suggests another.
        kinds = [kind for kind, is_stated in found if is_stated] or [kind for kind, _ in found]
        if all(kinds):
            types[name] = max(map(str, kinds), key=_width, default="varchar")
    return types


def _width(kind: str) -> tuple[bool, int]:
    return kind.endswith(LIST), _WIDENING.index(kind.removesuffix(LIST))


def _types_in(file: UserFile, reader: Encoder) -> dict[str, tuple[str | None, bool]]:
    """Return the type of each column that shows one, and whether the file itself states it."""
    names = reader.locate(file.schema().names, file.path)
    constants = dict(file.constants)
    is_text = isinstance(file, TextFile | JsonLinesFile)
    rows = TYPED_ROWS if is_text else HEAD_ROWS
    found: dict[str, list[pa.Array]] = {name: [] for name in reader.names}
    for batch in _first(file.read_beginning(reader, rows), rows):
        for name, values in zip(found, batch.columns, strict=True):
            found[name].append(plain(values) if values.type != pa.null() else values)
    types = {}
    for name, parts in found.items():
        kinds = [type_of(part.type) for part in parts if not _is_untyped(part.type)]
        if not kinds:
            continue
        kind = max(map(str, kinds), key=_width) if all(kinds) else None
        if kind != "varchar" or not (is_text or names[name] in constants):
            types[name] = kind, not is_text
            continue
        texts = pa.concat_arrays([part for part in parts if part.type == pa.string()])
        with locating_errors(file.path, 0, name):
            if written := _written_type(texts, file):
                # JSON has numbers of its own, and only its times are text.
                is_quoted = isinstance(file, JsonLinesFile) and names[name] not in constants
                is_time = written in ("date", "timestamp")
                types[name] = "varchar" if is_quoted and not is_time else written, False
    return types


def _is_untyped(kind: pa.DataType) -> bool:
    return bool(getattr(kind, "value_type", kind) == pa.null())


def _written_type(texts: pa.Array, file: UserFile) -> str | None:
    """Return the type that all of a column's texts are written as, or None if all are gaps."""
    texts = without_gaps(texts)
    if texts.null_count == len(texts):
        return None

    def all_match(pattern: str) -> bool:
        return not pc.match_substring_regex(texts, f"^({pattern})$").false_count

    if isinstance(file, TextFile) and all_match(r"[+-]?(\d*|\d{1,3}(\.\d{3})+)([.,]\d+)?"):
        texts = with_decimal_point(texts, file.dialect.delimiter, file.decimal)
    for kind, pattern in _WRITTEN_AS.items():
        if all_match(pattern):
            with suppress(*MISFITS):
                converted(texts, kind)
                return kind
    return "varchar"


def _with_boundaries(spec: DataSpec, names: list[str], files: Sequence[UserFile]) -> DataSpec:
    """Measure these features' quantiles, in places that depend on the files alone."""
    features = {name: spec.features[name] for name in names}
    columns = {name: feature.column_or(name) for name, feature in features.items()}
    reader = Encoder.of(spec).reading_values([*columns.values()])

    def measure(place: UserFile, limit: int) -> list[np.ndarray]:
        found = [[np.empty(0, np.float32)] for _ in names]
        for batch in _first(place.read_beginning(reader, limit), limit):
            for parts, name in zip(found, names, strict=True):
                if sum(map(len, parts)) < limit:
                    with locating_errors(place.path, None, columns[name]):
                        _, values = bucket_numbers(batch[columns[name]], features[name])
                    parts.append(values[~np.isnan(values)])
        return list(map(np.concatenate, found))

    def measure_all(places: Sequence[UserFile]) -> list[list[np.ndarray]]:
        places = spread(places, PLACES)
        limit = min(QUANTILE_VALUES, HELD_VALUES // len(names)) // len(places)
        with storage_threads(HEAD_FILES, "survey") as pool:
            return list(pool.map(partial(measure, limit=limit), places))

    try:
        by_place = measure_all(list(chain.from_iterable(map(_places, files))))
    except SplitError:
        by_place = measure_all(files)
    for name, *parts in zip(names, *by_place, strict=True):
        values = np.concatenate(parts)
        if not len(values):
            raise UserError(
                f"features.{name}.buckets: {columns[name]!r} has no number in the training rows "
                f"that were looked at. Give features.{name}.boundaries."
            )
        boundaries = quantiles(values, features[name].buckets or 0)
        features[name] = features[name].model_copy(update={"boundaries": boundaries})
    return replace(spec, features=spec.features | features)


def _places(file: UserFile) -> Sequence[UserFile]:
    return file.blocks() if isinstance(file, ParquetSource) else file.parts()


def _first(batches: Iterable[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    """Yield the first `rows` rows. Unlike `rebatch`, it takes batches whose types differ."""
    for batch in batches:
        yield batch[:rows]
        rows -= len(batch)
        if rows <= 0:
            return
