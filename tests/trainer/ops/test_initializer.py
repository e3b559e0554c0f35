import pytest
import torch

from trainer.ops.initializer import initial_rows

# Checkpoints rest on these: rows 0, 1 and 2**40 of table "user" under seed 0, times 2**23 / scale.
GOLDEN = [[-3260815, -2159954, -1268531], [4603447, 7456016, 6343014], [-3253644, 353767, 3753370]]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_initial_values_never_change(device):
    values = initial_rows(0, "user", 0.01, torch.tensor([0, 1, 2**40], device=device), range(3))
    assert torch.equal(values.cpu(), torch.tensor(GOLDEN).float() * torch.tensor(0.01 / 2**23))


def test_a_value_does_not_depend_on_the_shard_around_it():
    whole = initial_rows(3, "t", 1, torch.arange(10), range(8))
    assert torch.equal(
        initial_rows(3, "t", 1, torch.tensor([7, 2]), range(4, 6)), whole[[7, 2], 4:6]
    )


def test_values_are_uniform_and_unrelated_across_seeds_tables_rows_and_columns():
    rows = torch.arange(10_000)
    base, *others = (
        initial_rows(*key, 1, rows, range(2)) for key in [(0, "a"), (1, "a"), (0, "b")]
    )
    assert base.histc(4, -1, 1).tolist() == pytest.approx([5000] * 4, rel=0.05)
    series = torch.cat([base, *others, base.roll(1, 0)], dim=1).T
    assert (series.corrcoef() - torch.eye(8)).abs().max() < 0.04
