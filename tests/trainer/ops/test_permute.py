import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from trainer.ops.permute import ColumnPermutation, copied

EDGES = st.sampled_from([0, 1, 4, 8, 10, 16])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
@given(start=EDGES, width=EDGES, rest=EDGES, unit=st.sampled_from([1, 2, 4]), data=st.data())
def test_packed_columns_move_as_single_columns_would(dtype, start, width, rest, unit, data):
    whole = torch.arange(3 * (start + width + rest)).view(3, start + width + rest).to(dtype)
    matrix = whole[:, start : start + width]
    order = data.draw(st.permutations(range(width // unit)))
    chosen = torch.tensor([unit * n + i for n in order for i in range(unit)], dtype=torch.int64)
    assert torch.equal(ColumnPermutation(chosen)(matrix), matrix[:, chosen])

    copy, expected = copied(matrix), matrix.clone()
    whole.zero_()
    assert copy.is_contiguous()
    assert torch.equal(copy, expected)
