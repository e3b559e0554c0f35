import pytest
import torch

from trainer.embeddings.plan import padded
from trainer.ops.columns import ColumnMap, Columns

BATCH = 37
WIDTHS = [(5, 130, 1), (16, 8, 256)]


def assert_moves_columns(move, device, widths, dtype=torch.float32):
    """Two blocks hold the features in reverse, and their sum is the matrix."""
    total = sum(map(padded, widths))
    blocks = torch.randint(-9, 9, (2, BATCH, total), device=device).to(dtype)
    divisor = 2.0 ** torch.randint(3, (BATCH, len(widths)), device=device)
    gradient = torch.randint(-9, 9, (BATCH, sum(widths) + 8), device=device).to(dtype)[:, 8:]
    columns, sums, spread = [], [], torch.zeros_like(blocks)
    for feature, width in enumerate(widths):
        start, at = sum(widths[:feature]), sum(map(padded, widths[feature + 1 :]))
        columns.append(Columns(start, width, feature, [(at, total), (BATCH * total + at, total)]))
        sums.append(blocks[:, :, at : at + width].sum(0) / divisor[:, feature, None])
        spread[:, :, at : at + width] = gradient[:, start:][:, :width] / divisor[:, feature, None]
    column_map = ColumnMap(columns, torch.device(device))

    matrix = torch.full_like(gradient, torch.nan).contiguous()
    move(column_map, matrix, blocks.flatten(), divisor, False)
    assert torch.equal(matrix, torch.cat(sums, dim=1).to(dtype))
    flat = torch.full_like(blocks, torch.nan).flatten()
    move(column_map, gradient, flat, divisor, True)
    assert torch.equal(flat, spread.flatten())


def by_methods(column_map, matrix, flat, divisor, spreads):
    (column_map.spread if spreads else column_map.gather)(matrix, flat, divisor)


@pytest.mark.parametrize("widths", WIDTHS)
@pytest.mark.parametrize(
    ("device", "dtype"),
    [
        ("cpu", torch.float32),
        pytest.param("cuda", torch.float32, marks=pytest.mark.gpu),
        pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu),
    ],
)
def test_columns_are_summed_and_their_gradient_is_spread(device, dtype, widths):
    assert_moves_columns(by_methods, device, widths, dtype)


@pytest.mark.parametrize("widths", WIDTHS)
def test_the_gpus_kernel_moves_columns_in_the_interpreter(interpreter, widths):
    def work(comm):
        from trainer.ops.triton.columns import move

        assert_moves_columns(move, "cpu", widths)

    interpreter.run(1, work)
