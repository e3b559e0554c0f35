"""Records what a real run publishes, and plays it back, so that no training competes for cores."""

import os
import shutil
import subprocess
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from benchmarks.serving.process import wait_for
from trainer.io.folder import Folder
from trainer.publishing.index import INDEX, Index, Kind, folder_name

KINDS: tuple[Kind, ...] = ("full", "delta")


class Recording:
    """Each state that a publishing folder has been in, from its first servable one on."""

    def __init__(self, archive: Path, stage: Path) -> None:
        """The files are kept in `archive`, and played back into `stage`."""
        self._archive = archive
        self._stage = stage
        self._indexes: list[Index] = []
        self._played = 0

    def record(self, run: subprocess.Popen[bytes], published: Path, versions: int) -> None:
        """Follow a run's folder until it has gained so many more versions."""

        def has_enough() -> bool:
            index = Index.read(Folder(published))
            if index.newest and [index] != self._indexes[-1:]:
                _link(index, published, self._archive)
                self._indexes.append(index)
            return len({x.versions[-1].number for x in self._indexes}) > versions

        wait_for("the versions", run, has_enough)

    def play_next(self) -> None:
        """Publish the next version, and any full export that was added while it was the newest."""
        newest = self._indexes[self._played].versions[-1].number
        for index in self._indexes[self._played :]:
            if index.versions[-1].number == newest:
                _link(index, self._archive, self._stage)
                Folder(self._stage).write(INDEX, index.encode())
                self._played += 1

    @contextmanager
    def playing(self, every_seconds: float) -> Iterator[None]:
        ended = threading.Event()

        def play() -> None:
            while not ended.wait(every_seconds) and self._played < len(self._indexes):
                self.play_next()

        thread = threading.Thread(target=play)
        thread.start()
        try:
            yield
        finally:
            ended.set()
            thread.join()


def _link(index: Index, source: Path, target: Path) -> None:
    """Give `target` hard links to the files of all versions that it lacks."""
    for entry in index.versions:
        for name in (folder_name(kind, entry.number) for kind in KINDS if getattr(entry, kind)):
            if not (target / name).exists():
                shutil.copytree(source / name, target / name, copy_function=os.link)
