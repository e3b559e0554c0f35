"""Writes a command's `--output`, which appears whole or not at all.

Nothing is replaced without `--overwrite`. The destination is checked before the work begins, and
again just before the output is moved into place.
"""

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

# Lists the files of a move that is under way, so that a later attempt may replace what it left.
_MOVE_LIST = f"shardline-files{PARTIAL}"
# Files that neither count as foreign nor are removed.
_IGNORED = re.compile(rf"__pycache__/|{PARTIAL_SUFFIX}(/|$)")


@contextmanager
def new_file(location: str, overwrite: bool, inputs: Iterable[str] = ()) -> Iterator[Path]:
    """Yield a local path to write to, which becomes the file at `location` if the block succeeds.

    Not even `overwrite` replaces a run's own file, or one among the files, folders and globs that
    are the command's `inputs`.
    """
    target = Folder(location)
    with _reporting_errors(location, UserError):
        if _is_input(target, inputs):
            raise UserError(f"--output: {location} is among the input. Name another file.")
        if run := run_that_needs(Folder(_resolved(location))):
            raise UserError(f"--output: {location} belongs to the run in {run}. Name another file.")

    def check() -> None:
        if not target.is_remote and Path(location).exists() and not Path(location).is_file():
            raise UserError(f"--output: {location} is a folder or a device. Name a file.")
        if not overwrite and target.parent.is_taken(target.name):
            raise _exists_error(location)

    with _reporting_errors(location, UserError):
        check()
    with _reporting_errors(location, UserError), target.parent.making(target.name) as partial:
        partial.touch()
        with _reporting_errors(location, RunError):
            yield partial
        check()  # another command may have been quicker


@contextmanager
def new_folder(
    location: str,
    overwrite: bool,
    index: str,
    files_of: Callable[[bytes], set[str]],
    kind: str = "export",
    inputs: Iterable[str] = (),
) -> Iterator[Path]:
    """Yield a local folder to fill, whose files go to `location` if the block succeeds.

    The file named `index` marks the folder as finished, and `files_of` returns the names that an
    index lists. Only the files that an earlier index lists are ever replaced, and none of the
    command's `inputs`. Messages call such a folder a `kind`.
    """
    folder = Folder(location) if "://" in location else Folder(Path(location).resolve())

    def files_to_replace() -> set[str]:
        if folder.parent.has(folder.name):
            raise UserError(f"--output: {location} is a file. Name a new folder.")
        present = {name for name in folder.sizes() if not _IGNORED.search(name)}
        ours = files_of(bytes(folder.read(index))) if index in present else set()
        if _MOVE_LIST in present:
            ours |= {_MOVE_LIST, *str(folder.read(_MOVE_LIST), "utf-8", "replace").splitlines()}
        if foreign := sorted(present - ours):
            raise UserError(
                f"--output: {location} holds {foreign[0]}, which is no part of a finished {kind}. "
                "Name a new folder."
            )
        if used := [name for name in sorted(present) if _is_input(folder / name, inputs)]:
            raise UserError(f"--output: {location} holds the input {used[0]}. Name a new folder.")
        if index in present and not overwrite:
            raise _exists_error(location)
        return present

    with _reporting_errors(location, UserError):
        files_to_replace()
        # A folder that exists may be a mount or someone's working directory, so it has to stay.
        is_new = not folder.is_remote and not Path(str(folder)).exists()
        if folder.is_remote:
            staging = tempfile.gettempdir()
        else:
            staging = str(folder.parent if is_new else folder)
        partial = Path(f"{staging}/{folder.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
        partial.mkdir(parents=True)
    try:
        with _reporting_errors(location, RunError):
            yield partial
            old = files_to_replace()
            if is_new and not old:
                _rename_durably(partial, Path(str(folder)))
            else:
                _move_in(partial, folder, old, index)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def _is_input(file: Folder, inputs: Iterable[str]) -> bool:
    """Return whether the file is one of the `inputs`, or exists in a folder or glob among them."""
    target = _resolved(str(file))
    entries = {_resolved(entry) for entry in inputs}
    if target in entries:
        return True
    # A config is not data, though it often lies in the same folder.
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
    """Return the canonical spelling of a path or URI."""
    location = location.removeprefix("file://")
    return location.rstrip("/") if "://" in location else str(Path(absolute(location)).resolve())


def _rename_durably(partial: Path, target: Path) -> None:
    for path in (*partial.rglob("*"), partial):
        sync(path)
    partial.rename(target)
    sync(target.parent)


def _move_in(partial: Path, folder: Folder, old: set[str], index: str) -> None:
    """Replace the `old` files one by one.

    The index is removed first and written last, so a half-filled folder never looks finished.
    """
    new = Folder(partial).sizes()
    folder.write(_MOVE_LIST, "\n".join(old | new.keys()).encode())
    for name in sorted(old - {_MOVE_LIST}, key=lambda name: name != index):
        folder.remove(name)
    for name in sorted(new, key=lambda name: name == index):
        with folder.making(name) as local:
            (partial / name).rename(local)
    folder.remove(_MOVE_LIST)


def _exists_error(location: str) -> UserError:
    return UserError(f"--output: {location} exists. Add --overwrite to replace it.")


@contextmanager
def _reporting_errors(location: str, kind: type[Exception]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise failure(f"--output: cannot write {location}", error, kind) from None
