"""`interface.Operators` on a GPU. That protocol documents each function.

The kernels are in `triton/keys.py`.
"""

from typing import Any

import torch
from torch import Tensor

from trainer.ops.keys.interface import STORE, Answers, Keys, NewRows
from trainer.ops.swap_gpu import MAKE_FLOATS, block_shapes, part_pointers
from trainer.ops.triton import keys as kernels
from trainer.ops.triton.embedding_bag import launcher

# A program probes until its last key is found. With one warp, that takes no barrier.
KEYS_PER_WARP = 128
RESET_PROGRAMS = 1024


def locate(entries: Tensor, salt: int, keys: Tensor, claims: bool) -> tuple[Tensor, Tensor]:
    found = torch.empty_like(keys), torch.empty_like(keys)
    _launch(kernels.locate, len(keys), entries, len(entries), salt, keys, *found, CLAIMS=claims)
    return found


def move(
    old: Tensor, new: Tensor, salt: int, horizon: tuple[int, int, int], freed: Tensor
) -> tuple[int, int]:
    counts = old.new_zeros(2)
    limits = torch.tensor(horizon, device=old.device)
    _launch(kernels.move, len(old), old, new, len(new), salt, limits, freed, counts)
    moved, found = counts.tolist()
    return moved, found


def count(shards: Tensor, keys: Keys, step: Tensor | None) -> Answers:
    ids = torch.empty_like(keys.keys)
    answers = Answers(ids, torch.empty_like(ids), torch.zeros_like(ids, dtype=torch.uint8))
    _launch(kernels.count, len(ids), shards, *keys, step, ids, answers.waiting)
    if step is not None:
        _launch(kernels.elect, len(ids), shards, *keys[:2], step, *answers[1:])
    return answers


def give_rows(
    shards: Tensor, keys: Keys, answers: Answers, store: int, supply: Tensor, new: NewRows
) -> None:
    is_new = answers.is_new
    if len(new.bounds) > 2:
        is_new = is_new * (shards[:, STORE] == store)[keys.shards]
    places = is_new.cumsum(0, dtype=torch.int32)
    arguments = *keys[:2], answers.waiting, is_new, places, supply, *new[:3], new.bounds[store:]
    _launch(kernels.give_rows, len(is_new), *arguments)


def answer_waiting(shards: Tensor, keys: Keys, answers: Answers) -> None:
    _launch(kernels.answer_waiting, len(keys.keys), shards, keys.shards, *answers[:2])


def reset(
    shards: Tensor, new: NewRows, store: int, slots: Tensor, parts: list[Tensor], width: int
) -> None:
    shapes = block_shapes(parts, MAKE_FLOATS)
    programs = min(-(-len(slots) // shapes["ROWS"]), RESET_PROGRAMS)
    arguments = shards, slots, new.keys, new.shards, new.bounds[store:]
    launcher(kernels.reset)(programs, *part_pointers(parts), *arguments, TRUE_WIDTH=width, **shapes)


def _launch(kernel: Any, count: int, *arguments: Any, **constants: object) -> None:
    """Run a kernel whose programs share `count` keys or entries, which is its first argument."""
    if count:
        programs = -(-count // KEYS_PER_WARP)
        launcher(kernel, 1)(programs, count, *arguments, **constants, BLOCK=KEYS_PER_WARP)
