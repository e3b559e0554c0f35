"""Says which raw columns an export takes, for a server that describes its model to clients."""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from trainer.data.transforms.parsing.values import fold
from trainer.serving.spec import ExportSpec

Role = Literal["id", "number", "time", "weight", "expression"]


class InputColumn(NamedTuple):
    """One raw column of a request. If it has several roles, the first is given."""

    name: str  # a struct's field is `column.field`
    role: Role  # `expression`: only expressions read it
    # Whether a row has several values, or None if the export does not say. Any `separator` may
    # join them as text instead.
    is_list: bool | None
    is_optional: bool
    separator: str | None = None
    sql_type: str | None = None  # as which expressions read it, if that is known


def input_columns(spec: ExportSpec) -> tuple[InputColumn, ...]:
    """Return the columns in the order in which the model reads them."""
    encoder = spec.encoder(with_seen=True)
    uses: dict[str, tuple[Role, bool | None, str | None]] = {}
    for name, role, is_list, sign in _uses(spec):
        if not encoder.derivation.derived(name):
            uses.setdefault(fold(name), (role, is_list, sign))
    optional = set(map(fold, spec.optional))
    columns = {}
    for name in encoder.names:
        kind = encoder.query.type_of(name)
        is_list = "[]" in kind if kind else None
        role, is_list, sign = uses.get(fold(name), ("expression", is_list, None))
        columns[fold(name)] = InputColumn(name, role, is_list, fold(name) in optional, sign, kind)
    return tuple(columns.values())


def _uses(spec: ExportSpec) -> Iterator[tuple[str, Role, bool | None, str | None]]:
    """Yield each column that an input reads, with its role, if it has lists, and their sign."""
    for name in spec.dense.columns:
        yield name, "number", name in spec.dense.vectors, None
    # Single ids may be pooled by a mean too, so that is too little to refuse a flat list by.
    lists = [x.name for x in spec.features if x.max_length] if spec.lists is None else spec.lists
    for x in spec.features:
        sign = x.list_separator
        is_known = bool(sign or x.is_sequence or x.name in lists)
        is_list = None if spec.lists is None and not is_known else is_known
        yield x.column_or(x.name), "number" if x.bucket_count else "id", is_list, sign
        if x.weights:
            yield x.weights, "weight", is_list, sign
        if x.times:
            yield x.times, "time", is_list, sign
    if seen := spec.retrieval and spec.retrieval.seen:
        yield str(seen.column), "id", True, seen.list_separator
