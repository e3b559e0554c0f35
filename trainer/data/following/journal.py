"""The run's record of what it has taken, in the run folder's `following/`.

    start.json             what the first files have settled for the whole run
    group-STEP.json        the files of the group that begins after that step
    state.json             the sources' position, the counts, and the latest alerts
    deletable.txt          files that no resume needs any more

A group is written before it is trained on, and removed once no resume can start within it or before
it. The names of the fields here are the stored format.
"""

import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from trainer.core.errors import RunError, UserError
from trainer.data.following.source import Arrival
from trainer.data.id_statistics import IdStatistics
from trainer.data.loader.windows import WindowShape
from trainer.data.transforms.normalize import Scaling
from trainer.io.folder import Folder
from trainer.io.lock import Lock, remove_if_held
from trainer.io.outage import storage_threads
from trainer.io.run_files import FOLLOWING

START = "start.json"
STATE = "state.json"
DELETABLE = "deletable.txt"
THREADS = 16
_GROUP = re.compile(r"group-\d{12}\.json")

_Model = TypeVar("_Model", bound=BaseModel)


class Measures(BaseModel):
    """The first group's statistics, as in `Splits`."""

    lists: list[str]
    scaling: Scaling | None
    id_statistics: IdStatistics
    shape: WindowShape
    popularity: dict[int, int] = {}  # of a retrieval task's items, by their keys, unless it is 0


class Start(BaseModel):
    """All that the first files have settled, so that a resume does not need them."""

    settings: str  # a digest of those that the user gave, and that decide what each group holds
    config: dict[str, Any]  # as those files completed it
    signed_labels: tuple[str, ...]
    signs_in_ids: dict[str, str]
    measures: Measures


class TakenFile(BaseModel):
    """One of a group's files."""

    arrival: Arrival
    checksum: str
    rows: int


class TakenGroup(BaseModel):
    """Files that were taken together, in order, and which of their rows its steps train on.

    A group that is cut from a backlog has only whole batches. The rows that it leaves over begin
    the next group, which names their files again.
    """

    first_step: int  # the steps before it
    steps: int
    files: list[TakenFile]
    first_row: int  # counted over its files; the group before has trained on those before
    rows: int
    taken_files: int  # by the run so far, including these

    @property
    def name(self) -> str:
        return f"group-{self.first_step:012}.json"

    @property
    def last_step(self) -> int:
        return self.first_step + self.steps

    @property
    def rows_left(self) -> int:
        return sum(file.rows for file in self.files) - self.first_row - self.rows

    def is_needed_from(self, step: int) -> bool:
        """Return whether a resume from this step reads any of its rows."""
        return self.last_step > step or (self.last_step == step and self.rows_left > 0)


class State(BaseModel):
    """What the run had settled when it had taken the groups up to `step`."""

    step: int = 0
    position: dict[str, Any] | None = None  # of the `Sources`
    taken_files: int = 0
    troubled_files: dict[str, int] = {}  # by their `Trouble`
    alerts: list[str] = []  # the latest, oldest first


def read_start(run: Folder) -> Start | None:
    """Return how a run has started to follow its data, if it has."""
    return _read(run / FOLLOWING, START, Start)


class Journal:
    """Reads and writes the record under the run's lock. A storage failure is an `OSError`."""

    def __init__(self, run: Folder, lock: Lock) -> None:
        self._lock = lock
        self._writing = threading.Lock()
        self._is_closed = False
        self.folder = run / FOLLOWING

    def state(self) -> State | None:
        return _read(self.folder, STATE, State)

    def groups(self) -> list[TakenGroup]:
        """Return the groups that are still recorded, oldest first."""
        names = filter(_GROUP.fullmatch, self.folder.names())
        with storage_threads(THREADS, "journal") as pool:
            return list(filter(None, pool.map(lambda x: _read(self.folder, x, TakenGroup), names)))

    def write_start(self, start: Start) -> None:
        self._write(START, start.model_dump_json())

    def write_state(self, state: State) -> None:
        self._write(STATE, state.model_dump_json())

    def write_group(self, group: TakenGroup) -> None:
        self._write(group.name, group.model_dump_json())

    def write_deletable(self, paths: Iterable[str]) -> None:
        self._write(DELETABLE, "".join(f"{path}\n" for path in paths))

    def remove(self, name: str) -> None:
        with self.while_open():
            remove_if_held(self.folder, name, self._lock.confirm)

    def clear(self) -> None:
        """Remove the whole record, beginning with the file without which the rest is void."""
        names = self.folder.names()
        own = [x for x in (START, DELETABLE, STATE) if x in names]
        for name in (*own, *filter(_GROUP.fullmatch, names)):
            self.remove(name)

    def close(self) -> None:
        """Wait for another thread's write and refuse later ones, so that a restart may read it."""
        with self._writing:
            self._is_closed = True

    def _write(self, name: str, text: str) -> None:
        with self.while_open():
            self._lock.write(f"{FOLLOWING}/{name}", text.encode())

    @contextmanager
    def while_open(self) -> Iterator[None]:
        """Keep `close` waiting during the block, or raise if it has been called."""
        with self._writing:
            if self._is_closed:
                raise RunError(f"{self.folder} is closed.")
            yield


def _read(folder: Folder, name: str, model: type[_Model]) -> _Model | None:
    try:
        return model.model_validate_json(bytes(folder.read(name)))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except ValidationError:
        raise lost_record(f"{folder.path(name)} is damaged") from None


def lost_record(fault: str) -> UserError:
    """Return the error for a resume that cannot tell which rows it has trained on."""
    return UserError(
        f"run.dir: {fault}, so the run cannot tell which files it has trained on. Put that back "
        "or, to go on from its model, start a new run with run.init_from set to this one."
    )
