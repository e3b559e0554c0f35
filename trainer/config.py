"""The whole config of a run. Importing it loads neither torch nor Ray."""

import math
import re
from collections.abc import Mapping
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from trainer.core.errors import UserError, suggest
from trainer.core.optimizer_config import OptimizerConfig
from trainer.core.schema import (
    MAX_FORWARD_WIDTH,
    MAX_SEQUENCE_LENGTH,
    FeatureConfig,
    Schema,
    TableConfig,
)
from trainer.core.section import (
    Count,
    CountOrZero,
    Positive,
    Section,
    Text,
    switched,
    without_nulls,
)
from trainer.data.config import SPLITS, DataConfig, DataSpec
from trainer.embeddings.config import EmbeddingSpec, StorageConfig
from trainer.models.config import AttentionConfig, DcnV2Config, ModelConfig, ModelSpec

DEFAULT_MINUTES = 30  # between checkpoints


class RunConfig(Section):
    dir: Text | None = None
    """The [run folder](formats.md#the-run-folder): a path or an `s3://` URI. If unset, a new one
    under `runs/`. If it holds a checkpoint, the run [resumes](../guides/resuming.md)."""
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Fixes the initial weights, the shuffle and generated data."""
    init_from: Text | None = None
    """A run or checkpoint to [start from](../guides/resuming.md#warm-starts). A relative path is
    taken as for `dir`."""


class SemiSyncConfig(Section):
    warmup_steps: CountOrZero = 0
    """Train as `sync` up to this step. Refused under the other schedules."""
    delay_dense: bool = False
    """The dense weights [miss an update](../internals/pipeline.md#semi_sync) too."""


class EarlyStoppingConfig(Section):
    patience: Count = 3
    """Validations without a better one."""


class ProfileConfig(Section):
    after_steps: CountOrZero = 20
    """Since the start or the resume. A shorter run has its last steps traced."""
    steps: Annotated[Count, Field(le=1000)] = 20
    """How many are traced."""


class TrainConfig(Section):
    batch_size: Annotated[Count, Field(le=2**24)] = 512
    """Over all workers. It need not divide by their number."""
    epochs: Count = 1
    """Passes over the data."""
    max_steps: Count | None = None
    """Stops early."""
    pipeline: Literal["serial", "sync", "semi_sync"] = "sync"
    """The [schedule](../internals/pipeline.md#schedules). `serial` has no overlap, and `semi_sync`
    trains on embeddings that are one update old."""
    semi_sync: SemiSyncConfig = SemiSyncConfig()
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    """The dense model's. `auto` is `bf16` on a GPU and `fp32` on CPU. Its weights are always
    fp32."""
    exchange: Literal["exact", "bf16"] = "exact"
    """The [type](../guides/training.md#narrow-types) of the embeddings and gradients that workers
    exchange."""
    compile: bool = True
    """On a GPU, compile the dense model and replay it as a CUDA graph."""
    log_every_steps: Count = 50
    """Between two reports of [metrics](metrics.md)."""
    eval_every_steps: Count | None = None
    """Validate this often, as well as after each epoch."""
    early_stopping: Annotated[EarlyStoppingConfig | None, BeforeValidator(switched)] = None
    """`true`, or any key below it, [stops](../guides/training.md#early-stopping) a run that no
    longer improves."""
    profile: Annotated[ProfileConfig | None, BeforeValidator(switched)] = None
    """`true`, or any key below it, writes a [trace](../guides/monitoring.md#the-trace)."""

    def last_step(self, epoch_steps: int) -> int:
        return min(steps := self.epochs * epoch_steps, self.max_steps or steps)

    def profiled(self, done: int, epoch_steps: int) -> range:
        """Return the steps to trace, given those that are done. A short run has its last traced."""
        if not self.profile:
            return range(0)
        end = min(done + self.profile.after_steps + self.profile.steps, self.last_step(epoch_steps))
        return range(max(end - self.profile.steps, done) + 1, end + 1)

    def uses_bf16(self, on_gpu: bool) -> bool:
        return self.precision == "bf16" or (self.precision == "auto" and on_gpu)


class ClusterConfig(Section):
    address: Text | None = None
    """A Ray head's `HOST:PORT`. If unset, `RAY_ADDRESS`, or else an embedded cluster. `local`
    embeds one whatever `RAY_ADDRESS` says."""
    workers: Count | None = None
    """If unset, one for each GPU, or one on CPU."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes the [GPUs that work](commands.md#gpus), if the cluster has any or its autoscaler
    can add them."""
    gpus_per_worker: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    """A fraction lets workers share a GPU, for testing."""
    wait_seconds: Positive = 20.0
    """How long to wait for a busy cluster. While an autoscaler starts its first machines, a run
    waits up to 30 minutes, or this if it is longer."""
    timeout_seconds: Positive = 600.0
    """How long a worker may wait for the others or make no progress, and a restart wait for
    `min_workers`. With S3, keep it well above the 300 s for which an outage is waited out."""
    heartbeat_seconds: Positive = 60.0
    """How long a worker may not answer before it counts as lost."""
    min_workers: Count | None = None
    """The fewest to train with, if `workers` cannot be had in `wait_seconds`. If unset, all at the
    start, and 1 after a failure."""
    max_restarts: CountOrZero = 3
    """How often to [replace lost workers](../guides/resuming.md#when-something-fails) with no new
    checkpoint in between."""

    @model_validator(mode="after")
    def _check_counts(self) -> Self:
        if self.workers and (self.min_workers or 1) > self.workers:
            raise ValueError("cluster.min_workers: it may be at most cluster.workers. Lower it.")
        return self


class CheckpointConfig(Section):
    every_steps: Count | None = None
    """Save at each multiple of this step."""
    every_minutes: Positive | None = None
    """Counted from the last save. With neither key, it is 30."""
    keep: Count = 2
    """Older [checkpoints](../guides/resuming.md#checkpoints) are removed, except for a
    [fallback](../guides/resuming.md#the-fallback). With 1, there is none."""
    best: Literal["auc", "gauc", "logloss", "none"] = "auc"
    """Also keep the checkpoint with the best such figure in validation."""
    max_deltas: CountOrZero = 16
    """The longest chain of [deltas](formats.md#deltas). 0 makes every save a full one."""
    buffer_gb: Positive | None = None
    """Each node's memory for snapshots that wait to be written. If unset, 10% of a GPU node's RAM
    and 2% on CPU. It is cut to 40% of the RAM, and to about two full saves."""

    @property
    def every_seconds(self) -> float:
        return 60 * (self.every_minutes or (math.inf if self.every_steps else DEFAULT_MINUTES))


class WandbConfig(Section):
    project: Text = "shardline"
    """The run's project in [W&B](../guides/monitoring.md#wb)."""
    entity: Text | None = None
    """If unset, your default one."""
    name: Text | None = None
    """If unset, W&B makes one up."""
    mode: Literal["online", "offline", "disabled"] | None = None
    """If unset, `WANDB_MODE`, or else `online`. Without a key, `online` runs offline and says
    so."""

    def mode_in(self, environment: Mapping[str, str]) -> str:
        return self.mode or environment.get("WANDB_MODE") or "online"

    def check(self, environment: Mapping[str, str]) -> None:
        """Refuse the names that W&B would, here and in the variables that its client reads.

        It is no validator, as a checkpoint that was saved with such a name must still open.
        """
        if self.mode_in(environment) == "disabled":
            return
        modes = ["online", "offline", "disabled"]
        if (mode := environment.get("WANDB_MODE")) and mode not in (*modes, "dryrun"):
            raise UserError(f"WANDB_MODE: {mode!r:.60} is not a choice. {suggest(mode, modes)}")
        _check_wandb_name("wandb.project", self.project)
        _check_wandb_name("wandb.entity", self.entity or "")
        for variable in ("WANDB_PROJECT", "WANDB_ENTITY"):
            _check_wandb_name(variable, environment.get(variable, ""))
        tags = environment["WANDB_TAGS"].split(",") if "WANDB_TAGS" in environment else []
        if not all(0 < len(tag) <= 64 for tag in tags):
            raise UserError("WANDB_TAGS: W&B takes tags of 1 to 64 characters, between commas.")
        if len(environment.get("WANDB_JOB_TYPE", "")) > 64:
            raise UserError("WANDB_JOB_TYPE: W&B takes at most 64 characters. Shorten it.")


def _check_wandb_name(key: str, name: str) -> None:
    if len(name) > 128:
        raise UserError(f"{key}: W&B takes at most 128 characters. Shorten it.")
    if found := re.search(r"[/\\#?%:]", name):
        remedy = "Choose one without / \\ # ? % and :."
        if path := re.fullmatch(r"([\w.-]+)/([\w.-]+)", name):
            unset = f"unset {key} and " if key.isupper() else ""
            remedy = (
                f"For a team's project, {unset}set wandb.entity={path[1]} wandb.project={path[2]}."
            )
        raise UserError(f"{key}: W&B takes no name with a {found[0]} in it. {remedy}")


class Config(Section):
    run: RunConfig = RunConfig()
    data: DataConfig
    """[Data](data.md) explains these."""
    tables: Annotated[dict[Text, TableConfig], Field(min_length=1), BeforeValidator(without_nulls)]
    """Each entry is a table, under a name of your choice."""
    features: Annotated[
        dict[Text, FeatureConfig], Field(min_length=1), BeforeValidator(without_nulls)
    ]
    """Each entry is a column of ids. The model sees them in this order."""
    storage: StorageConfig = StorageConfig()
    model: ModelConfig = DcnV2Config()
    """`name` is `dcn_v2`, the default, another of the [built-in models](../guides/models.md), or
    your own `package.module:Class`, which takes the other keys as its arguments."""
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    """The loss is the mean over a full global batch. A sparse optimizer moves only the rows that a
    batch touched. Adam's bias correction counts the run's steps, not a row's."""
    cluster: ClusterConfig = ClusterConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    wandb: WandbConfig = WandbConfig()

    @property
    def data_spec(self) -> DataSpec:
        return DataSpec(self.tables, self.features, self.data, self.train.batch_size, self.run.seed)

    @property
    def model_spec(self) -> ModelSpec:
        return ModelSpec(
            self.tables,
            self.features,
            model=self.model,
            dense_width=self.data.dense_width,
            labels=tuple(self.data.label),
            seed=self.run.seed,
        )

    @property
    def embedding_spec(self) -> EmbeddingSpec:
        devices = [device for device in ("cpu", "cuda") if self.train.uses_bf16(device == "cuda")]
        return EmbeddingSpec(
            self.tables,
            self.features,
            optimizer=self.optimizer.sparse,
            batch_size=self.train.batch_size,
            seed=self.run.seed,
            bf16_devices=frozenset(devices),
            exchanges_bf16=self.train.exchange == "bf16",
            storage_dir=self.storage_dir,
            preallocates=self.storage.preallocate,
        )

    @property
    def inputs(self) -> Schema:
        return Schema(self.tables, self.features)

    @property
    def local_dir(self) -> str | None:
        """Return the folder for what an object store cannot hold."""
        return "~/shardline" if "://" in (self.run.dir or "") else self.run.dir

    @property
    def storage_dir(self) -> str | None:
        return self.storage.dir or self.local_dir

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        for column, feature in self.features.items():
            if feature.table not in self.tables:
                raise ValueError(
                    f"features.{column}.table: there is no table {feature.table!r}. "
                    + suggest(feature.table, self.tables)
                )
        used = {feature.table for feature in self.features.values()}
        for name, table in self.tables.items():
            if name not in used:
                raise ValueError(f"tables.{name}: no feature uses it. Add one, or remove it.")
            if table.sharding == "data_parallel" and table.storage in ("host", "disk"):
                raise ValueError(
                    f"tables.{name}.storage: a data_parallel table is always on the device. "
                    "Change its sharding, or its storage."
                )
        return self

    @model_validator(mode="after")
    def _check_features(self) -> Self:
        weights = [feature.weights for feature in self.features.values() if feature.weights]
        inputs = {name.casefold() for name in (*self.data.dense, *self.features, *weights)}
        for label in self.data.label:
            if label.casefold() in inputs:
                raise ValueError(
                    f"data.label: {label!r} is an input too, which gives the answer away. "
                    "Remove it from data.dense and features."
                )
        for column, feature in self.inputs.sequences.items():
            if not 0 < (feature.max_length or 0) <= MAX_SEQUENCE_LENGTH:
                raise ValueError(
                    f"features.{column}.max_length: a sequence is padded to a fixed length. "
                    f"Give one of up to {MAX_SEQUENCE_LENGTH:,}."
                )
        if isinstance(self.model, AttentionConfig):
            self.model.pairs({n: f.table for n, f in self.features.items()}, self.inputs.sequences)
        return self

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        sparse = self.optimizer.sparse
        halved = [name for name, table in self.tables.items() if table.precision == "fp16"]
        for name in halved:
            if sparse.name == "adam":
                raise ValueError(
                    f"tables.{name}.precision: FBGEMM's adam cannot train an fp16 table. Use fp32, "
                    "or another optimizer.sparse.name."
                )
            if self.tables[name].dim > MAX_FORWARD_WIDTH:
                raise ValueError(
                    f"tables.{name}.precision: an fp16 table may be at most {MAX_FORWARD_WIDTH} "
                    "wide. Use fp32, or lower its dim."
                )
        if sparse.stochastic_rounding and not halved:
            raise ValueError(
                "optimizer.sparse.stochastic_rounding: it has no effect on fp32 tables. Give one "
                "`precision: fp16`, or remove it."
            )
        return self

    @model_validator(mode="after")
    def _check_validation(self) -> Self:
        for key in ("eval_every_steps", "early_stopping"):
            if getattr(self.train, key) and not self.data.has_valid:
                raise ValueError(f"train.{key}: there is nothing to evaluate. Set data.valid.")
        if self.train.early_stopping and self.checkpoint.best == "none":
            raise ValueError(
                "train.early_stopping: it goes by checkpoint.best, which is none. Name a metric."
            )
        if self.checkpoint.best == "gauc" and not self.data.group:
            raise ValueError("checkpoint.best: gauc needs a column to group by. Set data.group.")
        return self

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        if (self.data.streams or 1) > self.train.batch_size:
            raise ValueError("data.streams: it may be at most train.batch_size. Lower it.")
        if self.train.pipeline != "semi_sync" and self.train.semi_sync != SemiSyncConfig():
            raise ValueError(
                f"train.semi_sync: it has no effect under the {self.train.pipeline} pipeline. "
                "Set train.pipeline=semi_sync, or train.semi_sync=null."
            )
        return self

    @model_validator(mode="after")
    def _check_locations(self) -> Self:
        folders = {
            "run.dir": self.run.dir,
            "run.init_from": self.run.init_from,
            "data.cache_dir": self.data.cache_dir,
        }
        files = [(f"data.{s}", entry) for s in SPLITS for entry in getattr(self.data, s)]
        for key, location in (*files, *folders.items()):
            # The config is saved and sent to W&B, so a credential must not get into it.
            if re.match(r"\w+://[^/@]*:[^@]*@", location or ""):
                raise ValueError(f"{key}: move the URI's password to the environment.")
            if key in folders and re.match(r"\w+:/", location or ""):
                _check_uri(key, str(location))
        if "://" in (self.storage.dir or ""):
            raise ValueError("storage.dir: give a folder on each node's own disk, not a URI.")
        return self


def _check_uri(key: str, uri: str) -> None:
    if not re.match(r"file:///|s3://[^/]", uri):
        raise ValueError(f"{key}: give a folder, or a URI such as s3://BUCKET/FOLDER.")
    if "?" in uri:
        raise ValueError(f"{key}: move the URI's options to the environment, as AWS_ENDPOINT_URL.")
