"""Chooses which training rows to hold out for validation, when no file is named for it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from launch.init.sample import Sample
from trainer.data.config import ValidFrom
from trainer.data.preparation.evidence import is_sorted_by_class
from trainer.data.preparation.held_out import HeldOut

VALID_SHARE = 0.1
MAX_VALID_ROWS = 10**6
OTHER_SHARES = (0.2, 0.3, 0.05, 0.02, 0.01, 0.5)  # tried in turn, if a class would be missing


class _Choice(NamedTuple):
    """One way to hold rows out."""

    share: float
    way: ValidFrom


def held_out(sample: Sample, labels: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Return the keys for the `data` section, as YAML with comments, and notes for the user.

    The last rows suit a log that is in order of time. Other rows are taken only to give training
    and validation both classes of every label, and of the first label above all.
    """
    is_whole = sample.rows == sample.total  # otherwise the sample only hints at the held-out rows
    shares = (VALID_SHARE, *OTHER_SHARES) if is_whole else (VALID_SHARE,)
    is_sorted = is_sorted_by_class(sample.labels[0])
    ways: list[ValidFrom] = ["random"] if is_sorted else ["end", "random"]
    # What the sample lacks, the rest may have. So training decides, which probes all the data.
    choices = [_Choice(share, way) for share in shares for way in (ways if is_whole else ways[:1])]
    covered = {choice: _has_both_classes(sample.labels, choice) for choice in choices}
    # Lists compare item by item, so earlier labels count more. The earliest choice wins a tie.
    best = max(choices, key=lambda choice: covered[choice])
    share, way = best
    lacking = [name for name, has_both in zip(labels, covered[best], strict=True) if not has_both]

    reason = "so that training and validation both have rows of 0 and of 1"
    capped_share = min(share, MAX_VALID_ROWS / sample.total)
    shown = np.format_float_positional(capped_share, precision=1, fractional=False)
    if way == "random":
        reason = "the rows seem sorted by their label" if is_sorted else reason
        keys = {"valid_share": shown, "valid_from": f"random  # {reason}"}
    elif share == VALID_SHARE:
        keys = {"valid_share": f"{shown}  # of the rows are held out for validation"}
    else:
        keys = {"valid_share": f"{shown}  # of the last rows; {reason}"}
    notes = [
        f"No share of the rows gives both training and validation a 0 and a 1 of {name!r}. "
        "Shuffle or add rows, or give data.valid."
        for name in lacking
        if is_whole
    ]
    return keys, notes


def _has_both_classes(labels: np.ndarray, choice: _Choice) -> list[bool]:
    """Return, for each of `labels` [labels, rows], whether both splits would have a 0 and a 1."""
    rows = labels.shape[1]
    is_held = HeldOut(rows, round(choice.share * rows), choice.way).mask(0, rows)
    return [_is_mixed(label[is_held]) and _is_mixed(label[~is_held]) for label in labels]


def _is_mixed(label: np.ndarray) -> bool:
    return bool(0 < label.sum() < len(label))
