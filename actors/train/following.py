"""The driver's side of `data.follow`: the first files, the record, and the wait for each group."""

import math
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial

import xxhash

from actors.tracking.run_folder import RunFolder
from actors.tracking.terminal import Terminal
from actors.train.feed import Feed
from actors.train.worker_group import Workers
from trainer.checkpoint.catalog import Catalog
from trainer.checkpoint.manifest import Manifest
from trainer.config import Config
from trainer.core.errors import WorkerLostError
from trainer.data.discovery.finding import DiscoveredData
from trainer.data.discovery.listing import Listed, Lister
from trainer.data.following.checking import Checker
from trainer.data.following.first_files import from_first_files
from trainer.data.following.intake import Intake
from trainer.data.following.journal import START, Start, lost_record, read_start
from trainer.data.following.start import measure, splits_of
from trainer.data.following.tree import real_path
from trainer.data.loader.groups import Group
from trainer.data.splits import Splits
from trainer.io import run_files
from trainer.io.folder import Folder, failure

IDLE_POLL_SECONDS = 0.1  # how soon an idle driver sees a signal or a commit; new data wakes it
REPEAT_SECONDS = 600  # before the same warning is given again


class Following:
    """A followed run's training data. Each group of workers gets it anew from the record."""

    def __init__(
        self, config: Config, folder: RunFolder, terminal: Terminal, newest: Manifest | None
    ) -> None:
        """Read how the run has started, if it has. `newest` is its newest checkpoint."""
        self._config = config
        self._folder = folder
        self._terminal = terminal
        self._settings = xxhash.xxh3_64_hexdigest(_settings_of(config))
        self._warned_at: dict[str, float] = {}
        self._ignored = other_files(config)
        # Other runs may share `data.cache_dir`, and this one removes its files as it goes.
        own = xxhash.xxh3_64_hexdigest(str(folder.root).encode())
        self._cache = Folder(folder.cache) / f"following-{own}"
        with self._reporting_errors("read"):
            self._start = read_start(folder.root)
        if newest and not self._start:
            raise lost_record(f"{folder.root.path(run_files.FOLLOWING)} has no {START}")
        if self._start and not newest and self._start.settings != self._settings:
            terminal.say("The run has no checkpoint and other settings, so it starts afresh.")
            self._start = None

    @property
    def started_with(self) -> Config | None:
        """The config as the first files completed it, unless the run has yet to see them."""
        return Config.model_validate(self._start.config) if self._start else None

    def found(self, find: Callable[[list[Listed]], DiscoveredData]) -> DiscoveredData:
        """Return what `find` makes of the first files, which a new run waits for, without them."""
        if start := self._start:
            self._signed_labels = start.signed_labels
            self._found = replace(find([]), signs_in_ids=start.signs_in_ids)
            return self._found
        found = from_first_files(self._config.data_spec, self._ignored, find, self._terminal.say)
        self._signed_labels = found.files["train"][0].signed_labels
        self._found = replace(found, files=found.files | {"train": []})
        return self._found

    @contextmanager
    def feeding(self, workers: Workers, step: int, catalog: Catalog) -> Iterator[None]:
        """Take files for these workers during the block, from the `step` that they start at."""
        self._journal = journal = self._folder.journal()
        if not self._start:
            with self._reporting_errors("write to"):
                journal.clear()
        self._workers = workers
        self._first: Group | None = None  # of a new run, until the workers have opened it
        self._group: Group | None = None  # that they have open
        found = self._found
        checker = Checker(found.spec, self._signed_labels, found.signs_in_ids, str(self._cache))
        intake = partial(
            Intake, checker, journal, step, self._ignored, workers.run_aside, self._warn
        )
        self._feed = Feed(intake, catalog, self._config, self._warn)
        with closing(journal), self._feed:
            yield

    def splits(self) -> Splits:
        """Return the splits. A new run measures its first group for them, and records that."""
        found = self._found
        run = self._workers.run_jobs
        if not self._start:
            self._workers.wait_until(self._has_group)
            self._first = self._feed.take()
            assert self._first
            start = Start(
                settings=self._settings,
                config=self._config.with_data_spec(found.spec).model_dump(mode="json"),
                signed_labels=self._signed_labels,
                signs_in_ids=found.signs_in_ids,
                measures=measure(found, self._first.dataset, run),
            )
            with self._reporting_errors("write to"):
                self._journal.write_start(start)
            self._start = start
        return splits_of(found, self._start.measures, self._folder.cache, self._terminal.say, run)

    def last_step(
        self, step: int, on_idle: Callable[[], None], wakes: Callable[[], bool]
    ) -> int | None:
        """Return the step up to which the workers have data, having waited for some if need be.

        `on_idle` is polled once the data has run out. Return None as soon as `wakes` is true.
        """
        if self._group and step < self._group.last_step:
            return self._group.last_step

        def stops_waiting() -> bool:
            if self._has_group() or wakes():
                return True
            if self._feed.has_run_out:
                on_idle()
            return False

        group, self._first = self._first, None
        if not group:
            self._workers.wait_until(stops_waiting)
            group = self._feed.take()
        if not group:
            return None
        self._workers.open_group(group)
        self._group = group
        return group.last_step

    def figures(self, step: int) -> dict[str, float]:
        """Return the metrics of how far the run, at this step, is behind its data."""
        status = self._feed.status
        if not status:
            return {}
        now = time.time()
        group = self._group
        untrained = [
            status.oldest_untaken,
            group.oldest if group and step < group.last_step else None,
        ]
        ages = {
            "lag_seconds": min(filter(None, untrained), default=now),
            "newest_file_age_seconds": status.newest,
            "needed_file_age_seconds": status.oldest_needed,
        }
        return {key: max(now - x, 0) for key, x in ages.items() if x is not None} | status.counts

    def remove_cache(self) -> None:
        """Remove what is left of the converted files, once the run has reached its last step."""
        with self._reporting_errors("write to"):
            for name in self._cache.names():
                self._cache.remove(name)
            self._cache.remove_if_empty()
            if not self._config.data.cache_dir:
                self._cache.parent.remove_if_empty()

    def _has_group(self) -> bool:
        try:
            return self._feed.wait(IDLE_POLL_SECONDS)
        except WorkerLostError:
            self._workers.check_alive()  # which can tell why
            raise

    def _warn(self, text: str) -> None:
        now = time.monotonic()
        if now - self._warned_at.get(text, -math.inf) > REPEAT_SECONDS:
            recent = {x: at for x, at in self._warned_at.items() if now - at <= REPEAT_SECONDS}
            self._warned_at = recent | {text: now}
            self._terminal.warn(text)

    @contextmanager
    def _reporting_errors(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise failure(f"run.dir: cannot {verb} {self._folder.root}", error) from None


def _settings_of(config: Config) -> bytes:
    """Return all that decides which rows a group has, and what is measured on the first."""
    included = {
        "run": {"init_from"},
        "data": set(type(config.data).model_fields) - {"follow", "valid", "test", "cache_dir"},
        "train": {"batch_size"},
        "tables": {"__all__": {"rows", "ids"}},
        "features": True,
        "tasks": True,
    }
    return config.model_dump_json(include=included).encode()  # type: ignore[arg-type]


def other_files(config: Config) -> set[str]:
    """Return what may lie among the training files, and is none: other inputs, and the outputs."""
    lister = Lister(lambda _: None)
    named = {f"data.{split}": getattr(config.data, split) for split in ("valid", "test")}
    named |= {f"tasks.{label}.items": task.items for label, task in config.tasks.items()}
    paths = [file.path for key, entries in named.items() for file in lister.files(entries, key)]
    paths += filter(None, [config.run.dir, config.data.cache_dir, config.publish.dir])
    return set(map(real_path, paths))
