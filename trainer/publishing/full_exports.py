"""Verifies and opens a published full export, from a disk or an object store."""

import time
from collections import deque
from contextlib import ExitStack
from pathlib import Path

from trainer.checkpoint.manifest import MISSING, CorruptCheckpointError
from trainer.checkpoint.tensor_file import read_verified
from trainer.core.errors import UserError
from trainer.io.folder import Folder
from trainer.io.scratch import scratch_folder
from trainer.publishing.index import Entry, Full, folder_name, owner_of, read_listing
from trainer.serving.export import Export


class FullExport:
    """One version's export. Reading all of it may take minutes, so `verify` does so in turns.

    Tables are mapped into memory, so those of an object store are first copied to a temporary
    folder. Any method may raise `CorruptCheckpointError`.
    """

    def __init__(self, folder: Folder, entry: Entry) -> None:
        assert entry.full
        self.entry = entry
        self._folder = folder
        self._name = folder_name("full", entry.number)
        self._unverified = deque(read_listing(folder, entry.full, Full).files)
        self._copy: Path | None = None
        self._scratch = ExitStack()
        sizes = (folder / self._name).sizes()
        for file in self._unverified:
            # Only names that the listing has are used, so none can lead out of the folder.
            size = sizes.get(file.file.removeprefix(f"{self._name}/"))
            if size != file.bytes or owner_of(file.file) != ("full", entry.number):
                fault = MISSING if size is None else "has another size than it was written with"
                raise CorruptCheckpointError(file.file, fault)

    @property
    def is_verified(self) -> bool:
        return not self._unverified

    @property
    def can_open(self) -> bool:
        return self.is_verified or not self._folder.is_remote

    def verify(self, seconds: float) -> None:
        """Check files against their checksums, until all are done or so much time has passed."""
        deadline = time.monotonic() + seconds
        while self._unverified:
            data = read_verified(self._folder, self._unverified[0])
            if self._folder.is_remote:
                self._copy = self._copy or self._scratch.enter_context(scratch_folder())
                path = Path(self._copy, self._unverified[0].file)
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(data)
            self._unverified.popleft()
            if time.monotonic() >= deadline:
                return

    def open(self, device: str, like: Export | None) -> Export:
        try:
            path = Path(self._copy or self._folder.location, self._name)
            export = Export.open(path, device, like)
        except UserError:
            self.verify(float("inf"))  # damage is the likelier cause, and names its file
            raise
        self.close()
        return export

    def close(self) -> None:
        """Remove any copy. What is mapped stays readable, and goes with the `Export`."""
        self._scratch.close()
        self._copy = None
