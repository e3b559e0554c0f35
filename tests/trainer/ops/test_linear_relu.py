"""The fused linear layer and ReLU, beside the two apart."""

import pytest
import torch
import torch.nn.functional as F

from trainer.ops.linear_relu import linear_relu


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("rows", "inputs", "outputs"), [(1, 1, 1), (37, 13, 24), (64, 32, 8)])
def test_it_gives_the_plain_output_and_gradients(device, rows, inputs, outputs):
    """The values are small integers, whose sums are exact. Some outputs are exactly 0."""
    torch.manual_seed(0)
    shapes = (rows, inputs), (outputs, inputs), (outputs,), (rows, outputs)
    *leaves, given = (torch.randint(-2, 3, x).to(device, torch.bfloat16) for x in shapes)

    def passes(function):
        output = function(*(x.requires_grad_() for x in leaves))
        return output, *torch.autograd.grad(output, leaves, given)

    fused = torch.compile(linear_relu, fullgraph=True, backend="aot_eager")
    plain = passes(lambda *arguments: F.linear(*arguments).relu())
    torch.testing.assert_close(passes(fused), plain, atol=0, rtol=0)
