"""The errors that the command prints as a message, with no traceback.

A `UserError` ends it with exit code 2, and a `RunError` with 1. `nearest` and `suggest` help to
word the message for a misspelt name.
"""

import difflib
from collections.abc import Iterable


class UserError(ValueError):
    """A mistake in the config, the data or the cluster. The message names it and the remedy."""


class NoDataError(UserError):
    """There is no file where data should be."""


class MissingColumnError(UserError):
    """The data lacks a column that is needed. `key` is the config key that names the column."""

    def __init__(self, message: str, key: str = "") -> None:
        super().__init__(message)
        self.key = key


class NotDataError(UserError):
    """A file is not a table, or lacks most of the columns.

    If it lies beside data files, it may be a side file such as a README, which can be skipped.
    """


class MissingColumnsError(MissingColumnError, NotDataError):
    """A file lacks most of the columns that are needed."""


class RunError(RuntimeError):
    """The run cannot go on, and the message says all that is known about why."""


class WorkerLostError(RunError):
    """A worker has died, frozen or been cut off. Unlike other failures, a restart may cure it."""


class DivergedError(RunError):
    """Training has diverged. The argument describes the symptom, and the remedy is appended."""

    def __str__(self) -> str:
        return (
            f"{self.args[0]} Lower optimizer.dense.lr or optimizer.sparse.lr; under "
            "`dense_transform: none`, check the dense values too."
        )


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that `word` is most likely a misspelling of, if there is one."""
    folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word.casefold(), folded, n=1)
    return folded[matches[0]] if matches else None


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the nearest choice or, failing that, lists them."""
    names = list(choices)
    if match := nearest(word, names):
        return f"Did you mean {match!r}?"
    listed = ", ".join(repr(name[:40]) for name in names[:20])
    return f"Choose from {listed}{', ...' if len(names) > 20 else '.'}"
