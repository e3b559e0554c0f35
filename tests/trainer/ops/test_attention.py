"""Jagged attention: the plain versions against their formulas, and the kernels against those."""

from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from trainer.ops import attention
from trainer.ops.attention import DISTANCES, GAPS, POSITION_BUCKETS, TIME_BUCKETS

LENGTHS = [3, 0, 40, 1, 9, 17, 8, 0]
KINDS = ["causal", "both_ways", "hstu"]


def example(lengths, heads=2, dim=6, spare=5, rising=True):
    """Return a projection [tokens, 3, heads, dim], the two biases, offsets and times."""
    generator = torch.Generator().manual_seed(0)
    tokens = sum(lengths) + spare
    shapes = (tokens, 3, heads, dim), (POSITION_BUCKETS,), (TIME_BUCKETS,)
    gaps = (2 ** (torch.rand(tokens, generator=generator) * (20 if rising else 36))).long() - 1
    return (
        *(torch.randn(shape, generator=generator) for shape in shapes),
        torch.tensor([0, *lengths]).cumsum(0),
        1_700_000_000 + (gaps.cumsum(0) if rising else gaps),
    )


def attend(kind, max_length, projection, position_bias, time_bias, offsets, times):
    inputs = *projection.unbind(1), offsets, max_length
    if kind == "hstu":
        return attention.hstu_attention(*inputs, position_bias, time_bias, times)
    return attention.softmax_attention(*inputs, kind == "causal")


def by_formula(kind, max_length, projection, position_bias, time_bias, offsets, times):
    result = torch.zeros_like(projection[:, 0])
    for start, end in pairwise(offsets.tolist()):
        q, k, v = projection[start:end].unbind(1)
        scores = torch.einsum("ihd,jhd->hij", q, k) / q.shape[2] ** 0.5
        distances = torch.arange(len(q))[:, None] - torch.arange(len(q))
        if kind == "hstu":
            gaps = times[start:end, None] - times[start:end]
            scores = scores + position_bias[DISTANCES.of(distances)] + time_bias[GAPS.of(gaps)]
            weights = F.silu(scores) * (distances >= 0) / max_length
        else:
            weights = scores.masked_fill((distances < 0) & (kind == "causal"), -torch.inf).softmax(
                2
            )
        result[start:end] = torch.einsum("hij,jhd->ihd", weights, v)
    return result


def with_gradients(function, kind, max_length, inputs):
    """Return the result, and the gradients of the projection and of the biases that there are."""
    learnt = [x if x is None else x.detach().requires_grad_() for x in inputs[:3]]
    result = function(kind, max_length, *learnt, *inputs[3:])
    given = (torch.arange(result.numel(), device=result.device) % 13 - 6.0).view(result.shape)
    learnt = [x for x in learnt if x is not None]
    return result, *torch.autograd.grad(result, learnt, given.to(result), materialize_grads=True)


def test_buckets_are_exact_for_small_numbers_and_logarithmic_beyond():
    distances = torch.tensor([0, 1, 7, 8, 9, 10, 15, 16, 7167, 7168, 10**6])
    assert DISTANCES.of(distances).tolist() == [0, 1, 7, 8, 8, 9, 11, 12, 46, 47, 47]
    gaps = torch.tensor([-5, 0, 3, 4, 5, 6, 2**30 - 1, 2**30, 2**40])
    assert GAPS.of(gaps).tolist() == [0, 0, 3, 4, 4, 5, 59, 60, 61]


@pytest.mark.parametrize("kind", KINDS)
def test_plain_attention_follows_its_formula(kind):
    inputs = example(LENGTHS, rising=False)
    found = with_gradients(attend, kind, 50, inputs)
    expected = with_gradients(by_formula, kind, 50, inputs)
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=1e-5)
    assert not found[0][-5:].any() and not found[1][-5:].any()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("spare", [0, 3])
def test_batch_of_empty_sequences_gives_zeros(kind, spare):
    found = with_gradients(attend, kind, 50, example([0, 0], spare=spare))
    assert found[0].shape == (spare, 2, 6)
    assert not any(x.any() for x in found)


@pytest.mark.parametrize("kind", KINDS)
def test_attention_needs_no_values_to_give_its_shape(kind):
    inputs = example(LENGTHS)
    assert attend(kind, 50, *(x.to("meta") for x in inputs)).shape == (83, 2, 6)
    with FakeTensorMode() as mode:
        assert attend(kind, 50, *map(mode.from_tensor, inputs)).shape == (83, 2, 6)


@pytest.mark.slow
def test_exported_attention_takes_any_batch_size():
    class AllKinds(torch.nn.Module):
        def forward(self, padded, position_bias, time_bias, lengths, times):
            offsets = F.pad(lengths.cumsum(0), (1, 0))
            inputs = padded.flatten(0, 1), position_bias, time_bias, offsets, times.flatten()
            return [attend(kind, 10, *inputs) for kind in KINDS]

    def batch(lengths):
        projection, *biases, _, times = example(lengths, spare=10 * len(lengths) - sum(lengths))
        return projection.unflatten(0, (-1, 10)), *biases, torch.tensor(lengths), times.view(-1, 10)

    free = {0: torch.export.Dim("batch")}
    program = torch.export.export(
        AllKinds(), batch([3, 0, 10]), dynamic_shapes=(free, None, None, free, free)
    )
    for lengths in ([4], [0, 10, 2, 9, 0]):
        torch.testing.assert_close(program.module()(*batch(lengths)), AllKinds()(*batch(lengths)))
