"""Fields of structs, which a config names as `column.field`. A column of that very name wins."""

from collections.abc import Iterable, Iterator

import pyarrow as pa
import pyarrow.compute as pc

from trainer.data.transforms.parsing.values import BadValueError, fold


def column_names(fields: Iterable[pa.Field], with_structs: bool = True) -> Iterator[str]:
    """Yield all that can be named in a schema: its columns, and their fields at any depth."""
    for field in fields:
        is_struct = pa.types.is_struct(field.type)
        if with_structs or not is_struct:
            yield field.name
        if is_struct:
            yield from (f"{field.name}.{x}" for x in column_names(field.type, with_structs))


def holders(name: str, header: list[str]) -> list[str]:
    """Return the columns that a name may mean or, failing that, may be a field of."""
    found = [column for column in header if column == name]
    found = found or [column for column in header if fold(column) == fold(name)]
    return found or (holders(name.rpartition(".")[0], header) if "." in name else [])


def is_field(name: str, column: str) -> bool:
    """Return whether a name means a field of the `column` that holds it, and not all of that."""
    return name.count(".") > column.count(".")


def field_of(values: pa.Array, name: str, column: str) -> pa.Array:
    """Return what `name` means in the `values` of the column that holds it.

    A field that the struct lacks is null, as writers of JSON omit nulls.
    """
    if not is_field(name, column):
        return values
    rest = name.split(".", column.count(".") + 1)[-1]
    if pa.types.is_struct(values.type):
        if found := holders(rest, values.type.names):
            return field_of(pc.struct_field(values, [found[0]]), rest, found[0])
    elif values.null_count < len(values):
        index = pc.index(values.is_valid(), True).as_py()
        problem = f"it has no field {rest!r}, as it is no struct, or its fields change their types."
        raise BadValueError(index, problem)
    return pa.nulls(len(values))
