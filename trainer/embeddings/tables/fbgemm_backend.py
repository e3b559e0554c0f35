"""Looks up and trains a worker's shards with FBGEMM's table-batched embedding bag (TBE).

FBGEMM fuses the optimizer into the backward pass. Here the two passes are separate calls, `look_up`
and `update`, so that the pipeline can schedule them apart from the dense model. What the first
hands to the second is a `LookupContext`, which variables call a `tape`.
"""

import math
from collections.abc import Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

from trainer.core.optimizer_config import SparseOptimizerConfig
from trainer.core.schema import MAX_FORWARD_WIDTH
from trainer.embeddings.plan import Shard, padded
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.ops import fbgemm
from trainer.ops.jagged import Bags

_OPTIMIZERS = {
    "sgd": fbgemm.EmbOptimType.EXACT_SGD,
    "adagrad": fbgemm.EmbOptimType.EXACT_ADAGRAD,
    "rowwise_adagrad": fbgemm.EmbOptimType.EXACT_ROWWISE_ADAGRAD,
    "adam": fbgemm.EmbOptimType.ADAM,
}


_MODULE_TENSORS = [
    f"{kind}_{place}" for kind in ("weights", "momentum1", "momentum2") for place in ("dev", "host")
]


# What a lookup leaves for its update. It is opaque to all but the backend that made it.
LookupContext = Tensor | tuple[Tensor, Tensor]


def sum_bags(weights: Tensor, bags: Bags, features: int) -> Tensor:
    """Sum-pool the features of one table in plain PyTorch, into [batch, features * width]."""
    pooled = F.embedding_bag(bags.ids, weights, bags.offsets, mode="sum", include_last_offset=True)
    return pooled.unflatten(0, (features, -1)).transpose(0, 1).flatten(1)


def detach_tape(pooled: Tensor) -> tuple[Tensor, Tensor]:
    """Split a lookup's output into its values and a handle on its autograd graph.

    The handle has the values' shape but storage for one element. So the values can be freed after
    their last reader, and the backward pass can still be run later.
    """
    values = pooled.detach()
    pooled.data = pooled.new_empty(()).expand(pooled.shape)
    return values, pooled


def family(record: RowLayout, shard: Shard) -> tuple[float, int, str]:
    """Return a key that is equal for shards that can share a backend.

    A shard wider than `MAX_FORWARD_WIDTH` shares with none.
    """
    alone = repr(shard) if record.width > MAX_FORWARD_WIDTH else ""
    return _gain(record), record.dtype.itemsize, alone


def _gain(record: RowLayout) -> float:
    """Return the factor that hides a shard's padding from the optimizer.

    FBGEMM's row-wise Adagrad averages squared gradients over the padded width. Multiplying the
    gradient by this factor and dividing the learning rate by it gives the step and the state of the
    true width. A TBE has one learning rate, so its shards must share their gain.
    """
    width = record.width
    return math.sqrt(padded(width) / width) if record.optimizer == "rowwise_adagrad" else 1.0


class FbgemmBackend:
    """One TBE module, with the weights and optimizer state of shards of one `family`.

    Widths are padded to multiples of 4. `width` is the total of all features' padded widths.
    """

    def __init__(
        self,
        shapes: Sequence[tuple[int, RowLayout]],
        shard_of_feature: list[int],
        optimizer: SparseOptimizerConfig,
        device: torch.device,
        dtype: torch.dtype = torch.float32,
    ) -> None:
        """Allocate a shard of zeros for each (number of rows, layout) in `shapes`.

        `shard_of_feature` is FBGEMM's `feature_table_map`, and a shard's features must be adjacent.
        Rows are summed in fp32. `dtype` is that of the output and of its gradient.
        """
        self._records = [record for _, record in shapes]
        self._widths = [record.width for record in self._records]
        ((self._gain, kept_as),) = {(_gain(record), record.dtype) for record in self._records}
        self._too_wide = max(self._widths) > MAX_FORWARD_WIDTH
        self._rates: Iterator[float] | None = None
        self._features = len(shard_of_feature)
        self._counts_steps = optimizer.name == "adam"
        self.width = sum(padded(self._widths[shard]) for shard in shard_of_feature)
        self._place = (fbgemm.EmbeddingLocation.DEVICE, fbgemm.ComputeDevice.CUDA)
        if device.type == "cpu":
            self._place = (fbgemm.EmbeddingLocation.HOST, fbgemm.ComputeDevice.CPU)
        self._new_module = partial(
            fbgemm.SplitTableBatchedEmbeddingBagsCodegen,
            feature_table_map=shard_of_feature,
            optimizer=_OPTIMIZERS[optimizer.name],
            learning_rate=optimizer.lr / self._gain,
            eps=optimizer.eps,
            beta1=optimizer.betas[0],
            beta2=optimizer.betas[1],
            weights_precision=fbgemm.SparseType.from_dtype(kept_as),
            output_dtype=fbgemm.SparseType.from_dtype(dtype),
            stochastic_rounding=optimizer.stochastic_rounding,
            bounds_check_mode=fbgemm.BoundsCheckMode.NONE,  # the data loader checked every id
            device=device,
        )
        self._build([rows for rows, _ in shapes])
        self._outgrown: list[torch.nn.Module] = []

    def _build(self, rows: Sequence[int]) -> None:
        shapes = zip(rows, self._widths, strict=True)
        self._module = self._new_module([(n, padded(width), *self._place) for n, width in shapes])
        self.padded_weights: list[Tensor] = self._module.split_embedding_weights()
        for weights in self.padded_weights:
            weights.zero_()

    def look_up(self, bags: Bags) -> tuple[Tensor, LookupContext]:
        """Return the summed bags [batch, width], and a context for `sort` and then `update`."""
        if self._rates and torch.is_grad_enabled():
            # A new tensor, as the previous lookup's pending update still refers to the old one.
            self._module.learning_rate_tensor = torch.tensor(next(self._rates) / self._gain)
        pooled = self._module(bags.ids, bags.offsets)
        if self._too_wide:
            (weights,) = self.padded_weights
            pooled.data.copy_(sum_bags(weights, bags, self._features))
        if self._counts_steps and not torch.is_grad_enabled():
            # Adam's bias correction counts lookups, and an evaluation is not a step.
            self._module.iter_cpu -= 1
            self._module.iter -= 1
        return detach_tape(pooled)

    def sort(self, tape: LookupContext) -> LookupContext:
        """Do the part of the update that needs no gradient. With FBGEMM there is none."""
        return tape

    def update(self, tape: LookupContext, gradient: Tensor) -> None:
        """Apply the optimizer once to each looked-up row, with the sum of its gradients.

        `gradient` is [batch, width], and must be 0 in the padding columns.
        """
        assert isinstance(tape, Tensor)
        # Handing the call to autograd's own thread would cost more than the call.
        with torch.autograd.set_multithreading_enabled(False):
            tape.backward(gradient.contiguous() if self._gain == 1 else gradient * self._gain)

    def follow(self, rates: Iterator[float]) -> None:
        """Follow a schedule: each training lookup takes the next of these learning rates."""
        self._rates = rates

    def set_updates(self, count: int) -> None:
        """Set the step count for Adam's bias correction, as after a restore."""
        self._module.iter.fill_(count)
        self._module.iter_cpu.fill_(count)

    def tensors(self, shard: int) -> dict[str, Tensor]:
        """Return views of a shard's weights and optimizer state, without the padding."""
        return self._records[shard].trim(self.parts(shard))

    def parts(self, shard: int) -> dict[str, Tensor]:
        """Return padded float32 views [rows, floats] of a shard's weights and optimizer state.

        They bypass autograd's version check, so they may be written while an update is pending.
        """
        names = self._records[shard].parts
        states = self._module.split_optimizer_states()[shard] if len(names) > 1 else []
        tensors = zip(names, [self.padded_weights[shard], *states], strict=True)
        return {name: t.data.view(len(t), -1).view(torch.float32) for name, t in tensors}

    def grow(self, rows: int) -> None:
        """Enlarge the only shard to `rows`. Pending updates will apply to the new memory."""
        old = self._module
        old_parts = self.parts(0)
        # Keep the old module alive: pending updates read its small tensors, maybe on another lane.
        self._outgrown.append(old)
        self._build([rows])
        for part, old_part in zip(self.parts(0).values(), old_parts.values(), strict=True):
            part[: len(old_part)] = old_part
        self._module.iter.copy_(old.iter)
        self._module.iter_cpu.copy_(old.iter_cpu)
        for name in _MODULE_TENSORS:
            if (held_by_tapes := getattr(old, name, None)) is not None:
                held_by_tapes.data = getattr(self._module, name).data
                setattr(self._module, name, held_by_tapes)
