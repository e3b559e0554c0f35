"""The driver's access to a run's folder: its lock, config, plan, metrics, summary and logs.

The folder may be on a disk or in an object store. `trainer.io.run_files` has the files' names. The
contents of `checkpoints/` are the business of `trainer.checkpoint`.
"""

import json
import os
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from actors.cluster.connection import in_job
from actors.tracking.background import Background
from actors.tracking.collisions import check_folder, generated_files
from actors.tracking.run_cache import RunCache, remove_abandoned
from trainer.config import Config
from trainer.core.errors import RunError, UserError
from trainer.data.discovery.listing import natural_key
from trainer.data.following.journal import Journal
from trainer.embeddings.plan import Plan
from trainer.io.folder import Folder, failure, reason
from trainer.io.lock import Lock, locked, remove_if_held
from trainer.io.metrics_log import MetricsLog, read_metrics, start_metrics, thinned
from trainer.io.paths import absolute
from trainer.io.run_files import (
    CACHE,
    CHECKPOINTS,
    CONFIG,
    GENERATED,
    LOCK,
    METRICS,
    PLAN,
    SUMMARY,
    TRACE,
    UNFINISHED,
    UNFINISHED_IN,
    WANDB_ID,
    WORKER_LOG,
    WORKER_LOGS,
    probe_name,
)
from trainer.outputs.ownership import dump_config, is_own

CLEANUP_SECONDS = 5
# A run that never ends keeps no more than these.
MAX_FOLLOWED_METRICS_BYTES = 2**25
MAX_FOLLOWED_WORKER_LOGS = 100

OnMetrics = Callable[[dict[str, Any]], None]  # is told of each line of the metrics


def lasting(location: str) -> str:
    """Make an output location absolute.

    A Ray job's working directory is temporary, so there it is taken relative to `~/shardline`.
    """
    base = Path.home() / "shardline" if in_job() else Path.cwd()
    return absolute(location.removeprefix("file://"), base).rstrip("/")


def with_absolute_paths(config: Config) -> Config:
    """Make every path in the config absolute, and name a new run folder if it has none."""

    def resolved(folder: str | None) -> str | None:
        return folder and lasting(folder)

    folder = config.run.dir or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    changes: dict[str, dict[str, Any]] = {
        "run": {"dir": resolved(folder), "init_from": resolved(config.run.init_from)},
        "data": {"cache_dir": resolved(config.data.cache_dir)},
        "storage": {"dir": resolved(config.storage.dir)},
        "publish": {"dir": resolved(config.publish.dir)},
    }
    sections = {name: getattr(config, name).model_copy(update=new) for name, new in changes.items()}
    return config.model_copy(update=sections).with_inputs(absolute)


@contextmanager
def probe_in(folder: Folder) -> Iterator[str]:
    """Write a probe file, and yield its token. A node that can read it shares the folder."""
    token = uuid.uuid4().hex
    folder.write(probe_name(token), token.encode())
    try:
        yield token
    finally:
        with suppress(OSError):  # a leftover probe is harmless, and not worth a long wait
            replace(folder, patience=CLEANUP_SECONDS).remove(probe_name(token))


class RunFolder:
    """Writes a run's files. A foreign file with one of their names is moved aside, not replaced.

    It writes only inside `locked`. Writes during training go through `background`, so that they do
    not hold up the driver.
    """

    # Both are set by `locked`.
    background: Background
    _lock: Lock

    def __init__(
        self,
        config: Config,
        warn: Callable[[str], None] = print,
        on_metrics: OnMetrics | None = None,
    ) -> None:
        assert config.run.dir
        self._config = config
        self._warn = warn
        self._on_metrics = on_metrics
        self.root = Folder(config.run.dir)
        self.checkpoints = self.root / CHECKPOINTS
        self.generated = self.root.path(GENERATED)
        self.cache = config.data.cache_dir or self.root.path(CACHE)
        self._own_cache = RunCache(self.root / CACHE)
        self._metrics: MetricsLog | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Take the folder for this run, or refuse it before anything in it has changed."""
        with ExitStack() as stack:
            try:
                uses_wandb = self._config.wandb.mode_in(os.environ) != "disabled"
                check_folder(self.root, self._config, uses_wandb)
                if self.root.is_remote:  # on a disk, locking leaves the file's contents alone
                    self._move_aside_if_foreign(LOCK)
                self._lock = stack.enter_context(locked(self.root))
                self._remove_unfinished()
            except OSError as error:
                raise failure(f"run.dir: cannot write to {self.root}", error, UserError) from None
            timeout = self._config.cluster.timeout_seconds
            if self.root.is_remote:  # wait out an outage, however low the timeout is set
                timeout += self.root.patience
            self.background = stack.enter_context(Background(self.root, timeout))
            stack.callback(self._close_metrics)
            yield

    def confirm_lock(self) -> None:
        """Raise if the folder has been removed, or taken over by another run."""
        self._lock.confirm()

    def write_manifest(self, name: str, data: bytes) -> None:
        self._lock.write(f"{CHECKPOINTS}/{name}", data)

    def journal(self) -> Journal:
        """Open the record of the files that a followed run takes."""
        return Journal(self.root, self._lock)

    @contextmanager
    def probe(self) -> Iterator[str]:
        """Yield the token of a probe file, by which workers check that they share the folder."""
        with ExitStack() as stack:
            with self._reporting_errors("write", probe_name("*")):
                token = stack.enter_context(probe_in(self.root))
            yield token

    def wandb_id(self) -> str:
        """Return the id of the W&B run. A resumed run logs to the one that it began with."""
        self._move_aside_if_foreign(WANDB_ID)
        return self._read(WANDB_ID).strip() or self.new_wandb_id()

    def new_wandb_id(self) -> str:
        """Store and return a new id, for this command and for later resumes."""
        run_id = uuid.uuid4().hex[:12]
        self._write(WANDB_ID, run_id + "\n")
        return run_id

    def write_config(self, config: Config) -> None:
        self._replace(CONFIG, dump_config(config.model_dump(mode="json")))

    def write_plan(self, plan: Plan) -> None:
        self._replace(PLAN, plan.to_json() + "\n")

    def write_trace(self, trace: dict[str, Any]) -> str:
        """Write the trace in the background, and return its path."""
        self.background.submit(partial(self._replace, TRACE, json.dumps(trace)))
        return self.root.path(TRACE)

    def write_worker_log(self, step: int, rank: int, text: str) -> str:
        """Write a failed worker's log in the background, and return its path."""
        name = f"{WORKER_LOGS}/step-{step}-worker-{rank}-{uuid.uuid4().hex[:8]}.log"

        def write() -> None:
            try:
                if self._config.data.follow:
                    self._remove_old_worker_logs()
                self._write(name, text)
            except RunError as error:  # this must not hide the worker's failure, or end the run
                self._warn(str(error))

        self.background.submit(write)
        return self.root.path(name)

    def rewind(self, keep: Callable[[dict[str, Any]], bool]) -> None:
        """Prepare to train on: remove the summary, and the metrics lines that `keep` rejects."""
        self.finish_writing()
        kept = []
        with self._reporting_errors("read", METRICS):
            lines = str(read_metrics(self.root), "utf-8", "replace").splitlines()
        for line in lines:
            # A kill may have torn the last line, and damage may have spoilt any.
            with suppress(ValueError, LookupError, TypeError):
                if keep(json.loads(line)):
                    kept.append(line + "\n")
        self._move_aside_if_foreign(SUMMARY)
        with self._reporting_errors("remove", SUMMARY):
            remove_if_held(self.root, SUMMARY, self._lock.confirm)
        self._move_aside_if_foreign(METRICS)
        with self._reporting_errors("write", METRICS):
            self._start_metrics("".join(kept).encode())

    def append_metrics(self, line: dict[str, Any]) -> None:
        text = json.dumps(line, allow_nan=False).encode() + b"\n"
        self.background.submit(lambda: self._with_metrics_log(partial(self._append, text)))
        if self._on_metrics:
            self._on_metrics(line)

    def flush_metrics(self) -> None:
        """Upload the metrics so far. This blocks, so call it only through `background`."""
        self._with_metrics_log(lambda log: log.flush())

    def finish_writing(self) -> None:
        """Wait until all is written, and `metrics.jsonl` is whole."""
        self._close_metrics()
        self.background.finish()

    def summary(self) -> dict[str, Any] | None:
        """Return the finished run's summary, or None if it is missing or damaged."""
        with self._reporting_errors("read", SUMMARY):
            return json.loads(self._read(SUMMARY)) if is_own(self.root, SUMMARY) else None

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.finish_writing()
        self._replace(SUMMARY, json.dumps(summary, indent=2, allow_nan=False) + "\n")

    def move_foreign_generated_aside(self) -> None:
        for name in generated_files(self._config):
            self._move_aside_if_foreign(name)

    def remove_damaged_cache(self) -> None:
        """Remove converted data that has changed since it was written, to be converted again."""
        if self._config.data.cache_dir:
            remove_abandoned(self.cache)
            return
        with self._reporting_errors("check", CACHE):
            for name in self._own_cache.foreign():
                self._move_aside(f"{CACHE}/{name}")
            for name in self._own_cache.remove_damaged():
                self._warn(f"{self.cache}/{name} is damaged, so its data is converted again.")

    def record_cache_checksums(self) -> None:
        if not self._config.data.cache_dir:
            with self._reporting_errors("write", CACHE):
                self._own_cache.record_checksums()

    def remove_own_cache(self) -> None:
        """Remove the converted data, unless `data.cache_dir` is set, even to this same folder."""
        if not self._config.data.cache_dir:
            with suppress(OSError):
                self._own_cache.remove()

    def _remove_unfinished(self) -> None:
        """Remove the files that a killed driver was writing."""
        inner = (f"{sub}/{name}" for sub in UNFINISHED_IN for name in (self.root / sub).names())
        for name in filter(UNFINISHED.fullmatch, [*self.root.names(), *inner]):
            self.root.remove(name)

    def _remove_old_worker_logs(self) -> None:
        """Make room for one more."""
        folder = self.root / WORKER_LOGS
        with self._reporting_errors("remove", WORKER_LOGS):
            names = sorted(filter(WORKER_LOG.fullmatch, folder.names()), key=natural_key)
            for name in names[: 1 - MAX_FOLLOWED_WORKER_LOGS]:
                folder.remove(name)

    def _start_metrics(self, text: bytes) -> None:
        self._metrics = start_metrics(self.root, text, self._lock)
        self._metrics_bytes = len(text)

    def _append(self, text: bytes, log: MetricsLog) -> None:
        log.append(text)
        self._metrics_bytes += len(text)
        if self._config.data.follow and self._metrics_bytes > MAX_FOLLOWED_METRICS_BYTES:
            log.close()
            self._start_metrics(thinned(read_metrics(self.root), MAX_FOLLOWED_METRICS_BYTES // 2))

    def _close_metrics(self) -> None:
        def close() -> None:
            self._with_metrics_log(lambda log: log.close())
            self._metrics = None

        self.background.submit(close)

    def _with_metrics_log(self, operation: Callable[[MetricsLog], None]) -> None:
        if self._metrics:
            with self._reporting_errors("write", METRICS):
                operation(self._metrics)

    def _replace(self, name: str, text: str) -> None:
        self._move_aside_if_foreign(name)
        self._write(name, text)

    def _move_aside_if_foreign(self, name: str) -> None:
        """Move an unrecognized file aside. It may be a damaged file of the run, so don't refuse."""
        with self._reporting_errors("move", name):
            if self.root.has(name) and not is_own(self.root, name):
                self._move_aside(name)

    def _move_aside(self, name: str) -> None:
        kept = f"{name}.{uuid.uuid4().hex[:8]}.kept"
        self.root.rename(name, kept)
        self._warn(f"{self.root.path(name)} is damaged or not this run's. It is now {kept}.")

    def _read(self, name: str) -> str:
        with self._reporting_errors("read", name):
            return str(self.root.read(name), "utf-8", "replace") if self.root.has(name) else ""

    def _write(self, name: str, text: str) -> None:
        with self._reporting_errors("write", name):
            self._lock.write(name, text.encode())

    @contextmanager
    def _reporting_errors(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"run.dir: cannot {verb} {self.root.path(name)}: {reason(error)}. "
                "Saved checkpoints are unharmed."
            ) from None
