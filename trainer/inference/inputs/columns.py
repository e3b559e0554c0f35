"""The columns of an output: those that are passed through, and then the scores or the lists."""

from collections.abc import Iterable, Sequence
from typing import Protocol

import pyarrow as pa

from trainer.core.errors import UserError
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.values import fold
from trainer.data.transforms.structs import field_of


class HasColumns(Protocol):
    """A file, or a table in memory."""

    @property
    def path(self) -> str: ...

    def schema(self) -> pa.Schema: ...


def list_fields(ids: pa.Array) -> list[pa.Field]:
    """Return the columns that a recommendation has for each sample, given the items' ids."""
    lists = {"items": ids.type, "scores": pa.float32()}
    return [pa.field(name, pa.list_(kind)) for name, kind in lists.items()]


def output_schema(encoder: Encoder, results: Sequence[pa.Field]) -> pa.Schema:
    """Return the encoder's kept columns, and then a task's `score_fields` or the `list_fields`."""
    return pa.schema([*encoder.kept, *results])


def check_kept(keep: Sequence[str], results: Sequence[pa.Field]) -> None:
    """Refuse to keep a column whose name one of the `results` has."""
    taken = {fold(field.name) for field in results}
    for name in keep:
        if fold(name) in taken:
            raise UserError(f"{name!r} cannot be kept, as the results take that name. Rename it.")


def keeping(encoder: Encoder, keep: Sequence[str], inputs: Iterable[HasColumns]) -> Encoder:
    """Return the encoder that also keeps these columns, in a type that suits every file."""
    types = dict.fromkeys(keep, pa.null())
    only_kept = Encoder.of_kept(keep)
    for source in inputs if keep else ():
        path = source.path
        schema = source.schema()
        only_kept.check_columns(schema, path)
        for name, name_in_file in only_kept.locate(schema.names, path).items():
            kind = field_of(pa.nulls(0, schema.field(name_in_file).type), name, name_in_file).type
            kind = kind.value_type if pa.types.is_dictionary(kind) else kind
            both = [pa.schema([(name, either)]) for either in (types[name], kind)]
            try:
                (types[name],) = pa.unify_schemas(both, promote_options="permissive").types
            except (pa.ArrowInvalid, pa.ArrowTypeError):
                kinds = types[name], kind
                if pa.string() in kinds and not any(map(pa.types.is_nested, kinds)):
                    types[name] = pa.string()  # as where CSV lies beside Parquet
                    continue
                raise UserError(
                    f"{name!r} cannot be kept: it is {kind} in {path}, and {types[name]} in the "
                    "files before. Score them separately."
                ) from None
    return encoder.keeping(types)
