"""Jagged attention: the plain versions against their formulas, and the kernels against those."""

from functools import partial
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

from trainer.ops import attention
from trainer.ops.attention import DISTANCES, GAPS, POSITION_BUCKETS, TIME_BUCKETS, hstu, plain
from trainer.runtime.cuda_graph import Graph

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


def attend(kind, max_length, projection, position_bias, time_bias, offsets, times, by=attention):
    inputs = *projection.unbind(1), offsets, max_length
    if kind == "hstu":
        return by.hstu_attention(*inputs, position_bias, time_bias, times)
    return by.softmax_attention(*inputs, kind == "causal")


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


def worst_error(found, kind, max_length, inputs):
    """Return the largest relative error of a result and its gradients, beside the twin in fp64."""
    exact = [x.double() if x is not None and x.is_floating_point() else x for x in inputs]
    expected = with_gradients(partial(attend, by=plain), kind, max_length, exact)
    spare = slice(int(inputs[3][-1]), None)
    assert not found[0][spare].any() and not found[1][spare].any()
    found, expected = ([x[0], *x[1].unbind(1), *x[2:]] for x in (found, expected))
    errors = [
        (a - b).norm() / b.norm().clamp(min=1e-30) for a, b in zip(found, expected, strict=True)
    ]
    return float(torch.stack(errors).max().detach())


def interpreted_error(inputs, max_length, function=attend):
    from triton.runtime import interpreter

    # Its loops' bounds are arrays of one number, which NumPy's `int` no longer takes.
    patch_tensor = interpreter._patch_lang_tensor

    def with_loop_bounds(tensor, scope):
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    with patch.object(interpreter, "_patch_lang_tensor", with_loop_bounds):
        found = with_gradients(partial(function, by=hstu), "hstu", max_length, inputs)
    return worst_error(found, "hstu", max_length, inputs)


def test_interpreted_hstu_kernels_match_the_twin(interpreter):
    def work(comm):
        torch.use_deterministic_algorithms(True)  # which fills new tensors with NaN
        try:
            assert interpreted_error(example([3, 0, 66], spare=35, rising=False), 70) < 1e-6
        finally:
            torch.use_deterministic_algorithms(False)

    interpreter.run(1, work)


@pytest.mark.slow
def test_interpreted_hstu_kernels_match_the_twin_in_both_tilings_and_without_a_bias(interpreter):
    def work(comm):
        projection, position_bias, time_bias, *rest = example([200, 5], heads=1, dim=16, spare=0)
        with patch.object(hstu, "FRUGAL_TILING", hstu.FAST_TILING):
            for biases in ((position_bias, None), (None, time_bias)):
                assert interpreted_error((projection, *biases, *rest), 200) < 1e-6
        with patch.object(hstu, "SCORE_GRAD_BYTES", 1):  # a head at a time
            assert interpreted_error(example([9]), 9) < 1e-6
        projection, _, _, *rest = example([9])
        assert interpreted_error((projection, None, None, *rest), 9) < 1e-6
        compiled = torch.compile(attend, fullgraph=True, backend="aot_eager")
        for lengths in ([9, 2], [3, 30]):  # the second makes the number of tokens free
            assert interpreted_error(example(lengths, heads=1), 30, compiled) < 1e-6

    interpreter.run(1, work)


TOLERANCES = {torch.float32: 5e-6, torch.bfloat16: 2**-6}


def on_gpu(inputs, dtype):
    return [inputs[0].to("cuda", dtype), *(x.cuda() for x in inputs[1:])]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("dim", [6, 50, 128, 256])
def test_attention_on_a_gpu_matches_the_twin(kind, dtype, dim):
    lengths = [*LENGTHS, 700, 128, 129, 64, 333]
    inputs = on_gpu(example(lengths, heads=3, dim=dim, spare=300, rising=dim > 50), dtype)
    torch.full((2**26,), torch.nan, device="cuda")  # for the allocator to hand out again
    found = with_gradients(attend, kind, 700, inputs)
    assert worst_error(found, kind, 700, inputs) < TOLERANCES[dtype]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["causal", "hstu"])
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_attention_is_compiled_once_and_captured_for_any_lengths(kind, dtype):
    torch.compiler.reset()
    compiled = torch.compile(attend, fullgraph=True, dynamic=False)

    def with_free_tokens(kind, max_length, *inputs):
        torch._dynamo.mark_dynamic(inputs[0], 0)
        torch._dynamo.maybe_mark_dynamic(inputs[4], 0)
        return compiled(kind, max_length, *inputs)

    def passes(*inputs):
        return with_gradients(with_free_tokens, kind, 200, inputs)

    def batch(lengths, tokens):
        return on_gpu(example(lengths, dim=32, spare=tokens - sum(lengths)), dtype)

    graph = Graph(passes, batch([0, 0, 0], 400))
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        passes(*batch([0, 0, 0], 400))
    has_kernel = kind == "hstu" or dtype != torch.float32
    assert has_kernel == any(event.name.startswith("shardline::") for event in profile.events())
    for lengths in ([200, 0, 70], [1, 199, 200]):
        inputs = batch(lengths, 400)
        assert worst_error(graph(*inputs), kind, 200, inputs) < TOLERANCES[dtype]
    inputs = batch([5, 150, 30], 256)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert worst_error(passes(*inputs), kind, 200, inputs) < TOLERANCES[dtype]
