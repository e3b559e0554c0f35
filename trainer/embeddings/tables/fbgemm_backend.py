"""The `Backend` of a CPU: FBGEMM's table-batched embedding bag (TBE).

FBGEMM updates the rows in its backward pass. So a lookup's context is a handle on its autograd
graph, and `update` runs that graph.
"""

from collections.abc import Sequence
from contextlib import nullcontext

import torch
from torch import Tensor

from trainer.core.sections.optimizer import Rates, SparseOptimizerConfig
from trainer.embeddings.plan import padded
from trainer.embeddings.tables.backend import LookupContext
from trainer.embeddings.tables.buffers import ShardShape, TableBuffers
from trainer.ops import fbgemm
from trainer.ops.jagged import Bags
from trainer.ops.pooling import without_padding
from trainer.runtime.cpu import one_thread
from trainer.runtime.growing_tensor import GrowingTensor
from trainer.runtime.memory_stats import node_ram

_OPTIMIZERS = {
    "sgd": fbgemm.EmbOptimType.EXACT_SGD,
    "adagrad": fbgemm.EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": fbgemm.EmbOptimType.EXACT_ROWWISE_ADAGRAD,
}

# The attributes in which a TBE module keeps its rows.
_PARTS = ("weights_host", "momentum1_host")
# An update wakes the threads a dozen times for each shard, which pays only from so many ids.
PARALLEL_IDS = 2**14


def detach_graph(pooled: Tensor) -> tuple[Tensor, Tensor]:
    """Split a lookup's output into its values and a handle on its autograd graph.

    The handle has the values' shape but storage for one element. So the values can be freed after
    their last reader, and the backward pass can still be run later.
    """
    values = pooled.detach()
    pooled.data = pooled.new_empty(()).expand(pooled.shape)
    return values, pooled


class FbgemmBackend:
    """One TBE module, for shards of one `group_key`. `Backend` documents the methods."""

    buffers: TableBuffers

    def __init__(
        self,
        shapes: Sequence[ShardShape],
        shard_of_feature: list[int],
        optimizer: SparseOptimizerConfig,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """Allocate a shard of zeros for each of `shapes`.

        `shard_of_feature` is FBGEMM's `feature_table_map`, and a shard's features must be adjacent.
        Rows are summed in fp32. `dtype` is that of the output and of its gradient.
        """
        self._layouts = [shape.layout for shape in shapes]
        (self._gain,) = {layout.padding_gain for layout in self._layouts}
        (weights_dtype,) = {layout.dtype for layout in self._layouts}
        self._columns = slice(None)
        self._rates: Rates | None = None
        self._has_few_ids = False  # in the latest lookup
        self.width = sum(padded(self._layouts[shard].width) for shard in shard_of_feature)
        location = fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU
        self._module = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(shape.rows, padded(shape.layout.width), *location) for shape in shapes],
            feature_table_map=shard_of_feature,
            optimizer=_OPTIMIZERS[optimizer.name],
            learning_rate=optimizer.lr / self._gain,
            eps=optimizer.eps,
            weights_precision=fbgemm.SparseType.from_dtype(weights_dtype),
            output_dtype=fbgemm.SparseType.from_dtype(dtype),
            stochastic_rounding=False,
            bounds_check_mode=fbgemm.BoundsCheckMode.NONE,  # the data loader checked every id
            device=device,
        )
        # The module insists on allocating its own memory, so the buffers are views of that.
        memory = [[weights.zero_()] for weights in self._module.split_embedding_weights()]
        if len(self._layouts[0].parts) > 1:
            for tensors, states in zip(memory, self._module.split_optimizer_states(), strict=True):
                tensors += states
        self.buffers = TableBuffers(self._layouts, memory)
        self._growing: list[GrowingTensor] = []

    def share_matrix(self, first_columns: Sequence[int]) -> None:
        """FBGEMM makes a matrix of its own, which is copied. So the features must be adjacent."""
        self._columns = slice(first_columns[0], first_columns[0] + self.width)

    def look_up(self, bags: Bags, shared: Tensor | None = None) -> tuple[Tensor, LookupContext]:
        if self._rates and torch.is_grad_enabled():
            # A new tensor, as the previous lookup's pending update still refers to the old one.
            self._module.learning_rate_tensor = torch.tensor(next(self._rates) / self._gain)
        bags = without_padding(bags)
        self._has_few_ids = len(bags.ids) < PARALLEL_IDS * len(self._layouts)
        sums, context = detach_graph(self._module(bags.ids, bags.offsets))
        if shared is None:
            return sums, context
        shared[:, self._columns] = sums
        return shared, context

    def sort(self, context: LookupContext) -> LookupContext:
        return context  # FBGEMM sorts in its backward pass

    def update(self, context: LookupContext, gradient: Tensor) -> None:
        assert isinstance(context, Tensor)
        gradient = gradient[:, self._columns]
        gradient = gradient.contiguous() if self._gain == 1 else gradient * self._gain
        threads = one_thread() if self._has_few_ids else nullcontext()
        # Handing the call to autograd's own thread would cost more than the call.
        with threads, torch.autograd.set_multithreading_enabled(False):
            context.backward(gradient)

    def follow(self, rates: Rates) -> None:
        self._rates = rates

    def set_updates(self, count: int) -> None:
        """Do nothing, as no optimizer of a CPU counts its steps."""

    def grow(self, rows: int) -> None:
        """Show the module more of a mapping as large as the RAM, so that no row moves."""
        module = self._module
        before = len(self.buffers.padded_weights(0))
        held = [getattr(module, part) for part in _PARTS[: len(self._layouts[0].parts)]]
        if not self._growing:
            ram = node_ram()
            self._growing = [GrowingTensor((ram // x.itemsize,), x.dtype, x.device) for x in held]
            for growing, tensor in zip(self._growing, held, strict=True):
                growing.grow(len(tensor)).copy_(tensor.data)
        for growing, tensor in zip(self._growing, held, strict=True):
            grown = growing.grow(len(tensor) // before * rows)
            # The graphs of pending updates hold this tensor too. Its storage is only the slice.
            tensor.data = torch.from_numpy(grown.numpy())
        module.hash_size_cumsum.data[-1] = rows
        module.total_hash_size_bits = rows.bit_length()
        self.buffers = TableBuffers(self._layouts, [[x.data.view(rows, -1) for x in held]])
