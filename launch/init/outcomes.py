"""Columns that only exist after the label, such as a purchase or a dwell time after a click.

A model that is given one has a fine AUC in validation, and never gets the column in use.
"""

import re

import numpy as np

from launch.init.evidence import chance_of_missing

# The most that chance may explain: of any column, and of one that is named as an outcome.
SURE = 1e-6
LIKELY = 0.2
# Logs have faults, such as a purchase whose click was lost. Of the set rows that chance would put
# where the label is 0, this share may be there.
STRAY_SHARE = 0.005

_OUTCOME_WORDS = (
    r"\b(purchas\w*|bought|buys?|order(s|ed)?|conver(sions?|ted)|revenue|gmv|paid|pay(ment)?"
    r"|spen[dt]|cart|checkout|refund\w*|return(ed)?|dwell\w*|watch(ed|time)?|play(ed|time)?"
    r"|duration|rat(ing|ed)|liked?|shared?|install(ed)?|subscribed|signup|booked|after|post)\b"
)
_PAST_WORDS = r"\b(prior|prev|previous\w*|last|past|before|hist|history|recent\w*|ever|lifetime)\b"


def outcome_reason(words: str, codes: np.ndarray, labels: dict[str, np.ndarray]) -> str | None:
    """Say why a column seems to follow from a label, if it does.

    `words` is its name. `codes` [rows] is equal where its values are, and 0 where it is empty.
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
        is_set = (codes != 0) & (codes != distinct[counts.argmax()])
        rows = int(is_set.sum())
        strays = int((is_set & ~is_positive).sum())
        if strays > STRAY_SHARE * rows * negatives / len(codes):
            continue
        # One row of label 0 is no evidence, as the column's usual value is taken from those rows.
        chance = chance_of_missing(len(codes) - 1, rows - strays, negatives - strays - 1)
        if chance < (LIKELY if is_named else SURE):
            but = f" but {strays:,}" if strays else ""
            by_name = "" if chance < SURE else ", and is named as an outcome"
            return (
                f"it gives the label away, as it is set only where {label} is 1 "
                f"(all{but} of {rows:,} rows){by_name}. If it is known beforehand, add it"
            )
    return None
