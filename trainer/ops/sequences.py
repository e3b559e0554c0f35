"""`Jagged`: a batch of sequences that lie end to end, so that no work is spent on padding.

All of this is plain PyTorch with shapes that depend on no value. It can therefore be compiled,
captured in a graph, and exported to where FBGEMM is not installed.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from trainer.ops.gather import length_mask

LEAST_TOKENS = 2  # of a buffer; to the compiler, a size of 0 or 1 is a case of its own


class SequenceIds(NamedTuple):
    """What a step knows of one sequence feature, beside its embeddings."""

    offsets: Tensor  # [batch + 1], int64
    ids: Tensor  # [tokens], int64: each one's row in its table, or -1 if it is spare
    times: Tensor | None  # [tokens], int64 seconds, if the feature has `times`


class Jagged(NamedTuple):
    """One sequence feature of a batch. Each sample's tokens are in a row, the oldest first.

    The tokens from `offsets[-1]` on are spare. They must stay finite, and reach no result.
    """

    values: Tensor  # [tokens, dim]
    offsets: Tensor  # [batch + 1], int64
    max_length: int
    times: Tensor | None = None  # [tokens], int64 seconds, if the feature has `times`

    @classmethod
    def from_padded(
        cls, padded: Tensor, lengths: Tensor, times: Tensor | None = None, trims: bool = False
    ) -> "Jagged":
        """Pack `padded` [batch, max_length, dim] and its `times` into batch * max_length tokens.

        If it `trims`, it leaves out the spare ones. The shapes then depend on `lengths` [batch].
        """
        batch, max_length, _ = padded.shape
        offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(dim=0)])
        tokens = max(int(offsets[-1]), 1) if trims else batch * max_length
        samples, positions, _, is_real = _places(offsets, tokens)

        def packed(values: Tensor) -> Tensor:
            flat = values.flatten(0, 1)
            cells = samples * max_length + positions
            if not (trims and is_real[-1]):
                return _taken(flat, cells, is_real)
            return flat if tokens == flat.shape[0] else flat.index_select(0, cells)

        return cls(packed(padded), offsets, max_length, None if times is None else packed(times))

    @property
    def lengths(self) -> Tensor:
        """[batch]"""
        return self.offsets[1:] - self.offsets[:-1]

    def places(self) -> "Places":
        """Return where each token lies in the batch."""
        return _places(self.offsets, self.values.shape[0])

    def padded(self, values: Tensor | None = None) -> Tensor:
        """Return the tokens' `values`, or its own, as [batch, max_length, ...] with zeros."""
        values = self.values if values is None else values
        batch = self.offsets.shape[0] - 1
        size = batch * self.max_length
        samples, positions, _, is_real = self.places()
        # A scatter, as the gradient of a gather would add up all the padding in one row. The spare
        # tokens go to one more cell at the end.
        cells = (samples * self.max_length + positions).where(is_real, size)
        filled = values.new_zeros(size + 1, *values.shape[1:]).index_copy_(0, cells, values)
        return filled[:size].unflatten(0, (batch, self.max_length))

    def last(self, values: Tensor) -> Tensor:
        """Return each sample's last of the tokens' `values`, or zeros if it has none."""
        return _taken(values, self.offsets[1:] - 1, self.lengths > 0)

    def led_by(self, firsts: Tensor) -> "Jagged":
        """Return it with one more token [batch, dim] before each sample's own, and no times."""
        return self._replace(times=None)._extended(firsts, at_end=False)

    def followed_by(self, lasts: Tensor) -> "Jagged":
        """Return it with one more token [batch, dim] after each sample's own, at its last time."""
        return self._extended(lasts, at_end=True)

    def _extended(self, added: Tensor, at_end: bool) -> "Jagged":
        batch = added.shape[0]
        tokens = self.values.shape[0]
        offsets = self.offsets + torch.arange(batch + 1, device=added.device)
        shifts = (self._owners() + (0 if at_end else 1)).clamp(max=batch)
        old_places = torch.arange(tokens, device=added.device) + shifts
        new_places = offsets[1:] - 1 if at_end else offsets[:-1]

        def joined(old: Tensor, new: Tensor) -> Tensor:
            both = new.new_zeros(tokens + batch, *new.shape[1:])
            return both.index_copy_(0, old_places, old.to(new.dtype)).index_copy_(
                0, new_places, new
            )

        times = None if self.times is None else joined(self.times, self.last(self.times))
        return Jagged(joined(self.values, added), offsets, self.max_length + 1, times)

    def sums(self, values: Tensor) -> Tensor:
        """Add up each sample's tokens, in fp32: [tokens, ...] -> [batch, ...]."""
        return _Sums.apply(values, self._owners(), self.offsets, self.max_length)

    def spread(self, values: Tensor) -> Tensor:
        """Give each token its sample's value, or zeros if spare: [batch, ...] -> [tokens, ...]."""
        return _Spread.apply(values, self._owners(), self.offsets, self.max_length)

    def softmax(self, scores: Tensor) -> Tensor:
        """Return the softmax of `scores` [tokens, n] over each sample's tokens, and 0 if spare."""
        samples, positions, _, is_real = self.places()
        is_padding = ~length_mask(self.lengths, self.max_length)[:, :, None]
        lowest = torch.finfo(scores.dtype).min
        shares = self.padded(scores).masked_fill(is_padding, lowest).softmax(dim=1)
        return _taken(shares.flatten(0, 1), samples * self.max_length + positions, is_real)

    def _owners(self) -> Tensor:
        """Return each token's sample, or for a spare one the number after the last."""
        tokens = torch.arange(self.values.shape[0], device=self.values.device)
        return torch.bucketize(tokens, self.offsets, right=True) - 1


class Places(NamedTuple):
    """Where each token of a `Jagged` lies. All are [tokens]. A spare one is in the last sample."""

    samples: Tensor
    positions: Tensor  # counted from its sample's first token; 0 if it is spare
    ages: Tensor  # counted back from its sample's last token; 0 if it is spare
    is_real: Tensor


def _places(offsets: Tensor, count: int) -> Places:
    tokens = torch.arange(count, device=offsets.device)
    samples = (torch.bucketize(tokens, offsets, right=True) - 1).clamp(max=offsets.shape[0] - 2)
    is_real = tokens < offsets[-1]
    positions = (tokens - offsets.index_select(0, samples)) * is_real
    ages = (offsets.index_select(0, samples + 1) - 1 - tokens) * is_real
    return Places(samples, positions, ages, is_real)


def _taken(values: Tensor, tokens: Tensor, is_real: Tensor) -> Tensor:
    """Return `values[tokens]` where `is_real`, and zeros elsewhere."""
    found = values.index_select(0, (tokens * is_real).flatten()).unflatten(0, tokens.shape)
    return found.where(is_real.view(*is_real.shape, *[1] * (values.dim() - 1)), 0)


def gathered_sums(values: Tensor, offsets: Tensor, max_length: int) -> Tensor:
    """`Jagged.sums` on a GPU. It compiles to one kernel, which adds in a fixed order."""
    tokens = offsets[:-1, None] + torch.arange(max_length, device=values.device)
    return _taken(values, tokens, tokens < offsets[1:, None]).sum(dim=1, dtype=torch.float32)


def _sums(values: Tensor, owners: Tensor, offsets: Tensor, max_length: int) -> Tensor:
    if not values.is_cpu:
        return gathered_sums(values, offsets, max_length)
    sums = values.new_zeros(offsets.shape[0], *values.shape[1:], dtype=torch.float32)
    return sums.index_add_(0, owners, values.float())[:-1].clone()


def _spread(values: Tensor, owners: Tensor) -> Tensor:
    return torch.cat([values, values.new_zeros(1, *values.shape[1:])]).index_select(0, owners)


# Each of these is the other's gradient. Autograd's own would use atomics on a GPU, and in bf16.
class _Sums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, owners: Tensor, offsets: Tensor, length: int) -> Tensor:
        ctx.save_for_backward(owners)
        ctx.dtype = values.dtype
        return _sums(values, owners, offsets, length)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        (owners,) = ctx.saved_tensors
        return _spread(gradient.to(ctx.dtype), owners), None, None, None


class _Spread(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, owners: Tensor, offsets: Tensor, length: int) -> Tensor:
        ctx.save_for_backward(owners, offsets)
        ctx.length = length
        return _spread(values, owners)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        owners, offsets = ctx.saved_tensors
        return _sums(gradient, owners, offsets, ctx.length).to(gradient.dtype), None, None, None
