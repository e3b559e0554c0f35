"""The checkpoints in a folder: which are whole, which to keep, and which files those need."""

import errno
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

from trainer.checkpoint.manifest import (
    FORMAT,
    MANIFEST,
    MISSING,
    CorruptCheckpointError,
    File,
    Manifest,
    Progress,
    folder_name,
)
from trainer.config import CheckpointConfig
from trainer.core.errors import UserError
from trainer.data.fingerprint import Fingerprints
from trainer.io.folder import Folder
from trainer.io.run_files import CHECKPOINT_FILE, CHECKPOINT_MANIFEST, CHECKPOINTS

_Saved = TypeVar("_Saved", bound=Progress)


class Catalog:
    """The checkpoints in one folder. It gives up only files that Shardline has written.

    One thread may change it while others read `whole`, which is replaced and never altered.
    """

    def __init__(
        self,
        folder: Folder,
        warn: Callable[[str], None],
        only: str = "",
        write: Callable[[str, bytes], None] | None = None,
    ) -> None:
        """Files are checked for their size here, and for their checksum as they are restored.

        A run gives `write`, which puts a manifest into the folder under its lock.
        """
        self.folder = folder
        self._warn = warn
        self._write = write or folder.write
        self.whole: list[Manifest] = []  # oldest first
        self.damage: list[str] = []
        # By folder, the files of damaged checkpoints. A file may yet be put back.
        self._passed_over: dict[str, set[str]] = {}
        self._manifests: set[str] = set()  # the names of ours, damaged or not
        sizes = folder.sizes()
        own_folders = _folders(set(filter(CHECKPOINT_FILE.fullmatch, sizes)))
        for name in sorted(filter(CHECKPOINT_MANIFEST.fullmatch, sizes)):
            if not name.startswith(only):
                continue
            try:
                self.whole.append(_decode(folder.read(name), name))
            except CorruptCheckpointError as damaged:
                if (step := name.partition("/")[0]) not in own_folders:
                    continue  # another tool's
                self._pass_over(damaged, {step: set()})
            self._manifests.add(name)
        self.has_all([file for manifest in self.whole for file in manifest.files], sizes)

    def has_all(self, files: list[File], sizes: dict[str, int] | None = None) -> bool:
        """Return whether they are there, and discard what needs one that is not."""
        sizes = self.folder.sizes() if sizes is None and files else sizes or {}
        faulty = [file for file in files if sizes.get(file.file) != file.bytes]
        for file in faulty:
            size = sizes.get(file.file)
            fault = MISSING if size is None else f"has {size:,} of {file.bytes:,} bytes"
            self.discard(CorruptCheckpointError(file.file, fault))
        return not faulty

    def discard(self, damaged: CorruptCheckpointError) -> None:
        """Pass over every checkpoint that needs a file."""
        names = {folder_name(m.step): {file.file for file in m.files} for m in self.whole}
        if lost := {name: files for name, files in names.items() if damaged.args[0] in files}:
            self.whole = [m for m in self.whole if folder_name(m.step) not in lost]
            self._pass_over(damaged, lost)

    def is_newest_damaged(self) -> bool:
        """Return whether a resume would go back to an earlier step than the last one saved."""
        newest_whole = folder_name(self.whole[-1].step) if self.whole else ""
        return any(name > newest_whole for name in self._passed_over)

    def commit(self, manifest: Manifest) -> None:
        """Add the newest checkpoint, or replace its manifest. Damaged ones up to it may now go."""
        if manifest.name not in self._manifests and self.folder.has(manifest.name):
            raise OSError(errno.EEXIST, "another tool's file has that name. Move it away")
        self._manifests.add(manifest.name)
        self._write(manifest.name, manifest.encode())
        self.whole = [*(other for other in self.whole if other.step < manifest.step), manifest]
        newest = folder_name(manifest.step)
        self._passed_over = {name: x for name, x in self._passed_over.items() if name > newest}

    def best(self, metric: str, data: Fingerprints) -> Manifest | None:
        """Of those validated on the same files, return the best."""
        rivals = [m for m in self.whole if m.data.get("valid") == data.get("valid")]
        return best_of(rivals, metric)

    def result(self) -> Manifest:
        """Return the run's model: the newest checkpoint or, under early stopping, the best."""
        newest = self.whole[-1]
        if not newest.config["train"].get("early_stopping"):
            return newest
        return self.best(newest.config["checkpoint"]["best"], newest.data) or newest

    def retire(self, config: CheckpointConfig, is_saving: bool) -> list[str]:
        """Drop the checkpoints that are not kept, and return the files that none of the rest needs.

        While the run `is_saving`, files from the newest checkpoint's step on may be the next's.
        """
        best = self.best(config.best, self.whole[-1].data) if self.whole else None
        fallback = self._fallback() if config.keep > 1 else None
        kept = {m.step for m in (*self.whole[-config.keep :], best, fallback) if m}
        self.whole = [m for m in self.whole if m.step in kept]
        needed = {m.name for m in self.whole} | {f.file for m in self.whole for f in m.files}
        needed = needed.union(*self._passed_over.values())
        newest = folder_name(self.whole[-1].step) if self.whole else ""
        unneeded = []
        for name in sorted(self.folder.sizes().keys() - needed):
            step = name.partition("/")[0]
            is_spared = step in self._passed_over or (is_saving and step >= newest)
            if not is_spared and (name in self._manifests or CHECKPOINT_FILE.fullmatch(name)):
                unneeded.append(name)
        return unneeded

    def forget(self, manifest: str) -> None:
        """Note that a manifest is removed. A later file of that name is not ours."""
        self._manifests.discard(manifest)

    def _fallback(self) -> Manifest | None:
        """Return the newest checkpoint that shares no file with the very newest."""
        others = (m for m in reversed(self.whole) if first_step(m) != first_step(self.whole[-1]))
        return next(others, None)

    def _pass_over(self, damaged: CorruptCheckpointError, lost: dict[str, set[str]]) -> None:
        self._passed_over |= lost
        name, fault = damaged.args
        self.damage.append(f"{self.folder.path(name)} {fault}")
        self._warn(f"{self.damage[-1]}, so {', '.join(lost)} cannot be used.")


def find_catalog(named: Folder, warn: Callable[[str], None], key: str) -> Catalog:
    """The folder is a run's, that of its checkpoints, or one checkpoint's."""
    if not named.is_remote:
        named = Folder(Path(named.location).resolve())
    catalogs: Iterable[Catalog] = []
    if is_checkpoint(named):
        catalogs = [Catalog(named.parent, warn, only=named.name)]
    elif named.is_remote or Path(named.location).is_dir():
        catalogs = (Catalog(folder, warn) for folder in (named / CHECKPOINTS, named))
    for catalog in catalogs:
        if catalog.whole or catalog.damage:
            return catalog
    raise UserError(
        f"{key}: there is no checkpoint in {named}. Name a run's folder, or the folder "
        f"of one of its checkpoints, which must keep its name, such as {folder_name(100)}."
    )


def is_checkpoint(folder: Folder) -> bool:
    return bool(re.fullmatch(r"step-\d+", folder.name)) and folder.has(MANIFEST)


def first_step(manifest: Manifest) -> int:
    """Return the step of the full save beneath a checkpoint.

    Checkpoints that differ in it are of different chains, and share no file.
    """
    folders = _folders({file.file for file in manifest.files})
    return min(int(folder.removeprefix("step-")) for folder in folders)


def best_of(rivals: Iterable[_Saved], metric: str) -> _Saved | None:
    """Return the best of those that have the metric, and the earliest of equals."""
    best = max(rivals, key=lambda rival: score(rival.valid, metric), default=None)
    return best if best and score(best.valid, metric) > -math.inf else None


def score(metrics: dict[str, Any] | None, metric: str) -> float:
    """Higher is better, and lowest of all is none."""
    if (value := (metrics or {}).get(metric)) is None:
        return -math.inf
    return -value if metric == "logloss" else value


def _decode(data: memoryview, name: str) -> Manifest:
    """Decode a manifest. One flipped bit in its format's number is damage, not a later format."""
    try:
        return Manifest.decode(data, name)
    except UserError:
        if _has_flipped_format(bytes(data), name):
            raise CorruptCheckpointError(name, "does not match its checksum") from None
        raise


def _has_flipped_format(data: bytes, name: str) -> bool:
    """Return whether the checksum is right once one bit of the format's digit is flipped back."""
    for bit in range(4):
        flipped = b'"format": %d,' % (FORMAT ^ (1 << bit))
        mended = data.replace(flipped, b'"format": %d,' % FORMAT, 1)
        with suppress(UserError, CorruptCheckpointError):
            Manifest.decode(memoryview(mended), name)
            return True
    return False


def _folders(names: set[str]) -> set[str]:
    return {name.partition("/")[0] for name in names}
