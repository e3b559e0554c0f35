"""Draws the ids of other workers' batches on a device, as `data.generate` would draw them."""

import numpy as np
import torch
from torch import Tensor

from trainer.config import Config
from trainer.core.hashing import hash_rows
from trainer.data.synthetic import SCATTER
from trainer.ops.jagged import SparseFeatures


class PeerBatches:
    """Local batches of a config whose batch size is that of one worker. Each seed gives another."""

    def __init__(self, config: Config, device: torch.device) -> None:
        generate = config.data.generate
        features = config.features
        if not generate or config.input_schema.keyed or any(x.weights for x in features.values()):
            raise ValueError("Peers' batches need data.generate, and no keyed table or weights.")
        columns = [generate.columns[name] for name in features]
        tables = [config.tables[feature.table] for feature in features.values()]
        self._device = device
        self._shape = len(features), config.train.batch_size
        self._power = 1 - generate.exponent
        self._generator = torch.Generator(device)

        def by_feature(values: list[int]) -> Tensor:
            return torch.tensor(values, device=device)

        self._values = by_feature([column.values for column in columns])
        self._lengths = by_feature([column.length for column in columns])[:, None]
        self._is_ragged = by_feature([column.ragged for column in columns])[:, None]
        limits = [feature.max_length or 2**31 for feature in features.values()]
        self._max_lengths = by_feature(limits)[:, None]
        # Each feature's table rows, from its commonest id to its rarest.
        rows = []
        for column, table in zip(columns, tables, strict=True):
            ids = torch.arange(column.values, device=device) * (SCATTER % column.values)
            ids %= column.values
            if table.rows and table.ids == "hash":
                hashed = hash_rows(ids.cpu().numpy(), table.rows)
                ids = torch.from_numpy(hashed.astype(np.int64)).to(device)
            rows.append(ids)
        self._rows = torch.cat(rows)
        self._first_rows = self._values.cumsum(0) - self._values

    def draw(self, seed: int) -> SparseFeatures:
        self._generator.manual_seed(seed)
        ragged = (self._uniform(*self._shape) * (self._lengths + 1)).long()
        lengths = torch.where(self._is_ragged, ragged, self._lengths).minimum(self._max_lengths)
        feature = torch.repeat_interleave(lengths.sum(1))
        values = self._values[feature]
        uniform = self._uniform(len(feature))
        ends = values.double() + 1
        if self._power:
            ranks = (1 + uniform * (ends**self._power - 1)) ** (1 / self._power)
        else:
            ranks = ends**uniform
        ids = self._rows[self._first_rows[feature] + ranks.long().minimum(values) - 1]
        return SparseFeatures(lengths.int(), ids, None)

    def _uniform(self, *shape: int) -> Tensor:
        return torch.rand(
            shape, generator=self._generator, dtype=torch.float64, device=self._device
        )
