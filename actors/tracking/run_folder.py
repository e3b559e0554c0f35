"""A run's folder, and the files in it."""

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
from actors.tracking.run_cache import RunCache
from trainer.config import Config
from trainer.core.errors import RunError, UserError
from trainer.data.config import SPLITS
from trainer.embeddings.plan import Plan
from trainer.io.folder import Folder, failure, reason
from trainer.io.lock import Lock, locked, remove_if_held
from trainer.io.metrics_log import MetricsLog, read_metrics, start_metrics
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
    WANDB_ID,
    WORKER_LOGS,
    probe_name,
)
from trainer.outputs.ownership import dump_config, is_own

LITTER_SECONDS = 5


def lasting(location: str) -> str:
    """Return the absolute form of a place for output. A job's working directory is temporary."""
    base = Path.home() / "shardline" if in_job() else Path.cwd()
    return absolute(location.removeprefix("file://"), base).rstrip("/")


def with_absolute_paths(config: Config) -> Config:
    """Fix where the run reads and writes, choosing a new folder if the config names none."""

    def fixed(folder: str | None) -> str | None:
        return folder and lasting(folder)

    folder = config.run.dir or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    files = {split: list(map(absolute, getattr(config.data, split))) for split in SPLITS}
    changes: dict[str, dict[str, Any]] = {
        "run": {"dir": fixed(folder), "init_from": fixed(config.run.init_from)},
        "data": {"cache_dir": fixed(config.data.cache_dir), **files},
        "storage": {"dir": fixed(config.storage.dir)},
    }
    sections = {name: getattr(config, name).model_copy(update=new) for name, new in changes.items()}
    return config.model_copy(update=sections)


@contextmanager
def probe_in(folder: Folder) -> Iterator[str]:
    """Yield the token of a new file, which only those who share the folder can read."""
    token = uuid.uuid4().hex
    folder.write(probe_name(token), token.encode())
    try:
        yield token
    finally:
        with suppress(OSError):  # it is litter at worst, and not worth a long wait
            replace(folder, patience=LITTER_SECONDS).remove(probe_name(token))


class RunFolder:
    """Writes a run's files. Whatever else has one of their names is moved aside, never replaced.

    It writes only while it is `locked`. What is written during training goes through `background`.
    """

    background: Background
    _lock: Lock

    def __init__(self, config: Config, warn: Callable[[str], None] = print) -> None:
        assert config.run.dir
        self._config = config
        self._warn = warn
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
                check_folder(
                    self.root, self._config, self._config.wandb.mode_in(os.environ) != "disabled"
                )
                if self.root.is_remote:  # on a disk, nothing is written to the lock
                    self._make_way(LOCK)
                self._lock = stack.enter_context(locked(self.root))
            except OSError as error:
                raise failure(f"run.dir: cannot write to {self.root}", error, UserError) from None
            timeout = self._config.cluster.timeout_seconds
            if self.root.is_remote:  # an outage is ridden out, however low that is set
                timeout += self.root.patience
            self.background = stack.enter_context(Background(self.root, timeout))
            stack.callback(self._close_metrics)
            yield

    def confirm_lock(self) -> None:
        self._lock.confirm()

    def write_manifest(self, name: str, data: bytes) -> None:
        self._lock.write(f"{CHECKPOINTS}/{name}", data)

    @contextmanager
    def probe(self) -> Iterator[str]:
        with ExitStack() as stack:
            with self._explained("write", probe_name("*")):
                token = stack.enter_context(probe_in(self.root))
            yield token

    def wandb_id(self) -> str:
        """Every attempt logs to the W&B run that the first began."""
        self._make_way(WANDB_ID)
        return self._read(WANDB_ID).strip() or self.new_wandb_id()

    def new_wandb_id(self) -> str:
        """Store the id that this attempt and later ones log to."""
        self._write(WANDB_ID, (new := uuid.uuid4().hex[:12]) + "\n")
        return new

    def write_config(self, config: Config) -> None:
        self._replace(CONFIG, dump_config(config.model_dump(mode="json")))

    def write_plan(self, plan: Plan) -> None:
        self._replace(PLAN, plan.to_json() + "\n")

    def write_trace(self, trace: dict[str, Any]) -> str:
        self.background.submit(partial(self._replace, TRACE, json.dumps(trace)))
        return self.root.path(TRACE)

    def write_worker_log(self, step: int, rank: int, text: str) -> str:
        name = f"{WORKER_LOGS}/step-{step}-worker-{rank}-{uuid.uuid4().hex[:8]}.log"

        def write() -> None:
            try:
                self._write(name, text)
            except RunError as error:  # which must neither hide the failure nor end the run
                self._warn(str(error))

        self.background.submit(write)
        return self.root.path(name)

    def rewind(self, keeps: Callable[[dict[str, Any]], bool]) -> None:
        """Take back the summary, and the lines of metrics for what will be done again."""
        self.finish_writing()
        kept = []
        with self._explained("read", METRICS):
            lines = str(read_metrics(self.root), "utf-8", "replace").splitlines()
        for line in lines:
            # A kill may have torn the last line, and damage may have spoilt any.
            with suppress(ValueError, LookupError, TypeError):
                if keeps(json.loads(line)):
                    kept.append(line + "\n")
        self._make_way(SUMMARY)
        with self._explained("remove", SUMMARY):
            remove_if_held(self.root, SUMMARY, self._lock.confirm)
        self._make_way(METRICS)
        with self._explained("write", METRICS):
            self._metrics = start_metrics(self.root, "".join(kept).encode(), self._lock)

    def append_metrics(self, line: dict[str, Any]) -> None:
        text = json.dumps(line, allow_nan=False).encode() + b"\n"
        self.background.submit(lambda: self._on_metrics(lambda log: log.append(text)))

    def flush_metrics(self) -> None:
        """This waits for the store, so it is for the background."""
        self._on_metrics(lambda log: log.flush())

    def finish_writing(self) -> None:
        """Wait until all is written, and `metrics.jsonl` is whole."""
        self._close_metrics()
        self.background.finish()

    def summary(self) -> dict[str, Any] | None:
        """Return that of the finished run. A damaged one counts as none, and is made again."""
        with self._explained("read", SUMMARY):
            return json.loads(self._read(SUMMARY)) if is_own(self.root, SUMMARY) else None

    def write_summary(self, summary: dict[str, Any]) -> None:
        self.finish_writing()
        self._replace(SUMMARY, json.dumps(summary, indent=2, allow_nan=False) + "\n")

    def make_way_for_generated(self) -> None:
        for name in generated_files(self._config):
            self._make_way(name)

    def remove_damaged_cache(self) -> None:
        """Have converted data that an earlier command left here made again, if it has changed."""
        if self._config.data.cache_dir:
            return
        with self._explained("check", CACHE):
            for name in self._own_cache.foreign():
                self._move_aside(f"{CACHE}/{name}")
            for name in self._own_cache.remove_damaged():
                self._warn(f"{self.cache}/{name} is damaged, so its data is converted again.")

    def record_cache_checksums(self) -> None:
        if not self._config.data.cache_dir:
            with self._explained("write", CACHE):
                self._own_cache.record_checksums()

    def remove_own_cache(self) -> None:
        """What `data.cache_dir` names is to be kept, even if that is this very folder."""
        if not self._config.data.cache_dir:
            with suppress(OSError):
                self._own_cache.remove()

    def _close_metrics(self) -> None:
        def close() -> None:
            self._on_metrics(lambda log: log.close())
            self._metrics = None

        self.background.submit(close)

    def _on_metrics(self, operation: Callable[[MetricsLog], None]) -> None:
        if self._metrics:
            with self._explained("write", METRICS):
                operation(self._metrics)

    def _replace(self, name: str, text: str) -> None:
        self._make_way(name)
        self._write(name, text)

    def _make_way(self, name: str) -> None:
        """A file that is not ours may be a damaged one of ours, so it must not stop the run."""
        with self._explained("move", name):
            if self.root.has(name) and not is_own(self.root, name):
                self._move_aside(name)

    def _move_aside(self, name: str) -> None:
        kept = f"{name}.{uuid.uuid4().hex[:8]}.kept"
        self.root.rename(name, kept)
        self._warn(f"{self.root.path(name)} is damaged or not this run's. It is now {kept}.")

    def _read(self, name: str) -> str:
        with self._explained("read", name):
            return str(self.root.read(name), "utf-8", "replace") if self.root.has(name) else ""

    def _write(self, name: str, text: str) -> None:
        with self._explained("write", name):
            self._lock.write(name, text.encode())

    @contextmanager
    def _explained(self, verb: str, name: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise RunError(
                f"run.dir: cannot {verb} {self.root.path(name)}: {reason(error)}. "
                "Saved checkpoints are unharmed."
            ) from None
