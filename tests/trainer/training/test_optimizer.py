"""The dense optimizer and its learning rates: on a CPU, and on a GPU beside that."""

from itertools import cycle, islice, product
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F

from trainer.core.sections.optimizer import DenseOptimizerConfig
from trainer.ops.learning_rate import DeviceRates
from trainer.training.optimizer import ALIGNMENT, LARGE_PIECE, DenseOptimizer

CPU, GPU = torch.device("cpu"), torch.device("cuda:0")
NAMES = ["sgd", "adagrad", "adam", "adamw"]
SCHEDULES = [
    {},
    {"warmup_steps": 5},
    {"decay": "linear"},
    {"warmup_steps": 4, "hold_steps": 2, "decay": "cosine", "decay_steps": 3, "final_share": 0.1},
]


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_rates_on_the_device_are_those_of_the_host(schedule):
    config = DenseOptimizerConfig(schedule=schedule)
    rates = DeviceRates(config.rates(2, 11), CPU)
    expected = list(islice(config.rates(2, 11), 12))
    assert [float(rates.advance()) for _ in expected] == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize("clip_norm", [None, 5])
@pytest.mark.parametrize("name", NAMES)
def test_a_gradient_in_pieces_of_any_size_and_dtype_steps_as_the_flat_one_does(name, clip_norm):
    config = DenseOptimizerConfig(name=name, lr=0.1, weight_decay=0.3, clip_norm=clip_norm)
    sizes = {"a": 3, "b": LARGE_PIECE + 1, "c": LARGE_PIECE, "d": 64, "e": 5}
    weights = [{n: torch.nn.Parameter(torch.ones(size)) for n, size in sizes.items()} for _ in "12"]
    flat, apart = (DenseOptimizer(config, w, config.rates(0, 9), CPU) for w in weights)
    torch.manual_seed(0)
    for dtypes in ([torch.bfloat16, torch.float32], [torch.float32, torch.bfloat16]):
        pairs = zip(sizes.values(), cycle(dtypes))
        pieces = [torch.randn(size).to(dtype) for size, dtype in pairs]
        flat.step(torch.cat([F.pad(piece, (0, -len(piece) % ALIGNMENT)) for piece in pieces]))
        apart.step(pieces)
    torch.testing.assert_close(*weights)
    torch.testing.assert_close(apart.state(), flat.state())


def check_kernels(name, device, **options):
    """Steps alternate between pieces and their flat gradient. Two of the weights are in bf16."""
    from trainer.ops.triton import dense_update

    config = DenseOptimizerConfig(name=name, lr=0.1, schedule=SCHEDULES[-1], **options)
    sizes = {"a": 1088, "b": 3, "c": 2000, "d": 64, "e": 5}
    sides = []
    for where in (CPU, device):
        weights = {n: torch.nn.Parameter(torch.ones(x, device=where)) for n, x in sizes.items()}
        in_bf16 = {weights["a"], weights["e"]}
        sides.append(DenseOptimizer(config, weights, config.rates(5, 9), where, in_bf16))
    plain, ours = sides
    ours._rates = DeviceRates(config.rates(5, 9), device)
    torch.manual_seed(0)
    with patch.object(dense_update, "PIECES_PER_LAUNCH", 3):
        for step in range(4):
            pieces = [torch.randn(len(x)).to(x.dtype) for x in plain.masters]
            there = [piece.to(device) for piece in pieces]
            assert ours.flat(there).cpu().equal(plain.flat(pieces))
            plain.step(pieces)
            ours.step(ours.flat(there) if step % 2 else there)
    masters = ([*side.masters.values()] for side in sides)
    torch.testing.assert_close(*masters, atol=2e-6, rtol=2e-6, check_device=False)
    torch.testing.assert_close(ours.state(), plain.state(), check_device=False)
    for side in sides:
        assert [x.dtype == torch.bfloat16 for x in side.masters] == [1, 0, 0, 0, 1]
        for weight, master in side.masters.items():  # Triton's interpreter rounds towards zero
            share = 2**-7 if side is ours and device == CPU else 0
            torch.testing.assert_close(weight.data, master.to(weight.dtype), atol=0, rtol=share)


def test_the_interpreted_dense_kernels_step_as_a_cpu_does(interpreter):
    def work(comm):
        for name, options in product(NAMES, [{}, {"weight_decay": 0.3, "betas": (0, 0.9)}]):
            check_kernels(name, CPU, **options)

    interpreter.run(1, work)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["sgd", "adamw"])
def test_the_dense_kernels_step_as_a_cpu_does(name):
    check_kernels(name, GPU, weight_decay=0.3)


@pytest.mark.gpu
@pytest.mark.parametrize("schedule", SCHEDULES[::3])
@pytest.mark.parametrize("name", NAMES)
def test_a_replayed_dense_step_follows_its_schedule(name, schedule):
    config = DenseOptimizerConfig(name=name, lr=0.1, schedule=schedule, clip_norm=5)
    weights = [torch.nn.Parameter(torch.ones(64, device=device)) for device in (CPU, GPU)]
    on_cpu, on_gpu = (
        DenseOptimizer(config, {"w": w}, config.rates(0, 11), w.device) for w in weights
    )
    first, *later = gradients = torch.randn(11, 64, generator=torch.Generator().manual_seed(0))
    for gradient in gradients:
        on_cpu.step(gradient)

    held = first.to(GPU)
    on_gpu.step(held)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        on_gpu.step(held)
    for gradient in later:
        held.copy_(gradient)
        graph.replay()
    torch.testing.assert_close(weights[1].cpu(), weights[0], atol=1e-5, rtol=1e-5)
