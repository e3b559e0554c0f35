"""Writes the three splits: each row is an event, with what was known of its user before it."""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from launch.prepare.database import Database
from launch.prepare.histories import CHUNK_VALUES, TRAIN, EventSpans, Timelines, chunks
from launch.prepare.labels import Labels
from launch.prepare.log import BATCH_ROWS, ITEM_PRIOR, EventLog, free_name
from launch.prepare.request import PrepareRequest
from launch.prepare.staging import POSITION
from trainer.core.schema import MAX_BAG_LENGTH
from trainer.data.config import SPLITS
from trainer.data.transforms.parsing.ids import SPELLINGS
from trainer.data.transforms.parsing.values import fold, numbers

# The seen items in all of a user's rows of one split, which would else grow with the square of
# their events.
MAX_SEEN = 2**22
MAX_ACTIONS = 100  # with more distinct numbers, actions are amounts
NO_ACTION = "none"  # in a list of actions, where a gap would shift those after it
_NO_IDS = pa.array(["", *(text for text, meant in SPELLINGS.items() if not meant)])


class Names(NamedTuple):
    """The names of the columns that are made. One that a task or a log has no use for is empty."""

    history: str
    times: str
    actions: str
    seen: str
    prior: str
    prior_mean: str
    item_prior: str


@dataclass
class SampleCounts:
    """What was written, and what was cut."""

    rows: Counter[str] = field(default_factory=Counter)  # by split
    training_events: int = 0
    newcomers: int = 0  # held-out events whose user has no training event
    repeats: int = 0  # training events whose user had their item before
    thinned: int = 0  # held-out events that got no row, to keep `seen` within bounds
    shortened: int = 0  # rows whose whole history is more than a list may hold


class SampleWriter:
    """Turns the log into the rows of one task."""

    def __init__(
        self, log: EventLog, request: PrepareRequest, labels: Labels, max_length: int
    ) -> None:
        self.log = log
        self.task = request.task
        self.max_length = max_length
        self.counts = SampleCounts()
        self._labels = labels
        self._cutoffs = log.cutoffs(request.shares) if request.splits_by_time else None
        sources = log.sources
        self.columns = [*sources.events.columns, *sources.attributes_of("user")]
        if self.task != "next_item":  # whose models know an item only by its id
            self.columns += sources.attributes_of("item")
        self.names = self._names()
        action = log.action
        self.actions = log.distinct(action.alias) if action else 0
        self.has_amounts = bool(action and action.is_number) and self.actions > MAX_ACTIONS

    def _names(self) -> Names:
        time = self.log.time
        action = self.log.action
        has_counts = self.task != "next_item"
        wanted = Names(
            history="history",
            times=f"history_{time.name}" if time and self.task == "next_item" else "",
            actions=f"history_{action.name}" if action else "",
            seen="seen" if self.task == "retrieval" else "",
            prior="n_prior" if has_counts else "",
            prior_mean=f"prior_mean_{action.name}"
            if has_counts and action and action.is_number
            else "",
            item_prior="item_n_prior" if self.task == "ranking" else "",
        )
        taken = {fold(name) for name in (*(x.name for x in self.columns), *self._labels.names)}
        return Names(*(name and free_name(name, taken) for name in wanted))

    def write(self, folder: Path, database: Database) -> None:
        """Write each split that has a row. Those with an event a row are in the order of time.

        Whole histories stay in the order of their users, as sorting needs rows of bounded size.
        """
        by_time = {"ranking": SPLITS, "retrieval": SPLITS[:1], "next_item": ()}[self.task]
        writers: dict[str, pq.ParquetWriter] = {}
        with ExitStack() as stack:
            for table in self.log.by_user(self.columns, bool(self.names.item_prior)):
                block = _Block(self, table.combine_chunks().to_batches()[0])
                for split, events, rows in self._rows(block):
                    path = folder / f"{split}.parquet"
                    if split in by_time:
                        path = database.path(split)
                        schema = rows.schema
                        rows = block.sortable(rows, events)
                    if split not in writers:
                        writers[split] = stack.enter_context(pq.ParquetWriter(path, rows.schema))
                    writers[split].write_batch(rows)
                    self.counts.rows[split] += len(rows)
        for split in filter(writers.__contains__, by_time):
            write_file(folder / f"{split}.parquet", self._in_order(split, schema, database))
            database.path(split).unlink()

    def _in_order(
        self, split: str, schema: pa.Schema, database: Database
    ) -> Iterator[pa.RecordBatch]:
        database.attach(split)
        columns = ", ".join(f"column{index}" for index in range(len(schema)))
        sql = f"SELECT {columns} FROM {split} ORDER BY {self.log.order}"
        for rows in database.stream(sql, min(CHUNK_VALUES // self.max_length, BATCH_ROWS)):
            yield rows.rename_columns(schema.names).cast(schema)

    def _rows(self, block: "_Block") -> Iterator[tuple[str, np.ndarray, pa.RecordBatch]]:
        """Yield a block's rows in chunks, each with its split and its events."""
        timelines = block.timelines
        splits = timelines.splits(self._cutoffs)
        self.counts.training_events += int((splits == TRAIN).sum())
        self.counts.newcomers += int((splits[timelines.start] != TRAIN).sum())
        if self.task != "ranking":
            self.counts.repeats += int((~timelines.is_new[splits == TRAIN]).sum())
        for index, split in enumerate(SPLITS):
            events = self._targets(timelines, np.flatnonzero(splits == index), index == TRAIN)
            history, seen = self._lists(timelines, events, index == TRAIN)
            self.counts.shortened += int((seen.lengths + history.lengths >= MAX_BAG_LENGTH).sum())
            for some in chunks(events, history.lengths + seen.lengths):
                rows = block.rows(some, *self._lists(timelines, some, index == TRAIN))
                yield split, some, self._labels.added_to(rows)

    def _targets(self, timelines: Timelines, events: np.ndarray, is_train: bool) -> np.ndarray:
        """Return those of a split's events that get a row."""
        if self.task == "next_item":
            if is_train:
                return timelines.window_labels(events, self.max_length)
            return timelines.last_of_each_user(events)
        if self.task == "ranking" or is_train:
            return events
        kept = timelines.within_budget(events, timelines.seen(events).lengths, MAX_SEEN)
        self.counts.thinned += len(events) - len(kept)
        return kept

    def _lists(
        self, timelines: Timelines, events: np.ndarray, is_train: bool
    ) -> tuple[EventSpans, EventSpans]:
        """Return the spans of the events' histories, and of their seen items."""
        is_whole = self.task == "next_item" and not is_train
        history = timelines.past(events).latest(MAX_BAG_LENGTH if is_whole else self.max_length)
        if self.task == "retrieval" and not is_train:
            return history, timelines.seen(events).latest(MAX_BAG_LENGTH)
        return history, history.latest(0)


class _Block:
    """Some users' events, with the columns that their rows are gathered from. All are [events]."""

    def __init__(self, writer: SampleWriter, events: pa.RecordBatch) -> None:
        self._writer = writer
        self._log = log = writer.log
        self._events = events
        self._columns = {x.name: x.restored(events[x.alias]) for x in writer.columns}
        keys = (events[name].to_numpy() for name in (log.user.key, log.item.key, log.clock))
        self.timelines = Timelines(*keys)

    def rows(self, events: np.ndarray, history: EventSpans, seen: EventSpans) -> pa.RecordBatch:
        names = self._writer.names
        log = self._log
        rows = {name: values.take(events) for name, values in self._columns.items()}
        items = self._columns[log.item.name]
        rows[names.history] = history.lists(items)
        if log.time and names.times:
            rows[names.times] = history.lists(self._columns[log.time.name])
        if names.actions:
            rows[names.actions] = history.lists(self._actions)
        if names.seen:
            rows[names.seen] = seen.lists(items.filter(self.timelines.is_new))
        if names.prior:
            rows[names.prior] = pa.array(self.timelines.past(events).lengths)
        if names.prior_mean:
            rows[names.prior_mean] = pa.array(self._prior_means[events], from_pandas=True)
        if names.item_prior:
            rows[names.item_prior] = self._events[ITEM_PRIOR].take(events)
        return pa.record_batch(rows)

    def sortable(self, rows: pa.RecordBatch, events: np.ndarray) -> pa.RecordBatch:
        """Return the events' rows under names that suit SQL, and with what they are sorted by."""
        columns = {f"column{index}": values for index, values in enumerate(rows.columns)}
        order = {name: self._events[name].take(events) for name in (self._log.clock, POSITION)}
        return pa.record_batch(columns | order)

    @cached_property
    def _actions(self) -> pa.Array:
        """The actions as a feature can read them: as ids or amounts, with no gaps."""
        action = self._log.action
        assert action
        values = self._columns[action.name]
        if pa.types.is_integer(values.type) and not action.gaps:
            return values
        if self._writer.has_amounts:
            return pa.array(np.nan_to_num(numbers(values, "is not a number.")))
        texts = pc.utf8_trim_whitespace(values.cast(pa.string()).fill_null(""))
        return pc.if_else(pc.is_in(pc.ascii_lower(texts), _NO_IDS), NO_ACTION, texts)

    @cached_property
    def _prior_means(self) -> np.ndarray:
        assert self._log.action
        values = numbers(self._columns[self._log.action.name], "is not a number.")
        return self.timelines.prior_means(values)


def write_file(path: Path, batches: Iterable[pa.RecordBatch]) -> None:
    """Write one or more batches as Parquet, each as a row group."""
    batches = iter(batches)
    first = next(batches)
    with pq.ParquetWriter(path, first.schema) as writer:
        for batch in chain([first], batches):
            writer.write_batch(batch)
