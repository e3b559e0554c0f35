"""Detects label leakage: columns that are set only after the label, as a purchase after a click.

A model that is given one has a fine AUC in validation, but never gets the column when it serves.
"""

import re

import numpy as np

from launch.init.evidence import chance_of_missing

# A column is an outcome if chance would give its pattern with less than this probability.
MAX_CHANCE = 1e-6
MAX_CHANCE_IF_NAMED = 0.2  # if its name suggests an outcome too
# Logs have faults, such as a purchase whose click was lost. So a column may be set in a few rows of
# label 0: up to this share of the number expected if it were independent of the label.
STRAY_SHARE = 0.005

_OUTCOME_WORDS = (
    r"\b(purchas\w*|bought|buys?|order(s|ed)?|conver(sions?|ted)|revenue|gmv|paid|pay(ment)?"
    r"|spen[dt]|cart|checkout|refund\w*|return(ed)?|dwell\w*|watch(ed|time)?|play(ed|time)?"
    r"|duration|rat(ing|ed)|liked?|shared?|install(ed)?|subscribed|signup|booked|after|post)\b"
)
_PAST_WORDS = r"\b(prior|prev|previous\w*|last|past|before|hist|history|recent\w*|ever|lifetime)\b"


def outcome_reason(words: str, codes: np.ndarray, labels: dict[str, np.ndarray]) -> str | None:
    """Say why a column seems to follow from a label, if it does.

    `words` is the column's name, split into lowercase words. `codes` [rows] has equal numbers for
    equal values, and 0 where the column is empty. `labels` has each label's values [rows].
    """
    is_named = re.search(_OUTCOME_WORDS, words) and not re.search(_PAST_WORDS, words)
    positives = {repr(name): values == 1 for name, values in labels.items()}
    if len(labels) > 1:  # a time spent may follow either a click or a share
        positives["one of the labels"] = np.any([*positives.values()], axis=0)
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
                f"it gives the label away, as it is set only where {label} is 1 "
                f"(all{but} of {rows:,} rows){by_name}. If it is known beforehand, add it"
            )
    return None
