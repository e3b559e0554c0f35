"""Dropout that depends on the sample, and not on the worker that has it.

No generator is drawn from. Whether a value is dropped is a hash of these coordinates:

    a sample's seed   the run's seed, the step, and the sample's position in the global batch
    a token's seed    its sample's seed, and its position in the sample
    a value           its row's seed, the layer, and the channel

All arithmetic is int32 and wraps, so a CPU and a GPU draw the same masks.
"""

import numpy as np
import torch
from torch import Tensor, nn

from trainer.core import hashing

_GOLDEN = 0x9E3779B9 - 2**32
_ROUNDS = ((16, 0x85EBCA6B - 2**32), (13, 0xC2B2AE35 - 2**32))  # of MurmurHash3's finaliser
_LAST_SHIFT = 16


class SampleSeeds:
    """Gives the seeds of a run's samples at some `positions` [rows] of the global batch."""

    def __init__(self, run_seed: int, positions: Tensor) -> None:
        self._key = _key(run_seed)
        self._positions = positions

    def at(self, step: Tensor) -> Tensor:
        """Return the int32 seeds [rows] in a `step`, which is an int32 [] that counts from 1."""
        return _derived(_mixed(step ^ self._key), self._positions)


def token_seeds(seeds: Tensor | None, samples: Tensor, positions: Tensor) -> Tensor | None:
    """Return seeds [tokens], given each token's sample among the `seeds`, and its position there.

    Outside training there are no seeds, and the result is None too.
    """
    return None if seeds is None else _derived(seeds.index_select(0, samples), positions)


class Dropout(nn.Module):
    """Drops values of `x` [rows, width] by their rows' int32 `seeds` [rows], while it trains.

    Equal seeds give it equal masks, so a model needs one of these for each place that drops.
    """

    def __init__(self, rate: float) -> None:
        super().__init__()
        self.rate = rate
        self.key = _key(0)  # `number_layers` tells them apart

    def forward(self, x: Tensor, seeds: Tensor | None) -> Tensor:
        if not (self.training and self.rate):
            return x
        if seeds is None:
            raise ValueError("In training, dropout needs seeds. They are in `inputs.seeds`.")
        channels = torch.arange(x.shape[1], dtype=torch.int32, device=x.device)
        # Multiply-shift hashing: the top bits of the product of two random odd numbers.
        words = (seeds | 1)[:, None] * (_mixed(channels ^ self.key) | 1)
        is_kept = words.ge_(int(self.rate * 2**32) - 2**31)
        return (x * is_kept.float().mul_(1 / (1 - self.rate))).to(x.dtype)


def number_layers(model: nn.Module) -> None:
    """Give each of a model's `Dropout` layers masks of its own."""
    layers = (module for module in model.modules() if isinstance(module, Dropout))
    for number, layer in enumerate(layers):
        layer.key = _key(number)


def _key(number: int) -> int:
    """Hash a number of any size to an int32."""
    word = np.array([(number + hashing.GOLDEN) % 2**64], np.uint64)
    return (int(hashing.mix(word)[0]) >> 32) - 2**31


def _derived(seeds: Tensor, positions: Tensor) -> Tensor:
    return _mixed(seeds + (positions.int() ^ _GOLDEN) * _GOLDEN)


def _mixed(words: Tensor) -> Tensor:
    """Scramble int32 words, one to one."""
    for shift, multiplier in _ROUNDS:
        words = _folded(words, shift) * multiplier
    return _folded(words, _LAST_SHIFT)


def _folded(words: Tensor, shift: int) -> Tensor:
    return words ^ ((words >> shift) & (2 ** (32 - shift) - 1))  # the shift copies the sign
