"""Both backends' lookup and update on padded bags, beside plain PyTorch."""

from unittest.mock import patch

import pytest
import torch

from tests.support.bags import random_bags, real_ids, to
from trainer.core.sections.optimizer import SparseOptimizerConfig
from trainer.embeddings.plan import Shard, padded
from trainer.embeddings.tables.buffers import ShardShape
from trainer.embeddings.tables.fbgemm_backend import FbgemmBackend
from trainer.embeddings.tables.row_layout import RowLayout
from trainer.embeddings.tables.selection import backend_for, group_key
from trainer.ops.jagged import Bags

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
ROWS, SHARD_OF_FEATURE = (1, 3, 1000), [0, 1, 2, 2]
FEATURES, FIRST_KEYS = len(SHARD_OF_FEATURE), torch.tensor([0, 1, 4, 4])
SCHEDULE = {"warmup_steps": 4, "decay": "cosine", "decay_steps": 5}
DONE = 2  # steps, as after a restore
WITHOUT_ADAM = [
    RowLayout("sgd", 4),
    RowLayout("adagrad", 18),
    RowLayout("rowwise_adagrad", 5),
    RowLayout("rowwise_adagrad", 128),
    RowLayout("rowwise_adagrad", 2044, torch.float16),
]
LAYOUTS = [*WITHOUT_ADAM, RowLayout("adam", 6), RowLayout("adam", 520, torch.float16)]


def plain_update(optimizer, tensors, keys, gradient, step):
    def moved(name, decay, increment):
        tensors[name][keys] = decay * tensors[name][keys] + increment
        return tensors[name][keys]

    beta1, beta2 = optimizer.betas
    if optimizer.name == "adagrad":
        gradient = gradient / (moved("sum", 1, gradient**2).sqrt() + optimizer.eps)
    elif optimizer.name == "rowwise_adagrad":
        gradient = (
            gradient / (moved("sum", 1, (gradient**2).mean(1)).sqrt() + optimizer.eps)[:, None]
        )
    elif optimizer.name == "adam":
        means = moved("exp_avg", beta1, (1 - beta1) * gradient) / (1 - beta1**step)
        squares = moved("exp_avg_sq", beta2, (1 - beta2) * gradient**2) / (1 - beta2**step)
        gradient = means / (squares.sqrt() + optimizer.eps)
    weights = tensors["weights"]
    weights[keys] = (weights[keys] - next(optimizer.rates(step - 1, 0)) * gradient).to(weights)


def train(backend, bags, gradient):
    sums, context = backend.look_up(bags)
    backend.update(backend.sort(context), gradient)
    return sums


def check_training(make_backend, layout, batches, device, dtype=torch.float32, train=train):
    """Weights and gradients are small multiples of an eighth, whose sums are exact in any order."""
    torch.manual_seed(0)
    width = layout.width
    optimizer = SparseOptimizerConfig(
        name=layout.optimizer, lr=1 / 64, betas=(0.75, 0.875), schedule=SCHEDULE
    )
    shapes = [ShardShape(rows, layout) for rows in ROWS]
    backend = make_backend(shapes, SHARD_OF_FEATURE, optimizer, device, dtype)
    backend.follow(optimizer.rates(DONE, 0))
    backend.set_updates(DONE)
    shards = [backend.buffers.tensors(n) for n in range(len(ROWS))]

    def stacked():
        return {name: torch.cat([shard[name] for shard in shards]).cpu() for name in shards[0]}

    for step, batch in enumerate(batches, DONE + 1):
        for shard in shards:
            shard["weights"].copy_(torch.randint(-9, 10, shard["weights"].shape) / 8)
        expected = stacked()
        bags = random_bags([ROWS[shard] for shard in SHARD_OF_FEATURE], *batch)
        ids, sample, feature = real_ids(bags, FEATURES)
        keys = ids + FIRST_KEYS[feature]
        gradient = torch.randint(-3, 4, (batch[0], FEATURES, padded(width))).float()
        gradient[..., width:] = 0
        sums = torch.zeros_like(gradient)
        taken = expected["weights"][keys].float()
        sums[..., :width].index_put_((sample, feature), taken, accumulate=True)
        total = torch.zeros(sum(ROWS), width).index_add_(0, keys, gradient[sample, feature, :width])
        plain_update(optimizer, expected, keys.unique(), total[keys.unique()], step)

        with torch.no_grad():
            backend.look_up(to(device, bags))  # an evaluation is not a step
        found = train(backend, to(device, bags), gradient.flatten(1).to(device, dtype))
        assert torch.equal(found.cpu(), sums.flatten(1).to(dtype))
        for name, values in stacked().items():
            error = 1e-3 if values.dtype == torch.float16 else 4e-6
            torch.testing.assert_close(values, expected[name], atol=error, rtol=error)


@pytest.mark.parametrize("layout", WITHOUT_ADAM, ids=str)
def test_fbgemm_trains_as_plain_pytorch_does(layout):
    check_training(FbgemmBackend, layout, [(1, 2, 0), (3, 0, 5), (9, 8, 20)], CPU)


@pytest.mark.parametrize("layout", WITHOUT_ADAM, ids=str)
def test_fbgemms_update_gives_the_same_bits_on_one_thread_and_on_two(layout):
    def trained(parallel_ids):
        torch.manual_seed(0)
        shapes = [ShardShape(rows, layout) for rows in ROWS]
        optimizer = SparseOptimizerConfig(name=layout.optimizer)
        backend = FbgemmBackend(shapes, SHARD_OF_FEATURE, optimizer, CPU)
        bags = random_bags([ROWS[shard] for shard in SHARD_OF_FEATURE], 64, 8, 0)
        with patch("trainer.embeddings.tables.fbgemm_backend.PARALLEL_IDS", parallel_ids):
            train(backend, bags, torch.randn(64, backend.width))
        return [backend.buffers.tensors(n) for n in range(len(ROWS))]

    torch.set_num_threads(2)
    try:
        torch.testing.assert_close(trained(2**20), trained(0), atol=0, rtol=0)
        assert torch.get_num_threads() == 2
    finally:
        torch.set_num_threads(1)


def in_shared_matrix(first_columns):
    """Return a `train` whose sums lie among others', and whose gradient is a slice too."""

    def train(backend, bags, gradient):
        samples, width = len(gradient), backend.width // FEATURES
        own = [column for first in first_columns for column in range(first, first + width)]
        shared = gradient.new_full((samples, max(own) + 9), 7)
        wider = gradient.new_full((samples, max(own) + 14), torch.nan)[:, 4:]
        wider[:, own] = gradient
        backend.share_matrix(first_columns)
        backend.update(backend.sort(backend.look_up(bags, shared)[1]), wider)
        sums = shared[:, own]
        shared[:, own] = 7
        assert (shared == 7).all()
        return sums

    return train


def check_shared_matrix(make_backend, device, first_columns=(40, 4, 24, 12)):
    layout = RowLayout("rowwise_adagrad", 5)
    train = in_shared_matrix(first_columns)
    check_training(make_backend, layout, [(1, 2, 0), (4, 6, 9)], device, train=train)


def test_backends_train_in_some_columns_of_a_shared_matrix(interpreter):
    check_shared_matrix(FbgemmBackend, CPU, (4, 12, 20, 28))
    interpreter.run(1, lambda comm: check_shared_matrix(backend_for(GPU), CPU))


@pytest.mark.gpu
def test_triton_kernels_train_in_some_columns_of_a_shared_matrix():
    check_shared_matrix(backend_for(GPU), GPU)


def test_interpreted_triton_kernels_train_as_plain_pytorch_does(interpreter):
    def work(comm):
        from trainer.ops.triton import row_update

        with patch.multiple(row_update, CHUNK=8, NARROW_CHUNK=4, SPAN=2, EDGES_AHEAD=2):
            for layout in LAYOUTS:
                check_training(backend_for(GPU), layout, [(1, 2, 0), (2, 0, 5), (4, 6, 9)], CPU)

    interpreter.run(1, work)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [*LAYOUTS, RowLayout("adagrad", 256)], ids=str)
def test_triton_kernels_train_as_plain_pytorch_does(layout):
    dtype = torch.bfloat16 if layout.width % 128 == 0 else torch.float32
    batches = [(1, 2, 1), (3, 0, 5), (77, 9, 0), (1000, 40, 9000)]
    check_training(backend_for(GPU), layout, batches, GPU, dtype)


@pytest.mark.gpu
@pytest.mark.parametrize("layout", [RowLayout("rowwise_adagrad", 128), RowLayout("adam", 6)])
def test_a_replayed_graph_follows_the_ids_the_schedule_and_the_step_count(layout):
    held = {}

    def replay(backend, bags, gradient):
        if not held:  # the first step is eager, which compiles the kernels
            held["inputs"] = inputs = bags.ids.new_full((20_000,), -5), bags.offsets, gradient
            inputs[0][: len(bags.ids)] = bags.ids
            sums = train(backend, Bags(*inputs[:2]), gradient)
            held["graph"] = torch.cuda.CUDAGraph()
            with torch.cuda.graph(held["graph"]):
                held["sums"] = train(backend, Bags(*inputs[:2]), gradient)
            return sums
        for buffer, values in zip(held["inputs"], (*bags[:2], gradient), strict=True):
            buffer[: len(values)] = values
        held["graph"].replay()
        return held["sums"]

    batches = [(200, longest, 7) for longest in (5, 20, 0, 1, 20, 9, 3)]
    check_training(backend_for(GPU), layout, batches, GPU, train=replay)


def check_rounding(device):
    """Steps of a quarter of fp16's spacing, from a normal value and from a subnormal one."""
    for start, spacing in ((-1.5, 2**-10), (2**-20, 2**-24)):
        for stochastic in (False, True):
            optimizer = SparseOptimizerConfig(name="sgd", lr=1, stochastic_rounding=stochastic)
            shape = ShardShape(1, RowLayout("sgd", 2048, torch.float16))
            backend = backend_for(GPU)([shape], [0], optimizer, device)
            weights = backend.buffers.tensors(0)["weights"].fill_(start)
            bags = to(device, Bags(torch.tensor([0]), torch.tensor([0, 1])))
            for _ in range(2):
                train(backend, bags, torch.full((1, 2048), spacing / 4, device=device))
            moves = (start - weights.float()) / spacing
            shares = [float((moves == n).float().mean()) for n in range(3)]
            binomial = pytest.approx([9 / 16, 6 / 16, 1 / 16], abs=0.04)
            assert shares == (binomial if stochastic else [1, 0, 0])


def test_interpreted_stochastic_rounding_is_unbiased_and_new_in_each_step(interpreter):
    interpreter.run(1, lambda comm: check_rounding(comm.device))


@pytest.mark.gpu
def test_stochastic_rounding_is_unbiased_and_new_in_each_step():
    check_rounding(GPU)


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
        for device in (CPU, GPU):
            check_growth(backend_for(device), comm.device)

    interpreter.run(1, work)


@pytest.mark.gpu
def test_the_backend_grows_on_a_gpu():
    check_growth(backend_for(GPU), GPU)


@pytest.mark.gpu
def test_rows_past_two_to_the_31_floats_are_reached():
    rows, layout = 2**24 + 9, RowLayout("sgd", 128)
    optimizer = SparseOptimizerConfig(name="sgd", lr=1)
    backend = backend_for(GPU)([ShardShape(rows, layout)], [0], optimizer, GPU)
    bags = Bags(torch.full((300,), rows - 1, device=GPU), torch.tensor([0, 300], device=GPU))
    train(backend, bags, torch.ones(1, 128, device=GPU))
    assert backend.look_up(bags)[0].tolist() == [[-300 * 300] * 128]
    assert not backend.buffers.padded_weights(0)[:-1].any()


@pytest.mark.parametrize(("device_type", "groups"), [("cpu", 1), ("cuda", 2)])
def test_shards_of_two_widths_share_a_backend_only_on_a_cpu(device_type, groups):
    keys = {
        group_key(RowLayout("sgd", width), Shard(name, 0, range(9), range(width)), device_type)
        for name, width in (("a", 16), ("b", 16), ("c", 32))
    }
    assert len(keys) == groups
