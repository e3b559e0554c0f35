"""Chooses which training rows to hold out for validation, when no file is named for it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from launch.init.evidence import is_sorted_by
from launch.init.sample import Sample
from trainer.data.splits import SPREAD, held_out_rows

VALID_SHARE = 0.1
MAX_VALID_ROWS = 10**6
OTHER_SHARES = (0.2, 0.3, 0.05, 0.02, 0.01, 0.5)  # tried in turn, if a class would be missing


class _Choice(NamedTuple):
    """One way to hold rows out."""

    share: float
    stretches: int  # 1 for the last rows, or `SPREAD` for stretches all along the data


def held_out(sample: Sample, labels: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Return the keys for the `data` section, as YAML with comments, and notes for the user.

    The last rows suit a log that is in order of time. Other rows are taken only to give training
    and validation both classes of every label, and of the first label above all.
    """
    is_whole = sample.rows == sample.total  # otherwise the sample only hints at the held-out rows
    shares = (VALID_SHARE, *OTHER_SHARES) if is_whole else (VALID_SHARE,)
    choices = [_Choice(share, stretches) for share in shares for stretches in (1, SPREAD)]
    covered = {choice: _has_both_classes(sample.labels, choice) for choice in choices}
    # Lists compare item by item, so earlier labels count more. The earliest choice wins a tie.
    best = max(choices, key=lambda choice: covered[choice])
    share, stretches = best
    lacking = [name for name, has_both in zip(labels, covered[best], strict=True) if not has_both]

    reason = "so that training and validation both have rows of 0 and of 1"
    if not is_whole and labels[0] in lacking:  # the rest of the data may have what the sample lacks
        stretches = SPREAD
        reason = "the sample's last rows, or all the others, have only one class"
    if is_sorted_by(sample.labels[0]):
        reason = "the rows seem sorted by their label"

    capped_share = min(share, MAX_VALID_ROWS / sample.total)
    shown = np.format_float_positional(capped_share, precision=1, fractional=False)
    if stretches == SPREAD:
        keys = {"valid_share": shown, "valid_from": f"spread  # {reason}"}
    elif share == VALID_SHARE:
        keys = {"valid_share": f"{shown}  # the last rows are held out for validation"}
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
    is_held = np.zeros(labels.shape[1], bool)
    for rows in held_out_rows(len(is_held), choice.share, choice.stretches):
        is_held[rows.start : rows.stop] = True
    return [_is_mixed(label[is_held]) and _is_mixed(label[~is_held]) for label in labels]


def _is_mixed(label: np.ndarray) -> bool:
    return bool(0 < label.sum() < len(label))
