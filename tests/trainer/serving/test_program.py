"""Our reader of `model.pt2`, on what a user's model may do, against the model itself."""

import pytest
import torch
from torch import nn

from trainer.serving.program import Program
from trainer.serving.tables import CPU


class Varied(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)
        self.recurrent = nn.GRU(4, 4, batch_first=True)
        self.convolution = nn.Conv1d(3, 3, 1)
        self.empty = nn.Parameter(torch.zeros(0))
        self.transposed = nn.Parameter(torch.randn(4, 4).T)
        self.register_buffer("unsaved", torch.randn(4), persistent=False)
        self.constant = torch.tensor([2, 0])

    def forward(self, x):
        tokens = self.recurrent(self.attention(x, x, x)[0])[0] + self.convolution(x).contiguous()
        best, places = tokens.max(dim=1)
        with torch.no_grad():
            mixed = torch.einsum("bld,de->be", tokens, self.transposed)
        with torch.autocast("cpu", torch.bfloat16):
            rounded = best @ self.transposed
        first, second = mixed.chunk(2, dim=1)
        written = torch.zeros(x.shape[0], 4)
        other = torch.zeros(x.shape[0], 4)  # the same call, and yet another tensor
        written[:, 1:3] = first * second
        other.view(-1)[::2] += 1
        written = written + other + best.exp() * best.exp()
        masked = best.masked_fill(places == 0, -torch.inf).clamp(min=-2) * torch.tensor(0.5)
        rest = tokens[:, self.constant].sum(dim=1) * self.unsaved + self.empty.sum()
        return written + masked + rest + rounded.float() * (x.shape[0] // 2 + 1) ** 0.5


class Branching(nn.Module):
    def forward(self, x):
        positive = x[x > 0].sum()
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, [x]) + positive


@pytest.mark.filterwarnings("ignore:The tensor attributes", "ignore:No complete tensor")
@pytest.mark.parametrize("kind", [Varied, Branching])
def test_a_program_gives_what_its_model_does(tmp_path, kind):
    model = kind().eval().requires_grad_(False)
    free = [{0: torch.export.Dim.DYNAMIC}]
    traced = torch.export.export(model, (torch.randn(7, 3, 4),), dynamic_shapes=free)
    torch.export.save(traced, tmp_path / "model.pt2")
    program = Program.read(tmp_path / "model.pt2", CPU, in_bf16=False, like=None)
    assert program.reads_values == (kind is Branching)
    for x in (torch.rand(5, 3, 4), torch.randn(2, 3, 4) - 1):
        torch.testing.assert_close(program([x]), model(x))
