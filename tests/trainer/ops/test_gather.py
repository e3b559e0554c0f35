"""The GPU's kernels against the CPU's plain PyTorch."""

import pytest
import torch

from trainer.ops.gather import add_rows, take_rows

pytestmark = pytest.mark.gpu


def on_gpu(*tensors):
    return [tensor if tensor is None else tensor.cuda() for tensor in tensors]


@pytest.mark.parametrize(
    ("width", "weighted", "dtype"),
    [(1, True, torch.float32), (64, False, torch.bfloat16), (2045, True, torch.bfloat16)],
)
def test_gather_and_scatter_add_kernels_match_the_cpu(width, weighted, dtype):
    torch.manual_seed(0)
    rows, at = torch.randn(9, width + 3), torch.randint(-1, 9, (37, 11))
    weights = torch.randn(at.shape) if weighted else None
    taken = take_rows(rows[:, :width], at, weights, dtype)
    assert torch.equal(take_rows(rows.cuda()[:, :width], *on_gpu(at, weights), dtype).cpu(), taken)

    for sources in (None, torch.randint(5, (at.numel(),))):
        arguments = rows.clone(), at, weights, taken.flatten(end_dim=1), sources
        add_rows(*(copies := on_gpu(*arguments)))
        add_rows(*arguments)
        torch.testing.assert_close(copies[0].cpu(), arguments[0], atol=1e-4, rtol=1e-5)
