"""`Jagged`: a batch of sequences that lie end to end, so that no work is spent on padding.

All of this is plain PyTorch with shapes that depend on no value. It can therefore be compiled,
captured in a graph, and exported to where FBGEMM is not installed.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from trainer.ops.gather import length_mask


class Jagged(NamedTuple):
    """One sequence feature of a batch. Each sample's tokens are in a row, the oldest first.

    The tokens from `offsets[-1]` on are spare. They must stay finite, and reach no result.
    """

    values: Tensor  # [tokens, dim]
    offsets: Tensor  # [batch + 1], int64
    max_length: int
    times: Tensor | None = None  # [tokens], int64 seconds, if the feature has `times`

    @classmethod
    def from_padded(cls, padded: Tensor, lengths: Tensor, times: Tensor | None = None) -> "Jagged":
        """Pack `padded` [batch, max_length, dim] and its `times` into batch * max_length tokens."""
        is_real = length_mask(lengths, padded.shape[1])
        order = (~is_real).flatten().byte().argsort(stable=True)
        # Whatever gradient an operator leaves in the spare tokens must reach no table.
        values = padded.masked_fill(~is_real[:, :, None], 0).flatten(0, 1).index_select(0, order)
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(dim=0)])
        return cls(
            values, offsets, padded.shape[1], None if times is None else times.flatten()[order]
        )

    @property
    def lengths(self) -> Tensor:
        """[batch]"""
        return self.offsets[1:] - self.offsets[:-1]

    def places(self) -> "Places":
        """Return where each token lies in the batch."""
        tokens = torch.arange(self.values.shape[0], device=self.values.device)
        samples = torch.bucketize(tokens, self.offsets[1:-1], right=True)
        is_real = tokens < self.offsets[-1]
        positions = (tokens - self.offsets[samples]) * is_real
        ages = (self.offsets[samples + 1] - 1 - tokens) * is_real
        return Places(samples, positions, ages, is_real)

    def padded(self, values: Tensor | None = None) -> Tensor:
        """Return the tokens' `values`, or its own, as [batch, max_length, ...] with zeros."""
        values = self.values if values is None else values
        is_real = length_mask(self.lengths, self.max_length)
        tokens = self.offsets[:-1, None] + torch.arange(self.max_length, device=values.device)
        return _taken(values, tokens, is_real)

    def last(self, values: Tensor) -> Tensor:
        """Return each sample's last of the tokens' `values`, or zeros if it has none."""
        return _taken(values, self.offsets[1:] - 1, self.lengths > 0)


class Places(NamedTuple):
    """Where each token of a `Jagged` lies. All are [tokens]. A spare one is in the last sample."""

    samples: Tensor
    positions: Tensor  # counted from its sample's first token; 0 if it is spare
    ages: Tensor  # counted back from its sample's last token; 0 if it is spare
    is_real: Tensor


def _taken(values: Tensor, tokens: Tensor, is_real: Tensor) -> Tensor:
    """Return `values[tokens]` where `is_real`, and zeros elsewhere."""
    found = values.index_select(0, (tokens * is_real).flatten()).unflatten(0, tokens.shape)
    return found.where(is_real.view(*is_real.shape, *[1] * (values.dim() - 1)), 0)
