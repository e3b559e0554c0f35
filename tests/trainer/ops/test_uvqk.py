"""HSTU's fused projection, beside the plain one."""

from functools import partial

import pytest
import torch
import torch.nn.functional as F

from trainer.ops.cross import HOPPER
from trainer.ops.uvqk import fused_uvqk, uvqk


def plain(x, weight, bias):
    return F.silu(F.linear(x, weight, bias)).chunk(4, dim=1)


def fused(x, weight, bias):
    return fused_uvqk(x, weight, bias)


def plain_with_norm(x, weight, bias):
    return plain(F.layer_norm(x, x.shape[1:], eps=1e-6), weight, bias)


def worst_error(function, exact_function, tokens, width, device):
    """Return the largest relative error of the parts, and of their inputs' gradients."""
    torch.manual_seed(0)
    x, *given = torch.randn(5, tokens, width, device=device)
    weight = torch.randn(4 * width, width, device=device) / width**0.5
    bias = torch.randn(4 * width, device=device)

    def passes(function, cast):
        leaves = [cast(t).requires_grad_() for t in (x, weight, bias)]
        parts = function(*leaves)
        return *parts, *torch.autograd.grad(parts, leaves, [g.to(parts[0].dtype) for g in given])

    pairs = zip(
        passes(function, torch.clone), passes(exact_function, torch.Tensor.double), strict=True
    )
    return torch.stack([(found - exact).norm() / exact.norm() for found, exact in pairs]).max()


def test_interpreted_projection_matches_the_plain_one_in_parts_and_gradients(interpreter):
    def work(comm):
        assert worst_error(fused, plain, 130, 256, comm.device) < 1e-6

    interpreter.run(1, work)


@pytest.mark.gpu
def test_compiled_projection_is_fused_and_matches_the_plain_one_within_bf16_rounding():
    if torch.cuda.get_device_properties().major < HOPPER:
        pytest.skip("this GPU runs the plain projection")
    compiled = torch.compile(torch.autocast("cuda", torch.bfloat16)(uvqk), fullgraph=True)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        assert worst_error(partial(compiled, eps=1e-6), plain_with_norm, 1000, 512, "cuda") < 2**-7
    assert any(event.name == "shardline::uvqk" for event in profile.events())
