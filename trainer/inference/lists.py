"""Turns query vectors into the lists of items and scores that a recommendation has."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
from torch import Tensor

from trainer.core.errors import UserError
from trainer.tasks.retrieval.index import MISS, ItemIndex, Seen


def best_items(
    index: ItemIndex, ids: pa.Array, queries: Tensor, seen: Seen | None, top: int
) -> Iterator[tuple[slice, list[pa.ListArray]]]:
    """Yield some rows of the `queries` [rows, width] at a time, with their items and scores.

    `ids` are those of the index's items. A list is short if too few items are unseen.
    """
    if not queries.isfinite().all():
        raise UserError(
            "Some rows have a query vector that is not finite, so they have no best items. "
            "Look for huge or infinite dense values."
        )
    for found in index.search(queries, seen, min(top, len(ids))):
        indices = found.indices.numpy()
        is_item = indices != MISS
        offsets = np.r_[0, is_item.sum(axis=1).cumsum()]
        values = ids.take(indices[is_item]), pa.array(found.scores.numpy()[is_item])
        yield found.rows, [pa.ListArray.from_arrays(offsets, x) for x in values]
