"""The whole config of a run. Importing it loads neither torch nor Ray."""

import re
from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from trainer.data.config import SPLITS, DataConfig
from trainer.embeddings.config import (
    Beta,
    FeatureConfig,
    SparseOptimizerConfig,
    StorageConfig,
    TableConfig,
)
from trainer.errors import suggest
from trainer.models.config import DcnV2Config, ModelConfig
from trainer.section import Count, CountOrZero, Positive, Section, Text, without_nulls


class RunConfig(Section):
    dir: Text | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0


class SemiSyncConfig(Section):
    warmup_steps: CountOrZero = 0
    delay_dense: bool = False


class TrainConfig(Section):
    batch_size: Annotated[Count, Field(le=2**24)] = 512
    epochs: Count = 1
    max_steps: Count | None = None
    pipeline: Literal["serial", "sync", "semi_sync"] = "sync"
    semi_sync: SemiSyncConfig = SemiSyncConfig()
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    compile: bool = True
    log_every_steps: Count = 50
    eval_every_steps: Count | None = None

    def uses_bf16(self, on_gpu: bool) -> bool:
        return self.precision == "bf16" or (self.precision == "auto" and on_gpu)


class DenseOptimizerConfig(Section):
    name: Literal["sgd", "adagrad", "adam", "adamw"] = "adam"
    lr: Positive = 0.001
    eps: Positive = 1e-8
    betas: tuple[Beta, Beta] = (0.9, 0.999)


class OptimizerConfig(Section):
    sparse: SparseOptimizerConfig = SparseOptimizerConfig()
    dense: DenseOptimizerConfig = DenseOptimizerConfig()


class ClusterConfig(Section):
    address: Text | None = None
    workers: Count | None = None
    device: Literal["auto", "cpu", "cuda"] = "auto"
    gpus_per_worker: Annotated[float, Field(ge=0.01, le=1)] = 1.0
    wait_seconds: Positive = 20.0
    timeout_seconds: Positive = 600.0


class CheckpointConfig(Section):
    every_steps: Count | None = None
    keep: Count = 2


class WandbConfig(Section):
    project: Text = "shardline"
    entity: Text | None = None
    name: Text | None = None
    mode: Literal["online", "offline", "disabled"] | None = None


class Config(Section):
    run: RunConfig = RunConfig()
    data: DataConfig
    tables: Annotated[dict[Text, TableConfig], Field(min_length=1), BeforeValidator(without_nulls)]
    features: Annotated[
        dict[Text, FeatureConfig], Field(min_length=1), BeforeValidator(without_nulls)
    ]
    storage: StorageConfig = StorageConfig()
    model: ModelConfig = DcnV2Config()
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    cluster: ClusterConfig = ClusterConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    wandb: WandbConfig = WandbConfig()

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
        inputs = [*self.data.dense, *self.features]
        if self.data.label.casefold() in map(str.casefold, inputs):
            raise ValueError(
                f"data.label: {self.data.label!r} is an input too, which gives the answer away. "
                "Remove it from data.dense and features."
            )
        return self

    @model_validator(mode="after")
    def _check_steps(self) -> Self:
        if (self.data.streams or 1) > self.train.batch_size:
            raise ValueError("data.streams: it may be at most train.batch_size. Lower it.")
        if self.train.eval_every_steps and not self.data.has_valid:
            raise ValueError(
                "train.eval_every_steps: there is nothing to evaluate. Set data.valid."
            )
        if self.train.pipeline != "semi_sync" and self.train.semi_sync != SemiSyncConfig():
            raise ValueError(
                f"train.semi_sync: it has no effect under the {self.train.pipeline} pipeline. "
                "Set train.pipeline=semi_sync, or train.semi_sync=null."
            )
        return self

    @model_validator(mode="after")
    def _check_locations(self) -> Self:
        for split in SPLITS:
            # The config is saved and sent to W&B, so a credential must not get into it.
            if any(re.match(r"\w+://[^/@]*:[^@]*@", entry) for entry in getattr(self.data, split)):
                raise ValueError(f"data.{split}: move the URI's password to the environment.")
        for key, folder in (("run.dir", self.run.dir), ("data.cache_dir", self.data.cache_dir)):
            if folder and "://" in folder:
                raise ValueError(f"{key}: give a local or shared folder, not a URI.")
        if "://" in (self.storage.dir or ""):
            raise ValueError("storage.dir: give a folder on each node's own disk, not a URI.")
        return self
