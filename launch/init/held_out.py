"""Which training rows to hold out for validation, where no file is named for it."""

from collections.abc import Sequence

import numpy as np

from launch.init.evidence import is_sorted_by
from launch.init.sample import Sample
from trainer.data.splits import SPREAD, held_out_rows

VALID_SHARE = 0.1
VALID_ROWS = 10**6  # at most
OTHER_SHARES = (0.2, 0.3, 0.05, 0.02, 0.01, 0.5)  # tried in turn, if a class would be missing


def held_out(sample: Sample, labels: Sequence[str]) -> tuple[dict[str, str], list[str]]:
    """Return the keys of `data`, with their comments, and notes on labels that lack a class.

    The last rows suit a log in the order of time, so others are taken only to give both training
    and validation rows of 0 and of 1. The first label counts most.
    """
    is_whole = sample.rows == sample.total  # else the sample only hints at which rows are held
    shares = (VALID_SHARE, *OTHER_SHARES) if is_whole else (VALID_SHARE,)
    choices = [(share, stretches) for share in shares for stretches in (1, SPREAD)]
    covered = {choice: _has_both_classes(sample.labels, *choice) for choice in choices}
    share, stretches = best = max(choices, key=covered.__getitem__)
    lacking = [name for name, has_both in zip(labels, covered[best], strict=True) if not has_both]

    reason = "so that training and validation both have rows of 0 and of 1"
    if not is_whole and labels[0] in lacking:  # the rest of the data may have what the sample lacks
        stretches = SPREAD
        reason = "the sample's last rows, or all the others, have only one class"
    if is_sorted_by(sample.labels[0]):
        reason = "the rows seem sorted by their label"

    shown = np.format_float_positional(min(share, VALID_ROWS / sample.total), 1, fractional=False)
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


def _has_both_classes(labels: np.ndarray, share: float, stretches: int) -> list[bool]:
    """For each of `labels` [labels, rows], whether the held rows and the others have 0 and 1."""
    is_held = np.zeros(labels.shape[1], bool)
    for rows in held_out_rows(len(is_held), share, stretches):
        is_held[rows.start : rows.stop] = True
    return [
        all(0 < x.sum() < len(x) for x in (label[is_held], label[~is_held])) for label in labels
    ]
