"""Chooses the `Source` of each entry of `data.train`, and offers their files as one."""

from collections.abc import Callable, Container, Iterator, Sequence
from heapq import merge
from typing import Any

from trainer.core.errors import UserError
from trainer.data.config import DataSpec
from trainer.data.discovery.listing import table_root
from trainer.data.following.folder_source import BecameTable, FolderSource
from trainer.data.following.source import Alert, Arrival, Source
from trainer.data.following.table_source import TableSource
from trainer.data.following.tree import split_glob
from trainer.data.transforms.encoder import Encoder


class Sources:
    """The `Source` of a whole run."""

    def __init__(
        self,
        spec: DataSpec,
        position: dict[str, Any] | None,
        ignored: Container[str],
        alert: Alert,
        warn: Callable[[str], None],
    ) -> None:
        """`ignored` has the files and folders that are no training data, as `Tree` takes them."""
        assert spec.data.follow
        self._columns = Encoder.of(spec).names
        self._alert = alert
        self._sources: dict[str, Source] = {}
        self._roots = {entry: split_glob(entry)[0] for entry in spec.data.train}
        _check_apart(self._roots)
        for entry, root in self._roots.items():
            saved = position[entry] if position else _table_start(entry)
            if saved and "root" in saved:
                self._sources[entry] = TableSource(root, saved, self._columns, alert)
            else:
                hours = spec.data.follow.late_hours
                self._sources[entry] = FolderSource(entry, saved, hours, ignored, alert, warn)

    def arrivals(self) -> Sequence[Arrival]:
        offers = list(map(self._arrivals_of, self._sources))
        return list(merge(*offers, key=lambda x: x.modified)) if offers[1:] else offers[0]

    def settle(self, arrival: Arrival, *, is_taken: bool) -> None:
        entry = next(x for x, root in self._roots.items() if _is_within(arrival.path, root))
        self._sources[entry].settle(arrival, is_taken=is_taken)

    def position(self) -> dict[str, Any]:
        return {entry: source.position() for entry, source in self._sources.items()}

    def taken(self) -> Iterator[str]:
        for source in self._sources.values():
            yield from source.taken()

    def _arrivals_of(self, entry: str) -> Sequence[Arrival]:
        try:
            return self._sources[entry].arrivals()
        except BecameTable as table:
            _refuse_glob(entry)
            root, *taken = table.args
            position = TableSource.start_of(root, settled=taken)
            folder = self._roots[entry]
            self._sources[entry] = TableSource(folder, position, self._columns, self._alert)
            return self._sources[entry].arrivals()


def _table_start(entry: str) -> dict[str, Any] | None:
    """Return the position to start from if the entry is in a Delta Lake table."""
    root = table_root(split_glob(entry)[0])
    if not root:
        return None
    _refuse_glob(entry)
    return TableSource.start_of(root)


def _refuse_glob(entry: str) -> None:
    if split_glob(entry)[1]:
        raise UserError(
            f"data.train: {entry} is a glob in a Delta Lake table. To follow it, name the folder "
            "of the table or of a partition."
        )


def _check_apart(roots: dict[str, str]) -> None:
    for entry, root in roots.items():
        for other, other_root in roots.items():
            if other != entry and _is_within(f"{root}/", other_root):
                raise UserError(
                    f"data.train: {entry} and {other} may name the same files. To follow both, "
                    "give them folders of their own, or name them by one glob."
                )


def _is_within(path: str, folder: str) -> bool:
    return path.startswith(folder.rstrip("/") + "/")
