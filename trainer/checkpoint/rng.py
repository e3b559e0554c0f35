"""A worker's random generators, which a model may draw from."""

from collections.abc import Mapping
from types import ModuleType

import torch
from torch import Tensor

from trainer.ops.initializer import table_key


def seed_generators(seed: int, step: int, rank: int) -> None:
    torch.manual_seed(table_key(seed, f"step {step} of worker {rank}"))


def random_state(device: torch.device) -> dict[str, Tensor]:
    return {kind: _module(kind).get_rng_state() for kind in ("cpu", device.type)}


def set_random_state(state: Mapping[str, Tensor], device: torch.device) -> None:
    for kind in state.keys() & {"cpu", device.type}:
        _module(kind).set_rng_state(state[kind].clone())


def _module(kind: str) -> ModuleType:
    return torch.random if kind == "cpu" else torch.get_device_module(kind)
