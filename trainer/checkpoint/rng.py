"""Seeds, saves and restores a worker's torch random generators, which a model may draw from."""

from collections.abc import Mapping
from types import ModuleType

import torch
from torch import Tensor

from trainer.ops.initializer import table_key


def seed_generators(seed: int, step: int, rank: int) -> None:
    """Seed the generators differently for each worker and starting step."""
    torch.manual_seed(table_key(seed, f"step {step} of worker {rank}"))


def random_state(device: torch.device) -> dict[str, Tensor]:
    """Return the state of the CPU's generator and of the device's, by device type."""
    return {kind: _module(kind).get_rng_state() for kind in ("cpu", device.type)}


def set_random_state(state: Mapping[str, Tensor], device: torch.device) -> None:
    """Restore what `random_state` gave. State from another type of device is ignored."""
    for kind in state.keys() & {"cpu", device.type}:
        _module(kind).set_rng_state(state[kind].clone())


def _module(kind: str) -> ModuleType:
    return torch.random if kind == "cpu" else torch.get_device_module(kind)
