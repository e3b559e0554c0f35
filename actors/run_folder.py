"""A run's folder, and the files in it."""

import json
import time
import uuid
from pathlib import Path
from typing import Any

import yaml

from actors.cluster import in_job
from trainer.checkpoint.commit import committed
from trainer.config import Config
from trainer.data.config import SPLITS
from trainer.data.files import absolute
from trainer.embeddings.plan import Plan
from trainer.errors import RunError, UserError


def with_absolute_paths(config: Config) -> Config:
    """Fix where the run reads and writes, choosing a new folder if the config names none."""
    # A job's working directory is temporary.
    base = Path.home() / "shardline" if in_job() else Path.cwd()
    folder = config.run.dir or f"runs/{time.strftime('%Y%m%d-%H%M%S')}-{uuid.uuid4().hex[:4]}"
    data: dict[str, Any] = {s: list(map(absolute, getattr(config.data, s))) for s in SPLITS}
    if config.data.cache_dir:
        data["cache_dir"] = absolute(config.data.cache_dir, base)
    run = config.run.model_copy(update={"dir": absolute(folder, base)})
    changes = {"run": run, "data": config.data.model_copy(update=data)}
    if rows := config.storage.dir:
        changes["storage"] = config.storage.model_copy(update={"dir": absolute(rows, base)})
    return config.model_copy(update=changes)


class RunFolder:
    def __init__(self, config: Config) -> None:
        assert config.run.dir
        self.path = Path(config.run.dir)
        self.config = self.path / "config.yaml"
        self.metrics = self.path / "metrics.jsonl"
        self.checkpoints = self.path / "checkpoints"
        self.generated = self.path / "generated"
        self.own_cache = self.path / "cache"
        self.cache = Path(config.data.cache_dir or self.own_cache)
        self.storage = Path(config.storage.dir or self.path)
        if committed(self.checkpoints):
            raise UserError(
                f"run.dir: {self.path} already holds a trained model. Choose another folder."
            )

    def create(self) -> None:
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            self.metrics.write_text("")
        except OSError as error:
            raise UserError(f"run.dir: cannot write to {self.path}: {error.strerror}.") from None

    def write_config(self, config: Config) -> None:
        text = yaml.safe_dump(config.model_dump(mode="json"), sort_keys=False, allow_unicode=True)
        _write(self.config, text)

    def write_plan(self, plan: Plan) -> None:
        _write(self.path / "plan.json", plan.to_json() + "\n")

    def append_metrics(self, line: dict[str, Any]) -> None:
        _write(self.metrics, json.dumps(line, allow_nan=False) + "\n", "a")

    def write_summary(self, summary: dict[str, Any]) -> None:
        partial = self.path / "summary.json.partial"
        _write(partial, json.dumps(summary, indent=2, allow_nan=False) + "\n")
        partial.replace(self.path / "summary.json")


def _write(path: Path, text: str, mode: str = "w") -> None:
    try:
        with path.open(mode, encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise RunError(
            f"run.dir: cannot write {path}: {error.strerror}. Saved checkpoints are unharmed."
        ) from None
