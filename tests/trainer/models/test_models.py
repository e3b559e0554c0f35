import pytest
import torch

from trainer.models.config import DcnV2Config, DlrmConfig
from trainer.models.dcn_v2 import DcnV2
from trainer.models.dlrm import Dlrm


def test_dcn_v2_crosses_as_in_the_paper():
    model = DcnV2(DcnV2Config(cross_rank=2, bottom=[3]), 2, [4, 1])
    dense, embeddings = torch.randn(5, 2), torch.randn(5, 5)
    x = x0 = torch.cat([model.bottom(dense), embeddings], dim=1)
    for v, u in model.cross:
        x = x0 * (x @ (u.weight @ v.weight).T + u.bias) + x
    torch.testing.assert_close(model(dense, embeddings), model.top(x))


def test_dlrm_takes_each_pairs_dot_product_once():
    model = Dlrm(DlrmConfig(bottom=[4]), 2, [4, 4])
    dense, a, b = torch.randn(5, 2), torch.randn(5, 4), torch.randn(5, 4)
    d = model.bottom(dense)
    products = torch.stack([(d * a).sum(1), (d * b).sum(1), (a * b).sum(1)], dim=1)
    expected = model.top(torch.cat([d, products], dim=1))
    torch.testing.assert_close(model(dense, torch.cat([a, b], dim=1)), expected)


@pytest.mark.parametrize(("kind", "config"), [(Dlrm, DlrmConfig()), (DcnV2, DcnV2Config())])
@pytest.mark.parametrize(("dense_width", "dims"), [(3, [8, 5, 1]), (0, [8, 8]), (0, [3])])
def test_every_input_and_weight_gets_a_gradient(kind, config, dense_width, dims):
    model, embeddings = (
        kind(config, dense_width, dims),
        torch.randn(6, sum(dims), requires_grad=True),
    )
    logits = model(torch.randn(6, dense_width), embeddings)
    logits.sum().backward()
    assert logits.shape == (6,)
    assert embeddings.grad.abs().sum(0).all()
    assert all(weights.grad.any() for weights in model.parameters())
