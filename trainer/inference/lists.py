"""Turns query vectors into the lists of items and scores that a recommendation has."""

from collections.abc import Iterator

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from trainer.core.errors import UserError
from trainer.core.hashing import NO_INDEX
from trainer.runtime.comm import Communicator
from trainer.tasks.retrieval.index import ItemIndex, Seen

GPU_SHARE = 0.5  # of the memory that the tables leave, which the items' vectors may take


def index_of(vectors: Tensor, device: torch.device) -> ItemIndex:
    """Return the index of all items' `vectors` [items, width], which searches on a device.

    Vectors that a GPU has no room for stay in RAM, and each search copies them over in tiles.
    """
    if device.type != "cpu" and vectors.nbytes < GPU_SHARE * torch.cuda.mem_get_info(device)[0]:
        vectors = vectors.to(device)
    return ItemIndex(vectors, 0, len(vectors), Communicator(device))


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
        is_item = indices != NO_INDEX
        offsets = np.r_[0, is_item.sum(axis=1).cumsum()]
        values = ids.take(indices[is_item]), pa.array(found.scores.numpy()[is_item])
        yield found.rows, [pa.ListArray.from_arrays(offsets, x) for x in values]
