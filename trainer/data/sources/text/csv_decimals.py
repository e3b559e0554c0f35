"""Says which of a CSV file's columns may be written with a decimal comma, and how to read each."""

from collections.abc import Callable

import pyarrow as pa

from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.decimals import (
    vectors_with_decimal_point,
    with_decimal_point,
    with_whole_ids,
)

NUMBERS = ("bigint", "ubigint", "float", "double")  # of `data.types`

# Takes a column's cells, the file's delimiter and `data.decimal`, and returns cells with points.
CellReader = Callable[[pa.Array, str, str | None], pa.Array]


def cell_readers(encoder: Encoder) -> list[tuple[str, CellReader]]:
    """Return the stored columns that need a reader, by their names in the config.

    One that is listed twice, as ids and as numbers, takes the later reader.
    """
    return [
        *((name, with_whole_ids) for name in _single_ids(encoder)),
        *((name, with_decimal_point) for name in _numbers(encoder)),
        *((name, vectors_with_decimal_point) for name in encoder.stored(dict(encoder.vectors))),
    ]


def _single_ids(encoder: Encoder) -> tuple[str, ...]:
    """Return the columns of ids that no separator splits."""
    unsplit = (x.column_or(name) for name, x, _ in encoder.features if not x.list_separator)
    return encoder.stored([*unsplit, *encoder.labels_of("class"), encoder.group])


def _numbers(encoder: Encoder) -> tuple[str, ...]:
    """Return the columns that hold one number."""
    texts = (name for kind in ("class", "item", "text") for name in encoder.labels_of(kind))
    others = {*dict(encoder.vectors), *texts}
    single = (name for name in (*encoder.dense, *encoder.labels) if name not in others)
    bucketed = (
        x.column_or(name) for name, x, _ in encoder.features if x.bucket_count and not x.separator
    )
    own = encoder.stored([*single, *bucketed, encoder.sample_weight])
    query = encoder.whole_query
    return (*own, *(name for name in query.inputs if query.type_of(name) in NUMBERS))
