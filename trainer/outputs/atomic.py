"""A command's output. It appears whole or not at all, and replaces nothing unless asked to."""

import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from pathlib import Path

from trainer.core.errors import RunError, UserError
from trainer.io.folder import PARTIAL, Folder, failure, sync
from trainer.io.paths import absolute
from trainer.io.run_files import PARTIAL_SUFFIX
from trainer.outputs.ownership import run_that_needs

_MOVING = f"shardline-files{PARTIAL}"  # tells a later attempt which files are left from this one
_LITTER = re.compile(rf"__pycache__/|{PARTIAL_SUFFIX}(/|$)")  # is ignored, and never removed


@contextmanager
def new_file(location: str, overwrite: bool, inputs: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a local path to write to.

    Not even `overwrite` replaces a run's own file, or one among the files, folders and globs that
    are the command's `inputs`.
    """
    place = Folder(location)
    with _explained(location, UserError):
        if _is_input(place, inputs):
            raise UserError(f"--output: {location} is among the input. Name another file.")
        if run := run_that_needs(Folder(_resolved(location))):
            raise UserError(f"--output: {location} belongs to the run in {run}. Name another file.")

    def check() -> None:
        if not place.is_remote and Path(location).exists() and not Path(location).is_file():
            raise UserError(f"--output: {location} is a folder or a device. Name a file.")
        if not overwrite and place.parent.is_taken(place.name):
            raise _exists(location)

    with _explained(location, UserError):
        check()
    with _explained(location, UserError), place.parent.making(place.name) as partial:
        partial.touch()
        with _explained(location, RunError):
            yield partial
        check()  # another command may have been quicker


@contextmanager
def new_folder(
    location: str, overwrite: bool, index: str, files_of: Callable[[bytes], set[str]]
) -> Iterator[Path]:
    """Yield a local folder to fill. The file `index` marks it as finished.

    Only the files that an earlier index names are ever replaced.
    """
    folder = Folder(location) if "://" in location else Folder(Path(location).resolve())

    def replaced() -> set[str]:
        if folder.parent.has(folder.name):
            raise UserError(f"--output: {location} is a file. Name a new folder.")
        there = {name for name in folder.sizes() if not _LITTER.search(name)}
        ours = files_of(bytes(folder.read(index))) if index in there else set()
        if _MOVING in there:
            ours |= {_MOVING, *str(folder.read(_MOVING), "utf-8", "replace").splitlines()}
        if foreign := sorted(there - ours):
            raise UserError(
                f"--output: {location} holds {foreign[0]}, which is no part of a finished export. "
                "Name a new folder."
            )
        if index in there and not overwrite:
            raise _exists(location)
        return there

    with _explained(location, UserError):
        replaced()
        # A folder that exists may be a mount or someone's working directory, so it has to stay.
        is_new = not folder.is_remote and not Path(str(folder)).exists()
        near = tempfile.gettempdir() if folder.is_remote else folder.parent if is_new else folder
        partial = Path(f"{near}/{folder.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
        partial.mkdir(parents=True)
    try:
        with _explained(location, RunError):
            yield partial
            old = replaced()
            if is_new and not old:
                _rename(partial, Path(str(folder)))
            else:
                _move_in(partial, folder, old, index)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_input(file: Folder, inputs: Iterable[str]) -> bool:
    target = _resolved(str(file))
    entries = {_resolved(entry) for entry in inputs}
    if target in entries:
        return True
    # A config is no data, and often lies beside it.
    if file.name.endswith((".yaml", ".yml")) or not file.parent.has(file.name):
        return False
    # A folder of the input may hold it, or a link to it.
    spellings = {target, f"{_resolved(str(file.parent))}/{file.name}"}
    return any(
        path.startswith(f"{entry}/") or fnmatchcase(path, entry) or fnmatchcase(path, f"{entry}/*")
        for path in spellings
        for entry in entries
    )


def _resolved(location: str) -> str:
    """Return the one spelling of a path or URI."""
    location = location.removeprefix("file://")
    return location.rstrip("/") if "://" in location else str(Path(absolute(location)).resolve())


def _rename(partial: Path, target: Path) -> None:
    for path in (*partial.rglob("*"), partial):
        sync(path)
    partial.rename(target)
    sync(target.parent)


def _move_in(partial: Path, folder: Folder, old: set[str], index: str) -> None:
    """The index is the first to go and the last to come."""
    new = Folder(partial).sizes()
    folder.write(_MOVING, "\n".join(old | new.keys()).encode())
    for name in sorted(old - {_MOVING}, key=lambda name: name != index):
        folder.remove(name)
    for name in sorted(new, key=lambda name: name == index):
        with folder.making(name) as local:
            (partial / name).rename(local)
    folder.remove(_MOVING)


def _exists(location: str) -> UserError:
    return UserError(f"--output: {location} exists. Add --overwrite to replace it.")


@contextmanager
def _explained(location: str, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise failure(f"--output: cannot write {location}", error, kind) from None
