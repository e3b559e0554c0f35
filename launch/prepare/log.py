"""The log of events in DuckDB, joined with the users' and the items' attributes."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa

from launch.prepare.columns import Column, IdColumn
from launch.prepare.database import Database
from launch.prepare.request import PrepareRequest
from launch.prepare.staging import POSITION, SourceTable, open_table
from trainer.core.errors import UserError, suggest
from trainer.data.discovery.listing import Note, some_of
from trainer.data.transforms.parsing.events import MAX_SECONDS, PER_SECOND
from trainer.data.transforms.parsing.values import fold

ITEM_PRIOR = "item_prior"  # how many strictly earlier events an event's item has
BATCH_ROWS = 2**17


@dataclass(frozen=True)
class SourceTables:
    """The user's tables. Those of `attributes` are by their side, `user` or `item`."""

    events: SourceTable
    attributes: dict[str, SourceTable]

    @classmethod
    def open(cls, request: PrepareRequest, note: Note) -> "SourceTables":
        """Check all headers, before any file is read to its end."""
        named = {flag[2:]: (name, flag) for flag, name in request.named_columns.items()}
        events = open_table(request.events, "EVENTS", named, request.reading, note)
        if "action" in events.roles and pa.types.is_nested(events.roles["action"].type):
            raise UserError(f"--action: {request.action!r} has lists. Give each event one action.")
        for name in request.context:
            column = events.column(name)
            if not column:
                known = suggest(name, [column.name for column in events.columns])
                raise UserError(f"--context: the events have no column {name!r}. {known}")
            if column in (events.roles["user"], events.roles["item"]):
                raise UserError(f"--context: {name!r} is the user or the item. Remove it.")
        given = request.reading
        options = replace(given, columns=(), format=None, default_format=given.format)
        attributes = {}
        for side, entry, key in (
            ("user", request.users, request.users_key),
            ("item", request.items, request.items_key),
        ):
            if entry is not None:
                naming = (key, f"--{side}s-key") if key else named[side]
                attributes[side] = open_table([entry], f"--{side}s", {side: naming}, options, note)
        sources = cls(events, attributes)
        sources._rename_attributes(note)
        return sources

    def attributes_of(self, side: str) -> list[Column]:
        table = self.attributes.get(side)
        return [x for x in table.columns if x is not table.roles[side]] if table else []

    def _rename_attributes(self, note: Note) -> None:
        """Put its side before an attribute's name, if an earlier table has that name too."""
        taken = {fold(column.name) for column in self.events.columns}
        for side in self.attributes:
            columns = self.attributes_of(side)
            own = {fold(column.name) for column in columns}
            for column in columns:
                if fold(column.name) in taken:
                    name = free_name(f"{side}_{column.name}", taken | own)
                    note(f"{column.name!r} of --{side}s is called {name!r}, as its name is taken.")
                    column.name = name
                taken.add(fold(column.name))


class EventLog:
    """All events that have a user, an item and a time, as the view `events`."""

    def __init__(self, sources: SourceTables, database: Database, note: Note) -> None:
        self.sources = sources
        self._database = database
        roles = sources.events.roles
        self.user = _ids(roles["user"])
        self.item = _ids(roles["item"])
        self.time = roles.get("time")
        self.action = roles.get("action")
        # What says which event is earlier, and what sorts them all.
        self.clock = self.time.alias if self.time else POSITION
        self.order = ", ".join(dict.fromkeys([self.clock, POSITION]))

        needed = [self.user, self.item, *filter(None, [self.time])]
        rows = self._load("events", sources.events, needed, note)
        lengths = "SELECT count(*) AS n FROM events GROUP BY user_key"
        histogram = database.rows(f"SELECT n, count(*) FROM ({lengths}) GROUP BY n ORDER BY n")
        # How many users have each of the numbers of events.
        self._lengths, self._users = np.array(histogram, np.int64).reshape(-1, 2).T
        self.users = int(self._users.sum())
        self.events = int(self._lengths @ self._users)
        if self.events < rows:
            gaps = ", ".join(f"{x.name!r} is empty in {x.gaps:,}" for x in needed if x.gaps)
            if not self.events:
                raise UserError(f"EVENTS: none of the {rows:,} rows is an event, as {gaps}.")
            note(f"{rows - self.events:,} of {rows:,} rows are left out, as {gaps}.")
        self.items = self.distinct(self.item.key)
        for side, table in sources.attributes.items():
            self._load_attributes(side, table, note)

    def length_quantile(self, share: float) -> int:
        """Return the number of events that this share of the users do not exceed."""
        return int(self._lengths[self._users.cumsum().searchsorted(share * self.users)])

    def distinct(self, alias: str) -> int:
        return int(self._database.rows(f"SELECT count(DISTINCT {alias}) FROM events")[0][0])

    def time_unit(self) -> str:
        """Return the coarsest unit in which the times, if they are numbers, are plausible."""
        if not (self.time and self.time.is_number):
            return "s"
        ((latest,),) = self._database.rows(f"SELECT max(abs({self.clock}::DOUBLE)) FROM events")
        return next((unit for unit, n in PER_SECOND.items() if latest / n < MAX_SECONDS), "ns")

    def cutoffs(self, shares: tuple[float, float]) -> tuple[Any, Any]:
        """Return the clock of validation's first event, and of the test's."""
        valid, test = (self._clock_before(share) for share in (sum(shares), shares[1]))
        return valid, test

    def _clock_before(self, share: float) -> Any:
        later = max(round(share * self.events), 1) - 1
        sql = f"SELECT {self.clock} FROM events ORDER BY {self.clock} DESC LIMIT 1 OFFSET {later}"
        return self._database.rows(sql)[0][0]

    def by_user(self, columns: list[Column], counts_items: bool) -> Iterator[pa.Table]:
        """Yield all events by their users and then in order, in blocks of whole users.

        A block has the `columns` by their aliases, the two keys, the clock and the position.
        """
        aliases = ["user_key", "item_key", self.clock, POSITION, *(x.alias for x in columns)]
        selected = list(dict.fromkeys(aliases))
        if counts_items:
            window = f"PARTITION BY item_key ORDER BY {self.clock}"
            selected.append(f"rank() OVER ({window}) - 1 AS {ITEM_PRIOR}")
        sides = [
            side for side in ("user", "item") if {*self.sources.attributes_of(side)} & {*columns}
        ]
        joined = " ".join(["events", *map(_join, sides)])
        sql = f"SELECT {', '.join(selected)} FROM {joined} ORDER BY user_key, {self.order}"
        pending: list[pa.RecordBatch] = []
        for batch in self._database.stream(sql, BATCH_ROWS):
            users = batch["user_key"].to_numpy()
            if last_start := int(users.searchsorted(users[-1])):
                yield pa.Table.from_batches([*pending, batch[:last_start]])
                pending = []
            pending.append(batch[last_start:])
        yield pa.Table.from_batches(pending)

    def catalogue(self) -> Iterator[pa.RecordBatch]:
        """Yield every item of the log with its attributes, by rising keys."""
        columns = [self.item, *self.sources.attributes_of("item")]
        ids = ", ".join(dict.fromkeys([self.item.key, self.item.alias]))
        source = f"(SELECT {ids} FROM events GROUP BY item_key, {self.item.alias})"
        source += f" {_join('item')}" if columns[1:] else ""
        sql = f"SELECT {', '.join(x.alias for x in columns)} FROM {source} ORDER BY item_key"
        for batch in self._database.stream(sql, BATCH_ROWS):
            yield pa.record_batch({x.name: x.restored(batch[x.alias]) for x in columns})

    def _load(self, view: str, table: SourceTable, needed: list[Column], note: Note) -> int:
        """Read a table, and make a view of its rows that have the `needed` columns."""
        rows = table.stage(self._database.path(f"staged_{view}"), note)
        self._database.attach(f"staged_{view}")
        selected = {POSITION: POSITION}
        selected |= {x.key: x.key for x in table.columns if isinstance(x, IdColumn)}
        selected |= {x.alias: x.sql for x in table.columns}
        terms = ", ".join(f"{sql} AS {alias}" for alias, sql in selected.items())
        filled = " AND ".join(["true", *(f"{x.sql} IS NOT NULL" for x in needed if x.gaps)])
        self._database.execute(
            f"CREATE VIEW {view} AS SELECT {terms} FROM staged_{view} WHERE {filled}"
        )
        return rows

    def _load_attributes(self, side: str, table: SourceTable, note: Note) -> None:
        ids = _ids(table.roles[side])
        view = f"{side}s"
        self._load(view, table, [ids], note)
        files = some_of([file.path for file in table.files])
        if ids.gaps:
            note(f"--{view}: {ids.gaps:,} rows are left out, as {ids.name!r} is empty in them.")
        repeated = self._database.rows(
            f"SELECT min({ids.alias}), count(*) FROM {view} GROUP BY {ids.key} HAVING count(*) > 1 "
            f"ORDER BY min({POSITION}) LIMIT 1"
        )
        for value, count in repeated:
            raise UserError(
                f"--{view}: {files} has {count:,} rows for the {side} {value!r:.60}. Keep one each."
            )
        own, total = (self.user, self.users) if side == "user" else (self.item, self.items)
        ((lacking, example),) = self._database.rows(
            f"SELECT count(DISTINCT {own.key}), min({own.alias}) FROM events "
            f"ANTI JOIN (SELECT {ids.key} FROM {view}) USING ({ids.key})"
        )
        if lacking == total:
            raise UserError(
                f"--{view}: {files} has none of the log's {view}, such as {example!r:.60}. Write "
                f"the ids alike in both, or name their column with --{view}-key."
            )
        if lacking:
            note(
                f"--{view} lacks {lacking:,} of the log's {total:,} {view}, such as "
                f"{example!r:.60}. Their attributes are empty."
            )


def free_name(name: str, taken: set[str]) -> str:
    """Add underscores to a name until it is none of the folded names that are `taken`."""
    while fold(name) in taken:
        name += "_"
    return name


def _join(side: str) -> str:
    """Return the SQL that adds a side's attributes, whose aliases begin with their view's name."""
    attributes = f"SELECT {side}_key, COLUMNS('^{side}s[0-9]+$') FROM {side}s"
    return f"LEFT JOIN ({attributes}) USING ({side}_key)"


def _ids(column: Column) -> IdColumn:
    assert isinstance(column, IdColumn)
    return column
