"""Random bags with padding, and what plain PyTorch makes of them."""

import torch
import torch.nn.functional as F

from trainer.ops.jagged import Bags

GARBAGE = torch.tensor([0, -1, 2**40, 1, -(2**62), 2**31 - 1])


def with_padding(ids, padding):
    return torch.cat([ids, GARBAGE.repeat(padding)[:padding]])


def random_bags(rows, samples, longest, padding):
    """Skewed ids for a feature on each table of `rows`, followed by `padding` wild values."""
    lengths = torch.randint(longest + 1, (len(rows), samples))
    pairs = zip(rows, lengths.sum(1).tolist(), strict=True)
    ids = torch.cat([(torch.rand(count) ** 4 * size).long() for size, count in pairs])
    return Bags(with_padding(ids, padding), F.pad(lengths.flatten().cumsum(0), (1, 0)))


def to(device, bags):
    return Bags(bags.ids.to(device), bags.offsets.to(device))


def real_ids(bags, features):
    """Return the ids without their padding, and each one's sample and feature."""
    bag = torch.repeat_interleave(bags.offsets.diff())
    samples = (len(bags.offsets) - 1) // features
    return bags.ids[: len(bag)], bag % samples, bag // samples
