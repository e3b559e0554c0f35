"""Checks one arrival from its first byte to its last, by converting it into the cache.

So a file is either trained on whole or not at all, and whatever happens to it afterwards cannot
stop the run. The verdict depends only on the file's content.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from trainer.core import stalls
from trainer.core.errors import RunError, UserError
from trainer.data.config import DataSpec
from trainer.data.discovery import survey
from trainer.data.discovery.delta import DeltaTable
from trainer.data.discovery.finding import check_separators
from trainer.data.discovery.listing import Listed
from trainer.data.discovery.opening import format_of, inspect_part
from trainer.data.fingerprint import blocks_of, checksum_of
from trainer.data.following.source import Arrival
from trainer.data.jobs import Job, run_here
from trainer.data.sources.arrow_cache import Converted
from trainer.data.sources.conversion import convert_all
from trainer.data.sources.options import ReadOptions
from trainer.data.transforms.encoder import Encoder
from trainer.io.access import NoAccess
from trainer.io.object_file import opened
from trainer.io.paths import local_path
from trainer.io.version import Version

_PARQUET_MAGIC = b"PAR1"


@dataclass(frozen=True)
class Sound:
    """A file that can be trained on, with its samples. It may have none."""

    checksum: str
    parts: Sequence[Converted]

    @property
    def rows(self) -> int:
        return sum(part.rows for part in self.parts)


@dataclass(frozen=True)
class Bad:
    """A file whose content is at fault."""

    reason: str


@dataclass(frozen=True)
class Unfinished:
    """A file that its writer has yet to finish, or to rename."""

    reason: str


@dataclass(frozen=True)
class Unreachable:
    """A file that has gone or is changing, or whose storage has failed. Nothing is known of it."""

    reason: str
    has_changed: bool = False


Verdict = Sound | Bad | Unfinished | Unreachable


def listed(arrival: Arrival) -> Listed:
    """Return the arrival as the readers take a file."""
    if arrival.constants is None:
        return Listed(arrival.path, outright=False)
    table = DeltaTable("", (), {arrival.path: dict(arrival.constants)})
    return Listed(arrival.path, outright=False, table=table)


def unfinished(file: Listed, options: ReadOptions) -> Unfinished | None:
    """Return the verdict on a file with no format in its name, or on Parquet with no footer."""
    kind = format_of(file, options)
    if not kind:
        return Unfinished(f"{file.path}: its name does not tell its format. Set data.format.")
    if kind != "parquet":
        return None
    size = len(_PARQUET_MAGIC)
    with opened(file.path) as handle:
        head = handle.read(size)
        handle.seek(max(handle.size() - size, len(head)))
        if _PARQUET_MAGIC.startswith(head) and handle.read(size) != _PARQUET_MAGIC:
            return Unfinished(f"{file.path} has no Parquet footer.")
    return None


@dataclass(frozen=True)
class Checker:
    """Gives the verdict on arrivals, by what the run's first files have settled."""

    spec: DataSpec
    signed_labels: tuple[str, ...]  # as in `UserFile`
    signs_in_ids: dict[str, str]  # as in `DiscoveredData`
    cache: str

    def jobs(self, arrivals: Sequence[Arrival]) -> list[Job]:
        """Return a job for each arrival, whose result is its `Verdict`."""
        encoder = Encoder.of(self.spec).packing()
        return [partial(self._verdict, arrival, encoder) for arrival in arrivals]

    def _verdict(self, arrival: Arrival, encoder: Encoder, threaded: bool) -> Verdict:
        """Call a file bad only if it fails twice, though all its bytes can be read each time."""
        path = arrival.path
        try:
            version = Version.of(path)
            if version.bytes != arrival.bytes:
                return Unreachable(f"{path} has changed since it was listed.", has_changed=True)
            if verdict := unfinished(listed(arrival), self.spec.data.read_options):
                return verdict
            for _ in range(2):
                checksum = checksum_of(blocks_of(path, version))
                outcome = self._convert(arrival, encoder, threaded)
                # An object's download has checked its version already.
                if (local_path(path) or isinstance(outcome, Bad)) and not version.holds_for(path):
                    return Unreachable(f"{path} has changed while it was read.", has_changed=True)
                if not isinstance(outcome, Bad):
                    return Sound(checksum, outcome)
                fault = outcome
            return fault
        except (UserError, RunError) as error:
            return Unreachable(str(error))
        except OSError as error:
            return Unreachable(f"{path} cannot be converted into {self.cache}: {error}")
        finally:
            stalls.progressed()

    def _convert(self, arrival: Arrival, encoder: Encoder, threaded: bool) -> list[Converted] | Bad:
        def in_turn(jobs: Sequence[Job]) -> list[Any]:
            return [job(False) for job in jobs]

        try:
            file = inspect_part(listed(arrival), self.spec.data.read_options, encoder)
            if not file:
                return []
            file = replace(file, signed_labels=self.signed_labels)
            if signs := self.signs_in_ids:
                check = partial(check_separators, spec=self.spec, signs=signs)
                survey.check_each([file], encoder.reading_features(signs), check)
            converted = convert_all([file], encoder, self.cache, run_here if threaded else in_turn)
        except (NoAccess, RunError, OSError, MemoryError):
            raise
        except Exception as error:  # one that got out would end the run, and again at each resume
            text = str(error)
            if self.cache in text:
                raise RunError(text) from None
            return Bad(text if arrival.path in text else f"{arrival.path}: {error!r:.300}")
        return converted[file.path]
