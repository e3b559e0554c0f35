"""Waits for a new run's first files, and completes the config from those that are sound."""

import time
from collections.abc import Callable, Container, Sequence
from typing import TypeVar

from trainer.core.errors import NoDataError, UserError
from trainer.data.config import DataSpec
from trainer.data.discovery.listing import Listed, Note, some_of
from trainer.data.discovery.opening import THREADS, inspect_part
from trainer.data.following.checking import listed, unfinished
from trainer.data.following.intake import first_within
from trainer.data.following.source import Arrival
from trainer.data.following.sources import Sources
from trainer.data.transforms.encoder import Encoder
from trainer.io.access import NoAccess
from trainer.io.outage import storage_threads
from trainer.io.paths import reading

MAX_BLAMED = 8  # files in a row with bad rows, after which the config is more likely at fault

T = TypeVar("T")


def from_first_files(
    spec: DataSpec,
    ignored: Container[str],
    find: Callable[[list[Listed]], T],
    note: Note,
    waits: bool = True,
) -> T:
    """Return `find(files)` for about a group of the first files, once there are any.

    Bad files are only passed over here. The `Intake` will set them aside. But if all that are there
    at the start are bad, the first one's error is raised, as the config is most likely wrong.
    A caller that never `waits` gets a `NoDataError` if there are none yet.
    """
    follow = spec.data.follow
    assert follow
    with reading(some_of(spec.data.train)):
        source = Sources(spec, None, ignored, lambda *_: None, lambda _: None)
    passed: set[Arrival] = set()
    errors: list[UserError] = []
    is_start = True
    while True:
        with reading(some_of(spec.data.train)):
            offered = source.arrivals()
        while arrivals := first_within(
            (x for x in offered if x not in passed), 1e9 * follow.group_gb
        ):
            passed.update(arrivals)
            files = _with_rows(arrivals, spec, errors)
            blamed: list[UserError] = []
            while files:
                try:
                    return find(files)
                except NoAccess:
                    raise
                except UserError as error:
                    blamed.append(error)
                    named = [file for file in files if file.path in str(error)]
                    if not named or len(blamed) > MAX_BLAMED:
                        raise (blamed[0] if named else error) from None
                    files.remove(max(named, key=lambda file: len(file.path)))
            errors += blamed
        if is_start and errors:
            raise errors[0]
        if not waits:
            raise NoDataError(f"data.train: there is no file yet in {some_of(spec.data.train)}.")
        if is_start:
            note(f"Waiting for the first file in {some_of(spec.data.train)}.")
        for fault in errors:
            note(f"Warning: {fault} Waiting for another file.")
        errors.clear()
        is_start = False
        time.sleep(follow.poll_seconds)


def _with_rows(
    arrivals: Sequence[Arrival], spec: DataSpec, errors: list[UserError]
) -> list[Listed]:
    """Return the finished files that have the columns and any row. Add the others' `errors`."""
    options = spec.data.read_options
    encoder = Encoder.of(spec)

    def attempt(file: Listed) -> bool | UserError:
        try:
            return not unfinished(file, options) and bool(inspect_part(file, options, encoder))
        except NoAccess:
            raise
        except UserError as error:
            return error

    files = list(map(listed, arrivals))
    with storage_threads(THREADS, "check") as pool:
        outcomes = list(pool.map(attempt, files))
    errors += (outcome for outcome in outcomes if isinstance(outcome, UserError))
    return [file for file, outcome in zip(files, outcomes, strict=True) if outcome is True]
