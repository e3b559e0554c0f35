"""The `Backend` of a GPU: our own kernels, in `ops/triton/embedding_bag.py` and `row_update.py`.

The sort of a batch's ids is a call of its own, which can overlap the dense pass, and no call goes
through autograd. All that changes from step to step is on the device, so a CUDA graph can replay
`look_up`, `sort` and `update`.
"""

from collections.abc import Sequence
from itertools import accumulate

import torch
from torch import Tensor

from trainer.core.sections.optimizer import Rates, SparseOptimizerConfig
from trainer.embeddings.plan import padded
from trainer.embeddings.tables.backend import LookupContext
from trainer.embeddings.tables.buffers import ShardShape, TableBuffers
from trainer.ops.jagged import Bags
from trainer.ops.learning_rate import DeviceRates
from trainer.ops.pooling import SortedIds
from trainer.ops.triton.embedding_bag import sort_bags, sum_features
from trainer.ops.triton.row_update import Step, update_rows
from trainer.runtime.growing_tensor import GrowingTensor
from trainer.runtime.memory_stats import total_memory


class TritonBackend:
    """Trains shards that all have one row layout. A lookup's context is its bags, until sorted.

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
        self._features = len(shard_of_feature)
        self.width = self._features * padded(self._layout.width)
        rows = [shape.rows for shape in shapes]
        starts = list(accumulate(rows, initial=0))
        self._first_keys = torch.tensor([starts[n] for n in shard_of_feature], device=device)
        self._first_columns: Tensor | None = None
        self._rates: DeviceRates | None = None
        self._updates = torch.zeros((), dtype=torch.int64, device=device)
        settings = [optimizer.lr, optimizer.eps, *optimizer.betas, 1.0, 1.0]
        is_stochastic = optimizer.stochastic_rounding and self._layout.dtype == torch.float16
        self._step = Step(
            optimizer=optimizer.name,
            columns=self._layout.width,
            settings=torch.tensor(settings, dtype=torch.float32, device=device),
            seed=self._updates if is_stochastic else None,
        )
        self._growing: dict[str, GrowingTensor] = {}
        words = {
            name: torch.zeros(sum(rows), floats, dtype=torch.float32, device=device)
            for name, floats in self._layout.parts.items()
        }
        self._lay_out(words, rows)

    def share_matrix(self, first_columns: Sequence[int]) -> None:
        self._first_columns = torch.tensor(first_columns, dtype=torch.int32, device=self._device)

    def look_up(self, bags: Bags, shared: Tensor | None = None) -> tuple[Tensor, LookupContext]:
        first_columns = None if shared is None else self._first_columns
        layout = self._dtype, self._first_keys, shared, first_columns
        return sum_features(self._parts[0], bags, self._features, None, *layout), bags

    def sort(self, context: LookupContext) -> LookupContext:
        assert isinstance(context, Bags)
        return sort_bags(context, self._features, len(self._parts[0]), self._first_keys)

    def update(self, context: LookupContext, gradient: Tensor) -> None:
        assert isinstance(context, SortedIds)
        self._advance()
        update_rows(self._parts, context, gradient, self._step, self._first_columns)

    def follow(self, rates: Rates) -> None:
        self._rates = None if rates.schedule.is_constant else DeviceRates(rates, self._device)
        self._step.settings[:1].fill_(rates.lr)

    def set_updates(self, count: int) -> None:
        self._updates.fill_(count)

    def grow(self, rows: int) -> None:
        """The rows move only the first time, to addresses that would do for the whole device."""
        old_buffers = None
        if not self._growing:
            most = total_memory(self._device) // self._layout.bytes
            self._growing = {
                name: GrowingTensor((most, floats), torch.float32, self._device)
                for name, floats in self._layout.parts.items()
            }
            old_buffers = self.buffers
        self._lay_out({name: part.grow(rows) for name, part in self._growing.items()}, [rows])
        if old_buffers:
            self.buffers.copy_from(old_buffers)

    def _advance(self) -> None:
        """Bring the settings to the next step. Those that cannot change cost no kernel."""
        settings = self._step.settings
        is_adam = self._step.optimizer == "adam"
        if self._rates:
            settings[0].copy_(self._rates.advance())
        if is_adam or self._step.seed is not None:
            self._updates += 1
        if is_adam:
            _, betas, corrections = settings.split(2)
            corrections.copy_(1 - betas.double() ** self._updates)

    def _lay_out(self, words: dict[str, Tensor], rows: list[int]) -> None:
        """Lay the shards end to end, as the kernels address a row by its key."""
        self._parts = list(self._layout.typed(words).values())
        by_shard = list(zip(*(part.split(rows) for part in words.values()), strict=True))
        self.buffers = TableBuffers([self._layout] * len(rows), by_shard)
