"""Turns the keys in a scorer's batches into rows. It admits nothing, and refreshes nothing."""

from collections.abc import Sequence

import numpy as np

from trainer.config import Config
from trainer.data.batch import Batch
from trainer.embeddings.keyed.stats import IdCounts
from trainer.embeddings.keyed.store import KeyedStore


class KeyLookup:
    """The vocabularies of a model's keyed tables, from the stores that `restore` has filled."""

    def __init__(self, config: Config, stores: Sequence[KeyedStore]) -> None:
        self._features = config.features
        # A table's column shards have got their rows in one order, so any of them can answer.
        self._stores = {store.shards[0].table: store for store in stores}

    def translate(self, batch: Batch, counts: IdCounts) -> Batch:
        """Return the batch with rows for keys, and add its ids to the `counts`."""
        if not self._stores:
            return batch
        batch = batch.cloned()
        by_feature = np.split(batch.array("ids"), batch.counts.numpy().cumsum())
        for (name, feature), ids in zip(self._features.items(), by_feature, strict=False):
            if store := self._stores.get(feature.table):
                (vocabulary,) = store.vocabularies.values()
                counts.ids[name] += len(ids)
                ids[:] = vocabulary.find(ids)  # a scorer's unknown row is row 0
                counts.unknown[name] += len(ids) - int(np.count_nonzero(ids))
        return batch
