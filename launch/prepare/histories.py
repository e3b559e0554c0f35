"""Which events become rows, in which split, and what each may know of its user's past.

All of it is index arithmetic on a block of whole users, sorted by user and then by time. One rule
holds throughout: a row's history is strictly earlier than its event.
"""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

TRAIN, VALID, TEST = range(3)
MIN_EVENTS = 3  # with fewer, holding out a user's last two would leave nothing before them
CHUNK_VALUES = 2**21  # how many entries of lists are gathered at a time


class EventSpans(NamedTuple):
    """For each of some rows, the entries from `start` up to `stop`. Both are [rows]."""

    start: np.ndarray
    stop: np.ndarray

    @property
    def lengths(self) -> np.ndarray:
        return np.asarray(self.stop - self.start)

    def latest(self, count: int) -> "EventSpans":
        return EventSpans(np.maximum(self.start, self.stop - count), self.stop)

    def lists(self, values: pa.Array) -> pa.ListArray:
        """Return each row's entries of `values`."""
        offsets = np.concatenate([[0], self.lengths.cumsum()])
        indices = np.arange(offsets[-1]) + np.repeat(self.start - offsets[:-1], self.lengths)
        return pa.ListArray.from_arrays(offsets, values.take(indices))


class Timelines:
    """The events of some users. An event is known by its index, and all arrays are [events]."""

    def __init__(self, users: np.ndarray, items: np.ndarray, clock: np.ndarray) -> None:
        self._items = items
        self._clock = clock
        self._index = np.arange(len(users))
        is_first = _changes(users)
        self._user = is_first.cumsum() - 1
        self._starts = np.flatnonzero(is_first)  # [users]
        self.start = self._starts[self._user]  # the first event of its user
        is_later = is_first | _changes(clock)
        # The first event of its user at its time, before which its past ends.
        self.moment = np.maximum.accumulate(np.where(is_later, self._index, 0))

    def past(self, events: np.ndarray) -> EventSpans:
        return EventSpans(self.start[events], self.moment[events])

    def splits(self, cutoffs: tuple[Any, Any] | None) -> np.ndarray:
        """Return each event's split: by the cutoffs or, with none, by each user's last two."""
        if cutoffs:
            return np.searchsorted(cutoffs, self._clock, side="right")
        stop = np.append(self._starts[1:], len(self._index))[self._user]
        from_the_end = np.maximum(TEST + 1 - (stop - self._index), TRAIN)
        return np.where(stop - self.start >= MIN_EVENTS, from_the_end, TRAIN)

    def last_of_each_user(self, events: np.ndarray) -> np.ndarray:
        return np.asarray(events[_changes(self._user[events[::-1]])[::-1]])

    def window_labels(self, events: np.ndarray, length: int) -> np.ndarray:
        """Return the labels of the windows of `length` that cover these events, from the latest.

        A window's first event has nothing before it there, and so is the previous one's label.
        """
        labels = self.last_of_each_user(events)
        found = [labels[:0]]
        while len(labels := labels[self.past(labels).lengths > 0]):
            found.append(labels)
            labels = self.past(labels).latest(length).start
        return np.sort(np.concatenate(found))

    def within_budget(self, events: np.ndarray, costs: np.ndarray, budget: int) -> np.ndarray:
        """Keep each user's latest events whose `costs` together fit the budget, or the last."""
        user = self._user[events]
        total = costs.cumsum()
        last = user.searchsorted(user, side="right") - 1
        fits = total[last] - total + costs <= budget
        return np.asarray(events[fits | (last == np.arange(len(events)))])

    def prior_means(self, values: np.ndarray) -> np.ndarray:
        """Return the mean of the `values` in each event's past. NaN is no value, and no mean."""
        known = np.isfinite(values)
        counts = np.concatenate([[0], known.cumsum()])
        # A sum over the whole block would round a user's mean by the values of other users.
        sums = np.where(known, values, 0.0)
        reach = 1
        while len(within := np.flatnonzero(self._index - reach >= self.start)):
            sums[within] += sums[within - reach]
            reach *= 2
        count = counts[self.moment] - counts[self.start]
        return np.where(count > 0, sums[self.moment - 1] / np.maximum(count, 1), np.nan)

    @cached_property
    def is_new(self) -> np.ndarray:
        """Whether it is the first event of its user with its item."""
        by_item = np.argsort(self._items, kind="stable")  # within an item, still by user and time
        is_new = np.empty(len(by_item), bool)
        is_new[by_item] = _changes(self._items[by_item]) | _changes(self._user[by_item])
        return is_new

    def seen(self, events: np.ndarray) -> EventSpans:
        """Return the distinct items in each event's past, as spans of the events that are new."""
        return EventSpans(*(self._new_before[index] for index in self.past(events)))

    @cached_property
    def _new_before(self) -> np.ndarray:
        return np.concatenate([[0], self.is_new.cumsum()])


def chunks(events: np.ndarray, sizes: np.ndarray) -> Iterator[np.ndarray]:
    """Cut the events into runs whose `sizes` add up to about `CHUNK_VALUES`."""
    starts = np.flatnonzero(_changes(sizes.cumsum() // CHUNK_VALUES))
    return filter(len, np.split(events, starts[1:]))


def _changes(values: np.ndarray) -> np.ndarray:
    """Return whether each value is the first, or differs from the one before."""
    changes = np.ones(len(values), bool)
    changes[1:] = values[1:] != values[:-1]
    return changes
