"""Lists the checkpoints in a folder: which are intact, which to keep, and which files they need.

A checkpoint exists once its manifest does. It needs every file that the manifest lists, and for a
delta some of those lie in earlier checkpoints' folders. A resume picks its checkpoint here, the
`SaveCoordinator` adds new ones, and the `Pruner` removes the files that `retire` returns.
"""

import errno
import math
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice, product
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
from trainer.core.errors import UserError
from trainer.core.sections.run import CheckpointConfig
from trainer.core.sections.tasks import best_key, metric_value
from trainer.data.fingerprint import Fingerprints
from trainer.io.folder import Folder
from trainer.io.run_files import CHECKPOINT_FILE, CHECKPOINT_MANIFEST, CHECKPOINTS

_Saved = TypeVar("_Saved", bound=Progress)


class Catalog:
    """The checkpoints in one folder. It never offers another tool's file for removal.

    `intact` has the manifests of the undamaged checkpoints, and `damage` a sentence on each damaged
    file. One thread may change the catalog while others read `intact`, as that list is always
    replaced and never altered.
    """

    def __init__(
        self,
        folder: Folder,
        warn: Callable[[str], None],
        only: str = "",
        write: Callable[[str, bytes], None] | None = None,
    ) -> None:
        """Read the manifests whose names start with `only`, and check the sizes of their files.

        Checksums are checked later, as the files are restored. A run passes `write`, which puts a
        manifest into the folder under the run's lock.
        """
        self.folder = folder
        self._warn = warn
        self._write = write or folder.write
        self.intact: list[Manifest] = []  # oldest first
        self.damage: list[str] = []
        # The files of each damaged checkpoint, by its folder. They are kept, as the user may yet
        # put the faulty one back.
        self._damaged: dict[str, set[str]] = {}
        self._manifests: set[str] = set()  # the names of Shardline's own, damaged or not
        sizes = folder.sizes()
        own_folders = {_folder_of(name) for name in sizes if CHECKPOINT_FILE.fullmatch(name)}
        for name in sorted(filter(CHECKPOINT_MANIFEST.fullmatch, sizes)):
            if not name.startswith(only):
                continue
            try:
                self.intact.append(_decode(folder.read(name), name))
            except CorruptCheckpointError as damaged:
                step_folder = _folder_of(name)
                if step_folder not in own_folders:
                    continue  # another tool's manifest
                self._mark_damaged(damaged, {step_folder: set()})
            self._manifests.add(name)
        self.has_all([file for manifest in self.intact for file in manifest.files], sizes)

    def has_all(self, files: list[File], sizes: dict[str, int] | None = None) -> bool:
        """Return whether all these files exist, with their right sizes.

        Checkpoints that need a faulty one are discarded. `sizes` is the folder's listing, if the
        caller already has it.
        """
        if not files:
            return True
        if sizes is None:
            sizes = self.folder.sizes()
        faulty = [file for file in files if sizes.get(file.file) != file.bytes]
        for file in faulty:
            size = sizes.get(file.file)
            fault = MISSING if size is None else f"has {size:,} of {file.bytes:,} bytes"
            self.discard(CorruptCheckpointError(file.file, fault))
        return not faulty

    def discard(self, damaged: CorruptCheckpointError) -> None:
        """Mark as damaged every checkpoint that needs the file which the error names."""
        lost = {}
        for manifest in self.intact:
            files = _file_names(manifest)
            if damaged.args[0] in files:
                lost[folder_name(manifest.step)] = files
        if lost:
            self.intact = [other for other in self.intact if folder_name(other.step) not in lost]
            self._mark_damaged(damaged, lost)

    def newest_folder(self) -> str:
        """Return the name of the newest intact checkpoint's folder, or '' if there is none.

        These names sort by step, so they can be compared.
        """
        return folder_name(self.intact[-1].step) if self.intact else ""

    def is_newest_damaged(self) -> bool:
        """Return whether a resume would go back to an earlier step than the last one saved."""
        newest_whole = self.newest_folder()
        return any(name > newest_whole for name in self._damaged)

    def commit(self, manifest: Manifest) -> None:
        """Add the newest checkpoint, or replace its manifest.

        Damaged checkpoints up to its step are no longer protected from pruning.
        """
        if manifest.name not in self._manifests and self.folder.has(manifest.name):
            raise OSError(errno.EEXIST, "another tool's file has that name. Move it away")
        self._manifests.add(manifest.name)
        self._write(manifest.name, manifest.encode())
        self.intact = [*(other for other in self.intact if other.step < manifest.step), manifest]
        newest = folder_name(manifest.step)
        self._damaged = {name: files for name, files in self._damaged.items() if name > newest}

    def best(self, metric: str, data: Fingerprints) -> Manifest | None:
        """Return the best checkpoint of those that were validated on the same files as `data`."""
        comparable = [
            saved for saved in self.intact if saved.data.get("valid") == data.get("valid")
        ]
        return best_of(comparable, metric)

    def result(self) -> Manifest:
        """Return the run's model: the newest checkpoint or, under early stopping, the best."""
        newest = self.intact[-1]
        config = newest.run_config
        if not config.train.early_stopping:
            return newest
        return self.best(config.checkpoint.best, newest.data) or newest

    def retire(self, config: CheckpointConfig, is_saving: bool) -> list[str]:
        """Drop the checkpoints that are not kept, and return the files that none of the rest needs.

        While the run `is_saving`, files from the newest checkpoint's step on are spared, as they
        may belong to a save that is not committed yet.
        """
        best = self.best(config.best, self.intact[-1].data) if self.intact else None
        kept = {saved.step for saved in (*self._for_resuming(config), best) if saved}
        self.intact = [manifest for manifest in self.intact if manifest.step in kept]

        needed = {manifest.name for manifest in self.intact}
        needed.update(*map(_file_names, self.intact), *self._damaged.values())
        newest = self.newest_folder()
        unneeded = []
        for name in sorted(self.folder.sizes().keys() - needed):
            step_folder = _folder_of(name)
            is_spared = step_folder in self._damaged or (is_saving and step_folder >= newest)
            is_ours = name in self._manifests or CHECKPOINT_FILE.fullmatch(name)
            if is_ours and not is_spared:
                unneeded.append(name)
        return unneeded

    def forget(self, manifest: str) -> None:
        """Note that a manifest is removed. A later file of that name is not ours."""
        self._manifests.discard(manifest)

    def resumable_from(self, config: CheckpointConfig) -> int:
        """Return the earliest step that a resume may need: 0 until there is a checkpoint.

        One that is kept only for being the best does not count, as it may stay that for ever.
        """
        return min((saved.step for saved in self._for_resuming(config)), default=0)

    def _for_resuming(self, config: CheckpointConfig) -> list[Manifest]:
        """Return the newest ones, and the fallback, which shares no file with the very newest."""
        intact = self.intact
        others = (x for x in reversed(intact) if chain_start(x) != chain_start(intact[-1]))
        return [*intact[-config.keep :], *islice(others, config.keep > 1)]

    def _mark_damaged(self, damaged: CorruptCheckpointError, lost: dict[str, set[str]]) -> None:
        """Record and warn of a damaged file. `lost` has the files of each checkpoint it ruins."""
        self._damaged |= lost
        name, fault = damaged.args
        self.damage.append(f"{self.folder.path(name)} {fault}")
        self._warn(f"{self.damage[-1]}, so {', '.join(lost)} cannot be used.")


def find_catalog(named: Folder, warn: Callable[[str], None], key: str) -> Catalog:
    """Return the catalog of a folder that the user has named, or refuse it if there is none.

    The folder may be a run's, its folder of checkpoints, or one checkpoint's. `key` is the setting
    that named it, for the message.
    """
    if not named.is_remote:
        named = Folder(Path(named.location).resolve())
    catalogs: Iterable[Catalog] = []
    if is_checkpoint(named):
        catalogs = [Catalog(named.parent, warn, only=named.name)]
    elif named.is_remote or Path(named.location).is_dir():
        catalogs = (Catalog(folder, warn) for folder in (named / CHECKPOINTS, named))
    for catalog in catalogs:
        if catalog.intact or catalog.damage:
            return catalog
    raise UserError(
        f"{key}: there is no checkpoint in {named}. Name a run's folder, or the folder "
        f"of one of its checkpoints, which must keep its name, such as {folder_name(100)}."
    )


def is_checkpoint(folder: Folder) -> bool:
    """Return whether this is the folder of a single checkpoint."""
    return bool(re.fullmatch(r"step-\d+", folder.name)) and folder.has(MANIFEST)


def chain_start(manifest: Manifest) -> int:
    """Return the step of the full save that a checkpoint's chain of deltas starts from.

    Checkpoints that differ in it belong to different chains, and share no file.
    """
    folders = {_folder_of(file.file) for file in manifest.files}
    return min(int(folder.removeprefix("step-")) for folder in folders)


def best_of(candidates: Iterable[_Saved], metric: str) -> _Saved | None:
    """Return the best of the candidates that have the metric. The first one wins a tie."""
    best = max(candidates, key=lambda candidate: score(candidate.valid, metric), default=None)
    return best if best and score(best.valid, metric) > -math.inf else None


def score(metrics: dict[str, Any] | None, metric: str) -> float:
    """Return a metric's value, signed so that higher is better, or -inf if it is missing."""
    value = metric_value(metrics or {}, metric)
    if value is None:
        return -math.inf
    *_, sign = best_key(metric)
    return sign * value


def _decode(data: memoryview, name: str) -> Manifest:
    """Decode a manifest. One flipped bit in its format's number is damage, not a later format."""
    try:
        manifest = Manifest.decode(data, name)
    except UserError:
        if _has_flipped_format(bytes(data), name):
            raise CorruptCheckpointError(name, "does not match its checksum") from None
        raise
    if manifest.name != name:
        raise CorruptCheckpointError(name, f"is the manifest of step {manifest.step}")
    return manifest


def _has_flipped_format(data: bytes, name: str) -> bool:
    """Return whether the checksum is right once one bit of the format's digit is flipped back."""
    for known, bit in product(range(1, FORMAT + 1), range(4)):
        flipped = b'"format": %d,' % (known ^ (1 << bit))
        mended = data.replace(flipped, b'"format": %d,' % known, 1)
        with suppress(UserError, CorruptCheckpointError):
            Manifest.decode(memoryview(mended), name)
            return True
    return False


def _file_names(manifest: Manifest) -> set[str]:
    return {file.file for file in manifest.files}


def _folder_of(name: str) -> str:
    return name.partition("/")[0]
