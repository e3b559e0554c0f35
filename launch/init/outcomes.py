"""Detects label leakage: columns that are set only after the label, as a purchase after a click.

A model that is given one has a fine AUC in validation, but never gets the column when it serves.
"""

import re

import numpy as np

from launch.init.evidence import chance_of_missing, explained_entropy

# A column is an outcome if chance would give its pattern with less than this probability.
MAX_CHANCE = 1e-6
MAX_CHANCE_IF_NAMED = 0.2  # if its name suggests an outcome too
# Logs have faults, such as a purchase whose click was lost. So a column may be set in a few rows of
# label 0: up to this share of the number expected if it were independent of the label.
STRAY_SHARE = 0.005
COPY_SHARE = 0.95  # of a label's entropy or of a column's changes, which no honest column explains
MIN_CHANGES = 50

_OUTCOME_WORDS = (
    r"\b(purchas\w*|bought|buys?|order(s|ed)?|conver(sions?|ted)|revenue|gmv|paid|pay(ment)?"
    r"|spen[dt]|cart|checkout|refund\w*|return(ed)?|dwell\w*|watch(ed|time)?|play(ed|time)?"
    r"|duration|rat(ing|ed)|liked?|shared?|install(ed)?|subscribed|signup|booked|after|post)\b"
)
_PAST_WORDS = r"\b(prior|prev|previous\w*|last|past|before|hist|history|recent\w*|ever|lifetime)\b"


def gives_away(codes: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether a column's `codes` are all but a copy of a label's values. Both are [rows]."""
    is_known = ~np.isnan(labels)
    codes = codes[is_known]
    labels = labels[is_known]
    if _is_binary(labels):
        return len(labels) > 0 and explained_entropy(codes, labels) > COPY_SHARE
    # A column that is computed from the label, as "liked" is from a rating, hardly ever changes
    # once the rows are sorted by it. They are shuffled first, as they may be sorted by the column.
    shuffled = np.random.default_rng(0).permutation(len(labels))
    by_label = shuffled[labels[shuffled].argsort(kind="stable")]
    by_chance, found = (np.count_nonzero(np.diff(codes[x])) for x in (shuffled, by_label))
    return bool(by_chance >= MIN_CHANGES and found < (1 - COPY_SHARE) * by_chance)


def outcome_reason(words: str, codes: np.ndarray, labels: dict[str, np.ndarray]) -> str | None:
    """Say why a column seems to follow from a label, if it does.

    `words` is the column's name, split into lowercase words. `codes` [rows] has equal numbers for
    equal values, and 0 where the column is empty. `labels` has each label's values [rows].
    """
    is_named = re.search(_OUTCOME_WORDS, words) and not re.search(_PAST_WORDS, words)
    positives = {}
    for name, values in labels.items():
        if _is_binary(values):
            positives[f"{name!r} is 1"] = values == 1
        else:
            positives[f"{name!r} is above its least value"] = values > np.nanmin(values)
    if len(labels) > 1:  # a time spent may follow either a click or a share
        positives["one of the labels is 1"] = np.any([*positives.values()], axis=0)
    for label, is_positive in positives.items():
        negatives = len(codes) - int(is_positive.sum())
        if not 0 < negatives < len(codes):
            continue
        distinct, counts = np.unique(codes[~is_positive], return_counts=True)
        usual = distinct[counts.argmax()]  # stands for "nothing happened", as an empty value does
        is_set = (codes != 0) & (codes != usual)
        rows = int(is_set.sum())
        strays = int((is_set & ~is_positive).sum())
        if strays > STRAY_SHARE * rows * negatives / len(codes):
            continue
        # One row of label 0 is no evidence, as the column's usual value is taken from those rows.
        chance = chance_of_missing(len(codes) - 1, rows - strays, negatives - strays - 1)
        if chance < (MAX_CHANCE_IF_NAMED if is_named else MAX_CHANCE):
            but = f" but {strays:,}" if strays else ""
            by_name = "" if chance < MAX_CHANCE else ", and is named as an outcome"
            return (
                f"it gives the label away, as it is set only where {label} "
                f"(all{but} of {rows:,} rows){by_name}. If it is known beforehand, add it"
            )
    return None


def _is_binary(labels: np.ndarray) -> bool:
    return bool(np.all((labels == 0) | (labels == 1) | np.isnan(labels)))
