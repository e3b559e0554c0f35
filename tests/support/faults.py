"""Programs with a wait or a lifetime taken away."""

from contextlib import contextmanager
from copy import copy
from unittest.mock import patch

from trainer.pipeline.executor import checked_program
from trainer.pipeline.stage import Memory
from trainer.training.schedules import batches_held, with_tiers
from trainer.training.stages import RESULTS, TRAINING
from trainer.training.tier_stages import tier_results, with_tier_stages


def sound(schedule, batches):
    """Return a training run's instructions with no fault in them, and its declarations."""
    program = checked_program(schedule, TRAINING, RESULTS)
    return list(program.instructions(batches)), program.declarations


def sound_with_tiers(schedule, batches):
    stages = with_tier_stages(TRAINING, batches_held(schedule), disk=True)
    program = checked_program(with_tiers(schedule), stages, tier_results(disk=True))
    return list(program.instructions(batches)), program.declarations


def without_waits(instructions, declarations, *, chosen):
    return [i for i in instructions if not (i.action == "wait" and chosen(i))]


def released_early(instructions, declarations, *, chosen):
    """Release the chosen buffers as plain Python would: once their last use has been issued."""
    instructions = list(instructions)
    last_use = {}
    for index, i in enumerate(instructions):
        if i.action == "run":
            last_use |= dict.fromkeys(declarations.touches(i.name, i.batch), index)

    def order(index):
        i = instructions[index]
        early = i.action == "release" and chosen(i)
        return last_use[Memory(i.name, i.batch)] + 0.5 if early else index

    return [instructions[index] for index in sorted(range(len(instructions)), key=order)]


def held_back(instructions, declarations):
    """Return the releases that do not come right after their buffer's last use is issued."""
    late = []
    just_touched = {}
    for i in instructions:
        if i.action != "release":
            just_touched = declarations.touches(i.name, i.batch) if i.action == "run" else {}
        elif (i.name, i.batch) not in just_touched:
            late.append(i)
    return late


@contextmanager
def faulty(fault):
    """Put a fault into every program made meanwhile, behind the checker's back."""

    def spoilt(*arguments):
        checked = checked_program(*arguments)
        program = copy(checked)
        program.instructions = lambda *run: fault(checked.instructions(*run), checked.declarations)
        return program

    with patch("trainer.pipeline.executor.checked_program", spoilt):
        yield
