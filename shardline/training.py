"""`train` and `Run`: a training run from Python, which a process of its own drives."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, cast

import pyarrow as pa
import pyarrow.parquet as pq

from shardline import driver_process
from shardline.display import Display
from shardline.loading import load
from shardline.packages import check_not_hidden
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.config import SPLITS
from trainer.data.fingerprint import checksum_of
from trainer.data.transforms.encoder import Encoder
from trainer.inference.inputs.frames import whole_table
from trainer.io.folder import Folder, failure
from trainer.io.metrics_log import read_metrics

if TYPE_CHECKING:
    from shardline.model import Model


@dataclass(frozen=True)
class Run:
    """A finished run, as `train` returns it. It can stand wherever its folder's path can."""

    dir: str
    """The run's folder: an absolute path, or a URI."""
    summary: dict[str, Any] = field(hash=False)
    """What its `summary.json` holds."""

    def __fspath__(self) -> str:
        return self.dir

    def load(self, **options: Any) -> "Model":
        """Load the run's model. The options are those of `shardline.load`."""
        return cast("Model", load(self.dir, **options))

    def metrics(self) -> list[dict[str, Any]]:
        """Return the lines of its `metrics.jsonl`."""
        try:
            return list(map(json.loads, bytes(read_metrics(Folder(self.dir))).splitlines()))
        except OSError as error:
            raise failure(f"Cannot read {self.dir}", error) from None


def train(
    config: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Mapping[str, Any] | None = None,
    *,
    on_metrics: Callable[[dict[str, Any]], object] | None = None,
    quiet: bool = False,
) -> Run:
    """Train or resume as `shardline train` does, and return the finished run.

    `config` is a YAML file, a recipe's name or a dict, and `overrides` maps dotted keys to values.
    In either, `data.train`, `data.valid`, `data.test` and a retrieval task's `items` may be
    DataFrames or Arrow tables.

    `on_metrics` is called on this thread with each line of `metrics.jsonl`. If it raises, or on
    Ctrl-C, the run saves and stops, and the exception goes on. `quiet` prints only warnings.

    A mistake raises `UserError`, and a run that fails `RunError`.
    """
    # Only training needs these two, so a user's own launch.py does not stand in the way of `load`.
    check_not_hidden("launch")
    check_not_hidden("actors")
    from shardline.settings import checked_config

    checked, tables = checked_config(config, {} if overrides is None else overrides)
    display = Display(quiet)

    def on_event(kind: str, content: Any) -> None:
        if kind == "say":
            display.say(content)
        elif kind == "warn":
            display.warn(content)
        elif kind == "progress":
            display.progress(**content)
        elif on_metrics:
            on_metrics(content)

    with driver_process.borrowed(checked.cluster) as driver:
        tree = checked.model_dump(mode="json")
        folders = driver.request("locate", on_event, config=tree)
        tree["run"]["dir"] = folders["dir"]
        with _as_files(tables, checked, Folder(folders["cache"])) as files:
            if checked.retrieval:
                tree["tasks"][checked.retrieval.label]["items"] = files.pop("items")
            tree["data"] |= files
            try:
                variables = driver_process.wandb_variables()
                summary = driver.request("train", on_event, config=tree, wandb=variables)
            finally:
                display.end_bar()
    return Run(folders["dir"], summary)


@contextmanager
def _as_files(
    tables: dict[str, Any], config: Config, cache: Folder
) -> Iterator[dict[str, list[str]]]:
    """Write the tables to the run's cache, which all workers see, and yield each split's files.

    A retrieval task's `items` count as one more split. Like converted data, the files outlast a run
    that is stopped or fails, so that it can be resumed.
    """
    written: list[str] = []
    entries = {split: getattr(config.data, split) for split in SPLITS}
    keys = {split: f"data.{split}" for split in SPLITS}
    encoders = dict.fromkeys(SPLITS, Encoder.of(config.data_spec))
    if retrieval := config.retrieval:
        entries["items"] = retrieval.task.items
        keys["items"] = f"tasks.{retrieval.label}.items"
        encoders["items"] = encoders["train"].only_inputs().reading(config.data_spec.item_columns)

    def file_for(split: str, entry: str) -> str:
        if entry not in tables:
            return entry
        parquet = _as_parquet(tables[entry], encoders[split], config, keys[split])
        name = f"{split}-{checksum_of([parquet])}.parquet"
        try:
            if not cache.has(name):
                cache.write(name, memoryview(parquet))
                written.append(name)
        except OSError as error:
            raise failure(f"{keys[split]}: cannot write to {cache}", error, UserError) from None
        names.append(name)
        return cache.path(name)

    def remove(removed: list[str]) -> None:
        if removed and not config.data.cache_dir:
            with suppress(OSError):
                for name in removed:
                    cache.remove(name)
                cache.remove_if_empty()
                cache.parent.remove_if_empty()

    names: list[str] = []
    try:
        yield {split: [file_for(split, entry) for entry in entries[split]] for split in entries}
    except UserError:
        remove(written)  # the others are those of an earlier attempt, or of one that is running
        raise
    remove(names)


def _as_parquet(data: Any, encoder: Encoder, config: Config, key: str) -> pa.Buffer:
    file = pa.BufferOutputStream()
    try:
        pq.write_table(whole_table(data, encoder, config.data.optional), file)
    except (UserError, TypeError, pa.ArrowException) as error:
        raise UserError(f"{key}: {error}") from None
    return file.getvalue()
