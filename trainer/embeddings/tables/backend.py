"""`Backend`: the kernels that look up and train a group of shards on one device.

`FbgemmBackend` implements it on a CPU, and `TritonBackend` on a GPU. The optimizer is
fused into the backward pass, as in FBGEMM. Unlike there, the two passes are separate calls, so that
the pipeline can schedule them apart from the dense model.
"""

from collections.abc import Sequence
from typing import Protocol

from torch import Tensor

from trainer.core.sections.optimizer import Rates
from trainer.embeddings.tables.buffers import TableBuffers
from trainer.ops.jagged import Bags
from trainer.ops.pooling import SortedIds

# What a lookup leaves for its update. It is opaque to all but the backend that made it.
LookupContext = Tensor | Bags | SortedIds


class Backend(Protocol):
    """A table-batched embedding bag with its optimizer. Widths are padded to multiples of 4."""

    buffers: TableBuffers
    width: int  # the total of all features' padded widths

    def share_matrix(self, first_columns: Sequence[int]) -> None:
        """Have each feature's sums begin at one of these columns, of a matrix for several backends.

        `look_up` then fills them in the `shared` matrix, and `update` takes its whole gradient.
        """

    def look_up(self, bags: Bags, shared: Tensor | None = None) -> tuple[Tensor, LookupContext]:
        """Return the summed bags [batch, width], and a context for `sort` and then `update`.

        Ids past the last offset are padding, and may have any value.
        """

    def sort(self, context: LookupContext) -> LookupContext:
        """Do the part of the update that needs no gradient."""

    def update(self, context: LookupContext, gradient: Tensor) -> None:
        """Apply the optimizer once to each looked-up row, with the sum of its gradients.

        `gradient` is [batch, width], and must be 0 in the padding columns.
        """

    def follow(self, rates: Rates) -> None:
        """Follow a schedule: each training step takes the next of these learning rates."""

    def set_updates(self, count: int) -> None:
        """Set the step count of Adam's bias correction and stochastic rounding, after a restore."""

    def grow(self, rows: int) -> None:
        """Enlarge the only shard to `rows`, in new `buffers`. Pending updates apply to those.

        The device must be idle the first time. After that, no row moves.
        """
