"""The fused cross layers, beside the plain ones."""

import pytest
import torch

from trainer.ops.cross import HOPPER, cross
from trainer.ops.cross_cpu import cross_on_cpu


def plain(first, downs, ups, biases):
    crossed = first
    for down, up, bias in zip(downs, ups, biases, strict=True):
        crossed = first * (crossed @ down.T @ up.T + bias) + crossed
    return crossed


def fused(*arguments):
    return cross(*arguments)[-1]


def errors(function, shape, dtype, device):
    """Return how far the output and each gradient are from exact, relative to their size."""
    batch, width, rank, layers = shape
    torch.manual_seed(0)
    first, given = torch.randn(2, batch, width, device=device).to(dtype)
    downs, ups = (
        [(torch.randn(a, b, device=device) / (4 * b) ** 0.5).to(dtype) for _ in range(layers)]
        for a, b in ((rank, width), (width, rank))
    )
    biases = list(torch.randn(layers, width, device=device) / 4)

    def passes(function, cast):
        x, *weights = leaves = [cast(t).requires_grad_() for t in (first, *downs, *ups, *biases)]
        output = function(x, *(weights[n * layers : (n + 1) * layers] for n in range(3)))
        return output, *torch.autograd.grad(output, leaves, given.to(output.dtype))

    pairs = zip(passes(function, torch.clone), passes(plain, torch.Tensor.double), strict=True)
    return torch.stack([(found - exact).norm() / exact.norm() for found, exact in pairs]).detach()


@pytest.mark.parametrize("shape", [(130, 136, 72, 3), (1, 5, 3, 1)])
@pytest.mark.parametrize(("dtype", "bound"), [(torch.float32, 1e-6), (torch.bfloat16, 2**-6)])
def test_a_cpus_cross_layers_match_plain_layers_in_output_and_gradients(shape, dtype, bound):
    assert errors(cross_on_cpu, shape, dtype, "cpu").max() < bound


def test_interpreted_cross_kernels_match_plain_layers_in_output_and_gradients(interpreter):
    def work(comm):
        for shape in ((130, 136, 72, 3), (128, 128, 64, 1), (5, 16, 8, 4)):
            assert errors(fused, shape, torch.float32, comm.device).max() < 1e-6
        compiled = torch.compile(fused, fullgraph=True, backend="aot_eager")
        assert errors(compiled, (3, 8, 8, 2), torch.float32, comm.device).max() < 1e-6

    interpreter.run(1, work)


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(130, 136, 72, 3), (1, 24, 8, 2), (1024, 3456, 512, 3)])
def test_fused_cross_layers_match_plain_layers_within_bf16_rounding(shape):
    if torch.cuda.get_device_properties().major < HOPPER:
        pytest.skip("this GPU runs the plain layers")
    assert errors(fused, shape, torch.bfloat16, "cuda").max() < 2**-6
