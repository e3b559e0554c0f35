import torch

from trainer.runtime.cpu import fastest_products


def test_the_fastest_products_keep_the_precision_of_fp32():
    left, right = torch.randn(2, 256, 256, generator=torch.Generator().manual_seed(0))
    with fastest_products():
        product = left @ right
    exact = left.double() @ right.double()
    assert (product - exact).norm() / exact.norm() < 1e-6  # in bf16 it would be 2e-3
    assert torch.get_float32_matmul_precision() == "highest"
