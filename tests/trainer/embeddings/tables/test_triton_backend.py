"""Our own lookup and update, beside FBGEMM's."""

from itertools import count
from unittest.mock import patch

import pytest
import torch

from trainer.core.optimizer_config import SparseOptimizerConfig
from trainer.embeddings.plan import padded
from trainer.embeddings.tables.backend import backend_for
from trainer.embeddings.tables.fbgemm_backend import FbgemmBackend
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.ops.jagged import Bags, offsets_of

GPU = torch.device("cuda:0")
ROWS, SHARD_OF_FEATURE = (1, 3, 1000), [0, 1, 2, 2]
CASES = [("sgd", 4), ("adagrad", 18), ("rowwise_adagrad", 5), ("rowwise_adagrad", 128)]


def bags_of(samples, longest, device):
    lengths = torch.randint(longest + 1, (len(SHARD_OF_FEATURE), samples))
    pairs = zip(SHARD_OF_FEATURE, lengths.sum(1).tolist(), strict=True)
    ids = torch.cat([(torch.rand(n) ** 4 * ROWS[shard]).long() for shard, n in pairs])
    return Bags(ids.to(device), offsets_of(lengths.to(device)))


def check_against_fbgemm(name, width, batches, device, dtype=torch.float32):
    """Gradients are small whole numbers, whose sums are exact in any order."""
    torch.manual_seed(0)
    optimizer, record = SparseOptimizerConfig(name=name), RowLayout(name, width)
    made = [(rows, record) for rows in ROWS], SHARD_OF_FEATURE, optimizer, device, dtype
    ours, theirs = both = backend_for([record], GPU)(*made), FbgemmBackend(*made)
    assert type(ours) is not FbgemmBackend
    for kernel in both:
        kernel.follow(1 / n for n in count(64))
    for samples, longest in batches:
        for shard, rows in enumerate(ROWS):
            weights = torch.randint(-9, 10, (rows, width)) / 8
            for kernel in both:
                kernel.tensors(shard)["weights"].copy_(weights)
        bags = bags_of(samples, longest, device)
        gradient = torch.randint(-3, 4, (samples, len(SHARD_OF_FEATURE), padded(width)))
        gradient[..., width:] = 0
        sums, tapes = zip(*(kernel.look_up(bags) for kernel in both), strict=True)
        assert torch.equal(*sums)
        for kernel, tape in zip(both, tapes, strict=True):
            kernel.update(kernel.sort(tape), gradient.flatten(1).to(device, dtype))
        for shard in range(len(ROWS)):
            torch.testing.assert_close(ours.parts(shard), theirs.parts(shard), atol=1e-6, rtol=2e-6)


def test_interpreted_triton_kernels_match_fbgemm_wherever_chunks_cut_a_row(interpreter):
    def work(peers):
        from trainer.embeddings.tables import triton_backend

        with patch.multiple(triton_backend, CHUNK=8, EDGES_AHEAD=2):
            for case in CASES:
                check_against_fbgemm(*case, [(1, 2), (3, 0), (9, 8)], peers.device)

    interpreter.run(1, work)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "width"), [*CASES, ("adagrad", 256)])
def test_triton_kernels_match_fbgemm_on_a_gpu(name, width):
    dtype = torch.bfloat16 if width % 128 == 0 else torch.float32
    check_against_fbgemm(name, width, [(1, 2), (3, 0), (77, 9), (1000, 40)], GPU, dtype)


@pytest.mark.gpu
def test_rows_past_two_to_the_31_floats_are_reached():
    rows, record = 2**24 + 9, RowLayout("sgd", 128)
    optimizer = SparseOptimizerConfig(name="sgd", lr=1)
    kernel = backend_for([record], GPU)([(rows, record)], [0], optimizer, GPU)
    bags = Bags(torch.full((300,), rows - 1, device=GPU), torch.tensor([0, 300], device=GPU))
    kernel.update(kernel.sort(kernel.look_up(bags)[1]), torch.ones(1, 128, device=GPU))
    assert kernel.look_up(bags)[0].tolist() == [[-300 * 300] * 128]
    assert not kernel.padded_weights[0][:-1].any()


@pytest.mark.parametrize(
    "records",
    [
        [RowLayout("adam", 16)],
        [RowLayout("sgd", 16, torch.float16)],
        [RowLayout("sgd", 260)],
        [RowLayout("sgd", 16), RowLayout("sgd", 32)],
    ],
)
def test_tables_that_the_triton_backend_cannot_train_stay_with_fbgemm(records):
    assert backend_for(records, GPU) is FbgemmBackend
