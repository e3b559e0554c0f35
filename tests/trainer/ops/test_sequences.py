import pytest
import torch

from trainer.ops.sequences import Jagged, gathered_sums

LENGTHS = [0, 3, 1, 0, 4, 0]
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def example(device):
    """Its three spare tokens are not zeros. Also return each sample's own tokens."""
    torch.manual_seed(0)
    values = torch.randn(sum(LENGTHS) + 3, 2, device=device, requires_grad=True)
    offsets = torch.tensor([0, *LENGTHS], device=device).cumsum(0)
    return Jagged(values, offsets, 4), values[:-3].split(LENGTHS)


def assert_same_with_gradient(found, expected, *inputs):
    torch.testing.assert_close(found, expected)
    weights = torch.randn_like(found)
    gradients = [torch.autograd.grad(x, inputs, weights, True) for x in (found, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("device", DEVICES)
def test_each_operation_equals_a_loop_over_the_samples_and_ignores_spare_tokens(device):
    jagged, samples = example(device)
    values, spare = jagged.values, torch.zeros(3, 2, device=device)
    each = torch.randn(len(LENGTHS), 2, device=device, requires_grad=True)
    sums = torch.stack([x.sum(0) for x in samples])
    assert_same_with_gradient(jagged.sums(values), sums, values)
    assert_same_with_gradient(gathered_sums(values, jagged.offsets, 4), sums, values)
    spread = torch.cat([*(x.expand(n, 2) for x, n in zip(each, LENGTHS, strict=True)), spare])
    assert_same_with_gradient(jagged.spread(each), spread, each)
    shares = torch.cat([*(x.softmax(0) for x in samples), spare])
    assert_same_with_gradient(jagged.softmax(values), shares, values)
    padded = torch.nn.utils.rnn.pad_sequence(samples, batch_first=True)
    assert_same_with_gradient(jagged.padded(), padded, values)
    led = jagged.led_by(each)
    joined = torch.cat([part for n, x in enumerate(samples) for part in (each[n : n + 1], x)])
    assert_same_with_gradient(led.values[:-3], joined, values, each)
    assert led.lengths.tolist() == [n + 1 for n in LENGTHS]


@pytest.mark.parametrize("trims", [False, True])
def test_padded_sequences_are_packed_with_their_times_and_then_zeros(trims):
    jagged, _ = example("cpu")
    times = jagged.padded(torch.arange(1, 12))
    packed = Jagged.from_padded(jagged.padded() + 1, jagged.lengths, times, trims)
    assert torch.equal(packed.values[:8], jagged.values[:8] + 1)
    assert not packed.values[8:].any()
    assert packed.times.tolist() == [*range(1, 9), *[0] * (0 if trims else 16)]
