"""Our own lookup and update, beside FBGEMM's."""

from itertools import count
from unittest.mock import patch

import pytest
import torch

from trainer.core.sections.optimizer import SparseOptimizerConfig
from trainer.embeddings.plan import padded
from trainer.embeddings.tables.buffers import ShardShape
from trainer.embeddings.tables.fbgemm_backend import FbgemmBackend
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.embeddings.tables.selection import backend_for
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
    optimizer, layout = SparseOptimizerConfig(name=name), RowLayout(name, width)
    made = [ShardShape(rows, layout) for rows in ROWS], SHARD_OF_FEATURE, optimizer, device, dtype
    ours, theirs = both = backend_for([layout], GPU)(*made), FbgemmBackend(*made)
    assert type(ours) is not FbgemmBackend
    for backend in both:
        backend.follow(1 / n for n in count(64))
    for samples, longest in batches:
        for shard, rows in enumerate(ROWS):
            weights = torch.randint(-9, 10, (rows, width)) / 8
            for backend in both:
                backend.buffers.tensors(shard)["weights"].copy_(weights)
        bags = bags_of(samples, longest, device)
        gradient = torch.randint(-3, 4, (samples, len(SHARD_OF_FEATURE), padded(width)))
        gradient[..., width:] = 0
        sums, contexts = zip(*(backend.look_up(bags) for backend in both), strict=True)
        assert torch.equal(*sums)
        for backend, context in zip(both, contexts, strict=True):
            backend.update(backend.sort(context), gradient.flatten(1).to(device, dtype))
        for shard in range(len(ROWS)):
            torch.testing.assert_close(
                ours.buffers.parts(shard), theirs.buffers.parts(shard), atol=1e-6, rtol=2e-6
            )


def test_interpreted_triton_kernels_match_fbgemm_wherever_chunks_cut_a_row(interpreter):
    def work(comm):
        from trainer.embeddings.tables import triton_backend

        with patch.multiple(triton_backend, CHUNK=8, EDGES_AHEAD=2):
            for case in CASES:
                check_against_fbgemm(*case, [(1, 2), (3, 0), (9, 8)], comm.device)

    interpreter.run(1, work)


def check_growth(make_backend, device):
    """A cache grows while an update is pending, which must then reach the new memory."""
    optimizer = SparseOptimizerConfig(name="adagrad", lr=1, eps=1e-12)
    backend = make_backend([ShardShape(3, RowLayout("adagrad", 4))], [0], optimizer, device)
    backend.buffers.tensors(0)["weights"].copy_(torch.arange(3.0)[:, None])
    _, pending = backend.look_up(Bags(*torch.tensor([[1, 2], [0, 2]], device=device).clone()))
    backend.grow(5)
    backend.update(backend.sort(pending), torch.full((1, 4), 2.0, device=device))
    tensors = backend.buffers.tensors(0)
    assert tensors["weights"][:, 0].tolist() == pytest.approx([0, 0, 1, 0, 0], abs=1e-6)
    assert tensors["sum"][:, 0].tolist() == [0, 4, 4, 0, 0]


def test_each_backend_keeps_its_rows_and_pending_updates_as_it_grows(interpreter):
    def work(comm):
        for make_backend in (FbgemmBackend, backend_for([RowLayout("adagrad", 4)], GPU)):
            check_growth(make_backend, comm.device)

    interpreter.run(1, work)


@pytest.mark.gpu
def test_each_backend_grows_on_a_gpu():
    for make_backend in (FbgemmBackend, backend_for([RowLayout("adagrad", 4)], GPU)):
        check_growth(make_backend, GPU)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "width"), [*CASES, ("adagrad", 256)])
def test_triton_kernels_match_fbgemm_on_a_gpu(name, width):
    dtype = torch.bfloat16 if width % 128 == 0 else torch.float32
    check_against_fbgemm(name, width, [(1, 2), (3, 0), (77, 9), (1000, 40)], GPU, dtype)


@pytest.mark.gpu
def test_rows_past_two_to_the_31_floats_are_reached():
    rows, layout = 2**24 + 9, RowLayout("sgd", 128)
    optimizer = SparseOptimizerConfig(name="sgd", lr=1)
    backend = backend_for([layout], GPU)([ShardShape(rows, layout)], [0], optimizer, GPU)
    bags = Bags(torch.full((300,), rows - 1, device=GPU), torch.tensor([0, 300], device=GPU))
    backend.update(backend.sort(backend.look_up(bags)[1]), torch.ones(1, 128, device=GPU))
    assert backend.look_up(bags)[0].tolist() == [[-300 * 300] * 128]
    assert not backend.buffers.padded_weights(0)[:-1].any()


@pytest.mark.parametrize(
    "layouts",
    [
        [RowLayout("adam", 16)],
        [RowLayout("sgd", 16, torch.float16)],
        [RowLayout("sgd", 260)],
        [RowLayout("sgd", 16), RowLayout("sgd", 32)],
    ],
)
def test_tables_that_the_triton_backend_cannot_train_stay_with_fbgemm(layouts):
    assert backend_for(layouts, GPU) is FbgemmBackend
