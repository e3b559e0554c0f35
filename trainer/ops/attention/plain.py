"""Jagged attention in plain PyTorch, on padded copies of the sequences. It is the kernels' oracle.

The package's functions of the same names describe the arguments.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor

from trainer.ops.attention.buckets import DISTANCES, GAPS, LogBuckets

_SHORTEST_GROUP = 8  # a group of still shorter sequences would cost more calls than it saves work


def softmax_attention(
    q: Tensor, k: Tensor, v: Tensor, offsets: Tensor, max_length: int, causal: bool
) -> Tensor:
    def attend(group: _Group, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if causal:  # padding comes last, so no real token sees it
            return F.scaled_dot_product_attention(q, k, v, is_causal=True)
        positions = torch.arange(q.shape[2], device=q.device)
        is_seen = positions < group.lengths.clamp(min=1)[:, None, None, None]
        return F.scaled_dot_product_attention(q, k, v, is_seen)

    return _on_padded(attend, q, k, v, offsets, max_length)


def hstu_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    max_length: int,
    position_bias: Tensor | None = None,
    time_bias: Tensor | None = None,
    times: Tensor | None = None,
) -> Tensor:
    def attend(group: _Group, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        scores = (q * q.shape[3] ** -0.5) @ k.transpose(2, 3)
        if position_bias is not None:
            positions = torch.arange(q.shape[2], device=q.device)
            scores = scores + _looked_up(position_bias, DISTANCES, positions)
        if time_bias is not None and times is not None:
            scores = scores + _looked_up(time_bias, GAPS, times[group.tokens])[:, None]
        return F.silu(scores).tril().to(v.dtype) @ v / max_length

    return _on_padded(attend, q, k, v, offsets, max_length)


def _looked_up(bias: Tensor, buckets: LogBuckets, places: Tensor) -> Tensor:
    """Return the bias [..., n, n] of each difference between two of `places` [..., n]."""
    found = buckets.of(places[..., :, None] - places[..., None, :])
    return bias.index_select(0, found.flatten()).view(found.shape)


class _Group(NamedTuple):
    """Sequences that are padded to one length, each by repeating its last token."""

    samples: Tensor  # [sequences]
    lengths: Tensor  # [sequences]
    tokens: Tensor  # [sequences, length]


def _groups(offsets: Tensor, max_length: int, tokens: int) -> list[_Group]:
    """Group sequences of like length or, where shapes may not depend on values, pad them all."""
    lengths = offsets[1:] - offsets[:-1]

    def group(samples: Tensor, length: int) -> _Group:
        places = offsets[samples, None] + torch.arange(length, device=offsets.device)
        last = (offsets[samples + 1, None] - 1).clamp(min=0)
        return _Group(samples, lengths[samples], places.minimum(last))

    if torch.compiler.is_compiling() or isinstance(lengths, FakeTensor) or not lengths.is_cpu:
        return [group(torch.arange(lengths.shape[0], device=offsets.device), max_length)]
    doublings = lengths.clamp(min=_SHORTEST_GROUP).log2().ceil()
    is_wanted = lengths > 0
    is_wanted[:1] = True  # so that there is a group
    kinds = doublings[is_wanted].unique()
    members = [((doublings == each) & is_wanted).nonzero()[:, 0] for each in kinds]
    shortest = min(tokens, 1)
    return [group(samples, max(int(lengths[samples].max()), shortest)) for samples in members]


def _on_padded(
    attend: Callable[[_Group, Tensor, Tensor, Tensor], Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Tensor,
    max_length: int,
) -> Tensor:
    """Apply `attend`, which takes and returns [sequences, heads, length, head_dim], to each group.

    All groups are gathered at once, as each gather's backward pass fills a whole gradient.
    """
    groups = _groups(offsets, max_length, q.shape[0])
    taken = torch.cat([group.tokens.flatten() for group in groups])
    sizes = [group.tokens.numel() for group in groups]
    pieces = [x.index_select(0, taken).split(sizes) for x in (q, k, v)]
    results = []
    starts = torch.zeros_like(offsets[1:])  # of each sample, among the padded tokens
    first = 0
    for group, size, *inputs in zip(groups, sizes, *pieces, strict=True):
        count, length = group.tokens.shape
        padded = [x.unflatten(0, (count, length)).transpose(1, 2) for x in inputs]
        results.append(attend(group, *padded).transpose(1, 2).flatten(0, 1))
        places = first + torch.arange(count, device=q.device) * length
        starts = starts.index_copy(0, group.samples, places)
        first += size

    tokens = torch.arange(q.shape[0], device=q.device)
    samples = (torch.bucketize(tokens, offsets, right=True) - 1).clamp(max=starts.shape[0] - 1)
    is_real = tokens < offsets[-1]
    places = (starts[samples] + tokens - offsets[samples]) * is_real
    return torch.cat(results).index_select(0, places).where(is_real[:, None, None], 0)
