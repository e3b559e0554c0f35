"""The `Source` of a Delta Lake table: the files that it has at the start, and then each append.

After the start only the log's new commits are read, so a look costs one request however large the
table is.
"""

import json
import time
from collections.abc import Iterable, Sequence
from typing import Any

from pydantic import BaseModel

from trainer.core.errors import UserError
from trainer.data.discovery import delta
from trainer.data.discovery.listing import natural_key
from trainer.data.following.source import Alert, Arrival
from trainer.data.following.tree import SECOND
from trainer.data.transforms.parsing.values import fold
from trainer.io.folder import Folder

MAX_PENDING = 10_000  # files; later commits are read once these are settled
CHECK_SECONDS = 60  # between two checks that the log still leads on from where it has been read
_MILLISECOND = SECOND // 1000


class _Position(BaseModel):
    root: str
    table_id: str | None = None  # None until the table has a commit
    version: int = 0  # the oldest whose files are not all settled
    is_start: bool = False  # all live files of that version are offered, and not only its new ones
    settled: set[str] = set()  # of that version and later ones


class TableSource:
    """Offers the files that appends add. A compaction is passed over, as its rows are not new."""

    def __init__(
        self, entry: str, position: dict[str, Any], columns: Iterable[str], alert: Alert
    ) -> None:
        """`entry` is the table's folder, or a partition's. `columns` are those that are read."""
        self._entry = entry
        self._state = _Position.model_validate(position)
        self._log = Folder(self._state.root) / delta.LOG
        self._wanted = set(map(fold, columns))
        self._alert = alert
        self._columns: tuple[str, ...] | None = None  # None until the table has been loaded
        self._versions: dict[int, list[Arrival]] = {}  # those that have been read, and their files
        self._checked_at = -float(CHECK_SECONDS)

    @staticmethod
    def start_of(root: str, settled: Iterable[str] | None = None) -> dict[str, Any]:
        """Return the position at a table's newest version, or at its first if any are `settled`."""
        position = _Position(root=root, settled=set(settled or ()))
        if settled is None and (Folder(root) / delta.LOG).names():
            versions: delta.Versions = {}
            delta.DeltaTable.load(root, versions)
            ((position.table_id, position.version),) = versions.items()
            position.is_start = True
        return position.model_dump(mode="json")

    def arrivals(self) -> Sequence[Arrival]:
        state = self._state
        self._advance()
        while sum(map(len, self._versions.values())) - len(state.settled) < MAX_PENDING:
            version = state.version + len(self._versions)
            is_start = state.is_start and not self._versions
            files = self._live_files(version) if is_start else self._appended(version)
            if files is None:
                self._check_log(version)
                break
            self._versions[version] = [x for x in files if x.path.startswith(f"{self._entry}/")]
            self._advance()
        return [
            x for files in self._versions.values() for x in files if x.path not in state.settled
        ]

    def settle(self, arrival: Arrival, *, is_taken: bool) -> None:
        self._state.settled.add(arrival.path)

    def position(self) -> dict[str, Any]:
        self._advance()
        return self._state.model_dump(mode="json")

    def taken(self) -> Iterable[str]:
        return ()  # only VACUUM may delete a table's files

    def _advance(self) -> None:
        """Move past the versions whose files are all settled."""
        state = self._state
        while state.version in self._versions:
            paths = {arrival.path for arrival in self._versions[state.version]}
            if not paths <= state.settled:
                return
            del self._versions[state.version]
            state.settled -= paths
            state.version += 1
            state.is_start = False

    def _load(self, version: int | None) -> tuple[delta.DeltaTable, int]:
        """Return a version of the table, or its newest, which is refused if it cannot be read."""
        state = self._state
        versions = {state.table_id: version} if state.table_id and version is not None else {}
        table = delta.DeltaTable.load(state.root, versions)
        if state.table_id and set(versions) != {state.table_id}:
            raise UserError(
                f"data.train: {state.root} is no longer the table that this run has followed. "
                "Follow it in a new run, with run.init_from set to this one."
            )
        ((state.table_id, loaded),) = versions.items()
        self._columns = table.columns
        return table, loaded

    def _live_files(self, version: int) -> list[Arrival]:
        table, _ = self._load(version)
        files = (
            self._arrival(path, *table.stats[path], values) for path, values in table.files.items()
        )
        return sorted(files, key=lambda x: (x.modified, natural_key(x.path)))

    def _appended(self, version: int) -> list[Arrival] | None:
        """Return the files with a commit's new rows, or None if there is no such commit yet."""
        name = _commit_name(version)
        try:
            lines = bytes(self._log.read(name)).splitlines()
        except FileNotFoundError:
            return None
        try:
            actions = [json.loads(line) for line in lines if line.strip()]
        except ValueError as error:
            raise OSError(f"{self._log.path(name)} is not whole: {error}") from None
        if self._columns is None or any(x.keys() & {"metaData", "protocol"} for x in actions):
            self._load(None)

        def changing(kind: str) -> list[dict[str, Any]]:
            return [x[kind] for x in actions if kind in x and x[kind].get("dataChange", True)]

        added = changing("add")
        paths = delta.full_paths(self._state.root, [action["path"] for action in added])
        if paths and changing("remove"):
            text = (
                f"Version {version} of {self._state.root} updates, deletes or overwrites rows, "
                "and its files are not trained on. Only appends are."
            )
            self._alert("changed", paths, text)
            return []
        return [
            self._arrival(path, x["size"], x["modificationTime"], x["partitionValues"])
            for path, x in zip(paths, added, strict=True)
        ]

    def _arrival(
        self, path: str, size: int, milliseconds: int, partition: dict[str, str | None]
    ) -> Arrival:
        values = dict.fromkeys(self._columns or ()) | partition
        constants = tuple(
            (name, x or None) for name, x in values.items() if fold(name) in self._wanted
        )
        return Arrival(path, size, milliseconds * _MILLISECOND, constants)

    def _check_log(self, missing: int) -> None:
        """Raise if a commit is missing because it has been cleaned up, or the table replaced."""
        if time.monotonic() - self._checked_at < CHECK_SECONDS or not self._state.table_id:
            return
        if self._columns is None or not self._log.has(_commit_name(missing - 1)):
            _, newest = self._load(None)
            if newest >= missing and not self._log.has(_commit_name(missing)):
                raise UserError(
                    f"data.train: the log of {self._state.root} no longer has version {missing}, "
                    "which this run has yet to read. Follow it in a new run, with run.init_from "
                    "set to this one."
                )
        self._checked_at = time.monotonic()


def _commit_name(version: int) -> str:
    return f"{version:020}.json"
