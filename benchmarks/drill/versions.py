"""Loads every version that a run publishes, and checks it and the server's replies."""

import re
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from benchmarks.drill.checks import DrillError, Failure, Outcome
from benchmarks.drill.stream import Reply
from trainer.checkpoint.manifest import CorruptCheckpointError
from trainer.io.folder import Folder
from trainer.publishing.deltas import read_delta
from trainer.publishing.full_exports import FullExport
from trainer.publishing.index import Entry, Index
from trainer.serving.export import Export

KEPT_EXPORTS = 16
REPLY_TOLERANCE = 1e-6  # a request has fewer rows than the probe, which changes the last bits

_PUBLISHED = re.compile(r"Published step \d+ as version (\d+) \((\w+)")


class Audit:
    """Scores a probe with each full export, and after each delta that a server could apply."""

    def __init__(self, folder: Folder, probe: pa.Table, expected: Outcome | None) -> None:
        """`expected` has the reference's `scores`, unless this is the reference."""
        self.folder = folder
        self.index = Index()
        self.is_index_damaged = False  # by the drill, until the run has written it again
        self.scores: Outcome = dict(expected or {})  # by the step, as text
        self.checked: set[tuple[int, str]] = set()  # versions' numbers and kinds
        self._is_reference = expected is None
        self._probe = probe
        self._steps: dict[int, int] = {}  # by version
        self._exports: dict[tuple[str, int], Export] = {}  # by `Entry.key`

    def poll(self) -> None:
        """Check what is new. The drill paces the run, so no version goes before it is seen."""
        try:
            self.index = Index.read(self.folder)
        except CorruptCheckpointError as error:
            if self.is_index_damaged:
                return
            raise DrillError(Failure.UNREADABLE, f"published: {error}") from None
        self.is_index_damaged = False
        try:
            for entry in self.index.versions:
                self._load(entry)
        except CorruptCheckpointError as error:
            raise DrillError(Failure.UNREADABLE, f"published: {error}") from None

    def check_coverage(self, log: str) -> None:
        """Raise if the run's log names a version that could be served, and was not checked."""
        for number, kind in _PUBLISHED.findall(log):
            is_reachable = kind == "full" or int(number) - 1 in self._steps
            if is_reachable and (int(number), kind) not in self.checked:
                raise DrillError(Failure.UNPROVEN, f"version {number}'s {kind} was not checked")

    def check_replies(self, replies: Iterable[Reply]) -> None:
        """Raise unless each has the scores of its version's step, for the probe's first rows."""
        for version, scores in replies:
            if version not in self._steps:
                raise DrillError(Failure.WRONG, f"version {version} was served, but never listed")
            expected = self.scores[str(self._steps[version])][: len(scores)]
            if not np.allclose(scores, expected, rtol=0, atol=REPLY_TOLERANCE):
                raise DrillError(Failure.WRONG, f"a reply of version {version}")

    def _load(self, entry: Entry) -> None:
        before = self._exports.get((entry.chain, entry.number - 1))
        if entry.delta and before and (entry.number, "delta") not in self.checked:
            self._check(entry, "delta", read_delta(self.folder, entry).applied_to(before))
        if entry.full and (entry.number, "full") not in self.checked:
            full = FullExport(self.folder, entry)
            full.verify(float("inf"))
            self._check(entry, "full", full.open("cpu", next(iter(self._exports.values()), None)))

    def _check(self, entry: Entry, kind: str, export: Export) -> None:
        scores = export.predict(self._probe)["score"].to_numpy()
        if self._is_reference:
            self.scores.setdefault(str(entry.step), scores)
        if not np.array_equal(scores, self.scores.get(str(entry.step), ())):
            what = f"version {entry.number}'s {kind} is not the model of step {entry.step}"
            raise DrillError(Failure.WRONG, what)
        self.checked.add((entry.number, kind))
        self._steps[entry.number] = entry.step
        self._exports.setdefault(entry.key, export)
        if len(self._exports) > KEPT_EXPORTS:
            del self._exports[next(iter(self._exports))]
