"""The dense optimizer and its learning rates: on a CPU, and on a GPU beside that."""

from itertools import cycle, islice, product

import pytest
import torch

from trainer.core.sections.optimizer import DenseOptimizerConfig
from trainer.ops.learning_rate import DeviceRates
from trainer.training.optimizer import LARGE_PIECE, DenseOptimizer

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
        pieces = apart.pieces([torch.randn(size).to(dtype) for size, dtype in pairs])
        flat.step(torch.cat(pieces).float())
        apart.step(pieces)
    torch.testing.assert_close(*weights)
    torch.testing.assert_close(apart.state(), flat.state())


def test_the_interpreted_dense_kernel_steps_as_a_cpu_does(interpreter):
    def work(comm):
        for name, options in product(NAMES, [{}, {"weight_decay": 0.3, "betas": (0, 0.9)}]):
            config = DenseOptimizerConfig(name=name, lr=0.1, schedule=SCHEDULES[-1], **options)
            weights = [torch.nn.Parameter(torch.ones(1088)) for _ in range(2)]
            plain, ours = (
                DenseOptimizer(config, {"w": w}, config.rates(5, 9), CPU) for w in weights
            )
            ours._rates = DeviceRates(config.rates(5, 9), CPU)
            for gradient in torch.randn(4, 1088, generator=torch.Generator().manual_seed(0)):
                plain.step(gradient)
                ours.step(gradient)
            torch.testing.assert_close(*weights, atol=2e-6, rtol=2e-6)
            torch.testing.assert_close(ours.state(), plain.state())

    interpreter.run(1, work)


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
