"""A backend that keeps its rows in FBGEMM's module, but looks up and updates them in Triton.

FBGEMM sorts a batch's ids only once the gradient has arrived. Here the sort is a call of its own,
which can overlap the dense pass, and no call goes through autograd. The kernels are in
`ops/triton/embedding_bag.py`.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from triton import next_power_of_2

from trainer.core.optimizer_config import SparseOptimizerConfig
from trainer.embeddings.plan import padded
from trainer.embeddings.tables.fbgemm_backend import FbgemmBackend, LookupContext
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.ops.jagged import Bags
from trainer.ops.triton import embedding_bag as kernels
from trainer.runtime.triton_launcher import Launcher

SUMMED_FLOATS, ROWS_AHEAD = 512, 2  # per warp of a lookup: floats summed, loads in flight
LABELLED_IDS = 512  # per program
GRADIENTS_AHEAD, EDGES_AHEAD = 4, 32  # per warp of an update: loads in flight
# Ids per warp of an update. A large batch gets longer chunks, as a single warp has to add up the
# partial sums of all the chunks that its hottest row spans.
CHUNK = 128
LONG_CHUNK = 512
MANY_IDS = 2**23

_sum_bags = Launcher(kernels.sum_bags, warps=1)
_label_ids = Launcher(kernels.label_ids)
_update_within = Launcher(kernels.update_within_chunks, warps=1)
_update_across = Launcher(kernels.update_across_chunks, warps=1)


class Sorted(NamedTuple):
    """A lookup's context after `sort`. Both tensors are [ids]."""

    keys: Tensor  # each id's row among all shards, in rising order
    places: Tensor  # each id's bag, as a row of the gradient [samples * features, padded width]


class TritonBackend(FbgemmBackend):
    """The interface of `FbgemmBackend`, for fp32 shards that all have the same row layout."""

    def __init__(
        self,
        shapes: Sequence[tuple[int, RowLayout]],
        shard_of_feature: list[int],
        optimizer: SparseOptimizerConfig,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        super().__init__(shapes, shard_of_feature, optimizer, device, dtype)
        self._optimizer, self._dtype, columns = optimizer, dtype, self._widths[0]
        starts = list(accumulate((rows for rows, _ in shapes), initial=0))
        self._first_keys = torch.tensor([starts[n] for n in shard_of_feature], device=device)
        self._row = {"WIDTH": padded(columns), "BLOCK": next_power_of_2(padded(columns))}
        self._step = self._row | {"OPTIMIZER": optimizer.name, "COLUMNS": columns}

    def _build(self, rows: Sequence[int]) -> None:
        super()._build(rows)
        first, last = (list(self.parts(shard).values()) for shard in (0, len(rows) - 1))
        for start, end in zip(first, last, strict=True):
            assert end.data_ptr() - start.data_ptr() == sum(rows[:-1]) * start[0].nbytes
        self._memory = first[0], first[-1]  # the weights and the state, which SGD never reads
        self._key_type = torch.int32 if sum(rows) <= 2**31 else torch.int64

    def look_up(self, bags: Bags) -> tuple[Tensor, LookupContext]:
        count = bags.offsets.numel() - 1
        samples = count // self._features
        at_once = SUMMED_FLOATS // max(self._row["BLOCK"], 16)
        sums = bags.ids.new_empty((samples, self.width), dtype=self._dtype)
        arguments = sums, self._memory[0], self._first_keys, *bags, samples, self._features
        _sum_bags(-(-count // at_once), *arguments, **self._row, BAGS=at_once, AHEAD=ROWS_AHEAD)
        return sums, bags

    def sort(self, tape: LookupContext) -> LookupContext:
        assert isinstance(tape, Bags)
        count = tape.ids.numel()
        samples = (tape.offsets.numel() - 1) // self._features
        keys = tape.ids.new_empty(count, dtype=self._key_type)
        places = tape.ids.new_empty(count, dtype=torch.int32)
        arguments = keys, places, self._first_keys, *tape, count, samples, self._features
        _label_ids(-(-count // LABELLED_IDS), *arguments, IDS=LABELLED_IDS)
        keys, order = keys.sort(stable=True)
        return Sorted(keys, places.gather(0, order))

    def update(self, tape: LookupContext, gradient: Tensor) -> None:
        assert isinstance(tape, Sorted)
        count = tape.keys.numel()
        rate = next(self._rates) if self._rates else self._optimizer.lr
        chunk = CHUNK if count < MANY_IDS else LONG_CHUNK
        chunks = -(-count // chunk)
        step = self._step | {"CHUNK": chunk}
        edges = gradient.new_empty((chunks, 2, self._row["BLOCK"]), dtype=torch.float32)
        shared = *self._memory, edges, tape.keys, count, float(rate), self._optimizer.eps
        _update_within(
            chunks, *shared, gradient.contiguous(), tape.places, **step, AHEAD=GRADIENTS_AHEAD
        )
        _update_across(chunks, *shared, **step, AHEAD=EDGES_AHEAD)
