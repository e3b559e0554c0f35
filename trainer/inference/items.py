"""A retrieval model's items: its own catalogue or another, and their vectors."""

from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
from torch import Tensor

from trainer.checkpoint.reader import CheckpointReader
from trainer.core.errors import UserError
from trainer.data.catalogue import Catalogue
from trainer.data.discovery.items import ItemRows, check_item_lists, listed_items
from trainer.data.records.layout import RECORD
from trainer.data.sources.parquet import PIECE_ROWS
from trainer.embeddings.keyed.stats import IdCounts
from trainer.inference import feed
from trainer.inference.inputs.reading import for_items
from trainer.inference.lists import index_of
from trainer.inference.scorer import Scorer
from trainer.tasks.retrieval.index import collect_vectors


class Items:
    """A catalogue, with the `index` of its vectors in which a scorer searches."""

    def __init__(self, scorer: Scorer, catalogue: Catalogue) -> None:
        self.catalogue = catalogue
        vectors = collect_vectors(item_vectors(scorer, catalogue), len(catalogue))
        self.index = index_of(vectors, scorer.device)


def item_vectors(scorer: Scorer, catalogue: Catalogue) -> Iterator[Tensor]:
    """Yield the item tower's vectors in the catalogue's order, as [items, width] on the host."""
    encoder = for_items(scorer.saved)
    pieces = (
        catalogue.records(encoder, np.arange(start, min(start + PIECE_ROWS, len(catalogue))))
        for start in range(0, len(catalogue), PIECE_ROWS)
    )
    samples = (pa.record_batch([x.copied()], schema=pa.schema([RECORD])) for x in pieces)
    batches = feed.batches(scorer, encoder, samples)
    start = 0
    for batch, padded in feed.score(scorer, batches, IdCounts(), "item"):
        vectors = padded[: batch.real]
        if len(wild := (~vectors.isfinite()).nonzero()):
            item = catalogue.ids[start + int(wild[0, 0])].as_py()
            raise UserError(
                f"The item {item!r:.60} has a vector that is not finite. Look for huge or infinite "
                "dense values."
            )
        start += batch.real
        yield vectors


def other_catalogue(saved: CheckpointReader, sources: Sequence[ItemRows]) -> Catalogue:
    """Return the items of some files or a table, whose lists must be written as in training."""
    spec = saved.config.data_spec
    check_item_lists(spec, sources, saved.manifest.lists, saved.manifest.signs_in_ids)
    return listed_items(spec, sources)
