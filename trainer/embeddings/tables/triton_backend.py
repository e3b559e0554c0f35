"""The `Backend` that runs our own Triton kernels, which are in `ops/triton/embedding_bag.py`.

FBGEMM sorts a batch's ids only once the gradient has arrived. Here the sort is a call of its own,
which can overlap the dense pass, and no call goes through autograd.
"""

from collections.abc import Iterator, Sequence
from itertools import accumulate, repeat
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from trainer.core.sections.optimizer import SparseOptimizerConfig
from trainer.embeddings.plan import padded
from trainer.embeddings.tables.backend import LookupContext
from trainer.embeddings.tables.buffers import ShardShape, TableBuffers
from trainer.ops.jagged import Bags
from trainer.ops.triton import embedding_bag as kernels
from trainer.runtime.triton_launcher import Launcher

SUMMED_FLOATS = 512  # by each warp of a lookup
LABELLED_IDS = 512  # by each program of a sort
# The loads that a warp keeps in flight.
ROWS_AHEAD = 2
GRADIENTS_AHEAD = 4
EDGES_AHEAD = 32
# Ids per warp of an update. A large batch gets longer chunks, as a single warp has to add up the
# partial sums of all the chunks that its hottest row spans.
CHUNK = 128
LONG_CHUNK = 512
MANY_IDS = 2**23

_sum_bags = Launcher(kernels.sum_bags, warps=1)
_label_ids = Launcher(kernels.label_ids)
_update_within = Launcher(kernels.update_within_chunks, warps=1)
_update_across = Launcher(kernels.update_across_chunks, warps=1)


class SortedIds(NamedTuple):
    """A lookup's context after `sort`. Before that, the context is the bags."""

    keys: Tensor  # [ids]: each id's row among all shards, in rising order
    bags: Tensor  # [ids]: each id's bag, as a row of the gradient [samples * features, width]


class TritonBackend:
    """Trains fp32 shards that all have one row layout, under any optimizer but Adam.

    `Backend` documents the methods, and `FbgemmBackend` the constructor's arguments.
    """

    def __init__(
        self,
        shapes: Sequence[ShardShape],
        shard_of_feature: list[int],
        optimizer: SparseOptimizerConfig,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        (self._layout,) = {shape.layout for shape in shapes}
        self._device = device
        self._dtype = dtype
        self._eps = optimizer.eps
        self._rates: Iterator[float] = repeat(optimizer.lr)
        self._features = len(shard_of_feature)
        width = padded(self._layout.width)
        self.width = self._features * width
        rows = [shape.rows for shape in shapes]
        starts = list(accumulate(rows, initial=0))
        self._first_keys = torch.tensor([starts[n] for n in shard_of_feature], device=device)
        self._block = next_power_of_2(width)
        # The kernels' compile-time constants.
        self._row = {"WIDTH": width, "BLOCK": self._block}
        self._step = self._row | {"OPTIMIZER": optimizer.name, "COLUMNS": self._layout.width}
        self._allocate(rows)

    def look_up(self, bags: Bags) -> tuple[Tensor, LookupContext]:
        count = bags.offsets.numel() - 1
        samples = count // self._features
        at_once = SUMMED_FLOATS // max(self._block, 16)
        sums = bags.ids.new_empty((samples, self.width), dtype=self._dtype)
        arguments = sums, self._weights, self._first_keys, *bags, samples, self._features
        _sum_bags(-(-count // at_once), *arguments, **self._row, BAGS=at_once, AHEAD=ROWS_AHEAD)
        return sums, bags

    def sort(self, context: LookupContext) -> LookupContext:
        assert isinstance(context, Bags)
        count = context.ids.numel()
        samples = (context.offsets.numel() - 1) // self._features
        keys = context.ids.new_empty(count, dtype=self._key_type)
        bags = context.ids.new_empty(count, dtype=torch.int32)
        arguments = keys, bags, self._first_keys, *context, count, samples, self._features
        _label_ids(-(-count // LABELLED_IDS), *arguments, IDS=LABELLED_IDS)
        keys, order = keys.sort(stable=True)
        return SortedIds(keys, bags.gather(0, order))

    def update(self, context: LookupContext, gradient: Tensor) -> None:
        assert isinstance(context, SortedIds)
        count = context.keys.numel()
        rate = float(next(self._rates))
        chunk = CHUNK if count < MANY_IDS else LONG_CHUNK
        chunks = -(-count // chunk)
        step = self._step | {"CHUNK": chunk}
        # The partial sums of each chunk's first and last row, which other chunks may share.
        edges = gradient.new_empty((chunks, 2, self._block), dtype=torch.float32)
        shared = self._weights, self._state, edges, context.keys, count, rate, self._eps
        _update_within(
            chunks, *shared, gradient.contiguous(), context.bags, **step, AHEAD=GRADIENTS_AHEAD
        )
        _update_across(chunks, *shared, **step, AHEAD=EDGES_AHEAD)

    def follow(self, rates: Iterator[float]) -> None:
        self._rates = rates

    def set_updates(self, count: int) -> None:
        """Do nothing, as only Adam counts its steps."""

    def grow(self, rows: int) -> None:
        old_buffers = self.buffers
        self._allocate([rows])
        self.buffers.copy_from(old_buffers)

    def _allocate(self, rows: list[int]) -> None:
        """Lay the shards end to end, as the kernels address a row by its key."""
        parts = [
            torch.zeros(sum(rows), floats, dtype=torch.float32, device=self._device)
            for floats in self._layout.parts.values()
        ]
        self._weights = parts[0]
        self._state = parts[-1]  # SGD has none, and its kernel never reads this
        self._key_type = torch.int32 if sum(rows) <= 2**31 else torch.int64
        by_shard = list(zip(*(part.split(rows) for part in parts), strict=True))
        self.buffers = TableBuffers([self._layout] * len(rows), by_shard)
