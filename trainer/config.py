"""The root `Config` of a run, and the checks that span several of its sections.

Each section is defined beside the component that uses it, or else in `trainer.core.sections`. The
docstring under a key is its entry in docs/reference/config.md. Importing this module loads neither
torch nor Ray, so a mistake in the config is reported at once.
"""

import math
import re
from collections.abc import Callable
from typing import Annotated, Self

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator, model_validator

from trainer.core.errors import suggest
from trainer.core.schema import (
    MAX_SEQUENCE_LENGTH,
    FeatureConfig,
    Retrieval,
    Schema,
    TableConfig,
)
from trainer.core.section import Section, Text, without_nulls
from trainer.core.sections.cluster import ClusterConfig
from trainer.core.sections.optimizer import OptimizerConfig
from trainer.core.sections.run import CheckpointConfig, PublishConfig, RunConfig
from trainer.core.sections.tasks import TaskConfig, best_key, check_best, check_tasks, is_by_group
from trainer.core.sections.train import SemiSyncConfig, TrainConfig
from trainer.core.sections.wandb import WandbConfig
from trainer.data.config import SPLITS, DataConfig, DataSpec
from trainer.embeddings.config import EmbeddingSpec, StorageConfig
from trainer.models.config import DcnV2Config, ModelConfig, ModelSpec
from trainer.models.sides import check_model_suits, retrieval_of

FOLLOWING_PUBLISH_SECONDS = 60


class Config(Section):
    """All settings of a run.

    The data, the model and the embeddings never see this class. Each gets its `*_spec` instead.
    """

    run: RunConfig = RunConfig()
    data: DataConfig
    """[Data](data.md) explains these."""
    tasks: Annotated[dict[Text, TaskConfig], BeforeValidator(without_nulls)] = Field(
        {}, exclude_if=lambda tasks: not tasks
    )
    """Each entry is a label's [task](../guides/tasks.md). A label that has none is binary."""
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
    checkpoint: CheckpointConfig = Field(CheckpointConfig(), validate_default=True)
    publish: PublishConfig = Field(PublishConfig(), exclude_if=lambda section: not section.dir)
    wandb: WandbConfig = WandbConfig()

    @property
    def data_spec(self) -> DataSpec:
        return DataSpec(
            self.tables,
            self.features,
            self.data,
            self.train.batch_size,
            self.run.seed,
            self.tasks,
            self.retrieval,
        )

    @property
    def retrieval(self) -> Retrieval | None:
        """The run's retrieval task, if it has one. It then has no other."""
        if all(task.kind != "retrieval" for task in self.tasks.values()):
            return None
        return retrieval_of(self.label_tasks, self.input_schema, self.data.dense, self.model)

    @property
    def label_tasks(self) -> dict[str, TaskConfig]:
        """Every label's task, in the order of `data.label`, with the cutoff that picks the best."""
        tasks = {label: self.tasks.get(label, TaskConfig()) for label in self.data.label}
        label, metric, _ = best_key(self.checkpoint.best)
        label = label or self.data.label[0]
        if (cutoff := re.fullmatch(r"(ndcg|hr|recall)@([1-9]\d{0,8})", metric)) and label in tasks:
            key = "top" if tasks[label].kind == "retrieval" else "ndcg_at"
            cutoffs = sorted({*getattr(tasks[label], key), int(cutoff[2])})
            tasks[label] = tasks[label].model_copy(update={key: cutoffs})
        return tasks

    @property
    def loss_weights(self) -> list[float]:
        return self.data.loss_weights

    def with_data_spec(self, spec: DataSpec) -> Self:
        """Return the config with what has been filled into its `data_spec` from the data."""
        return self.model_copy(
            update={"data": spec.data, "features": spec.features, "tasks": spec.tasks}
        )

    @property
    def model_spec(self) -> ModelSpec:
        retrieval = self.retrieval
        return ModelSpec(
            self.tables,
            self.features,
            model=self.model,
            dense_width=self.data.dense_width,
            labels=tuple(self.data.label),
            classes={name: tuple(x.classes) for name, x in self.tasks.items() if x.classes},
            seed=self.run.seed,
            retrieval=retrieval,
            dense_sides=self.data.dense_sides(retrieval.item_dense) if retrieval else (),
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
            negatives=self.retrieval.task.negatives if self.retrieval else 0,
        )

    @property
    def input_schema(self) -> Schema:
        """The tables and features, without the rest of the config."""
        return Schema(self.tables, self.features)

    @property
    def pretrained(self) -> dict[str, str]:
        """The `init_from` of each table that has one."""
        return {name: table.init_from for name, table in self.tables.items() if table.init_from}

    @property
    def folders(self) -> dict[str, str]:
        """The folders that are set and may be in an object store, by their keys."""
        folders = {
            "run.dir": self.run.dir,
            "run.init_from": self.run.init_from,
            "data.cache_dir": self.data.cache_dir,
            "publish.dir": self.publish.dir,
        }
        return {key: folder for key, folder in folders.items() if folder}

    @property
    def inputs(self) -> list[tuple[str, str]]:
        """Each file, folder or glob of data, items or pretrained rows, after its key."""
        return [
            *((f"data.{split}", x) for split in SPLITS for x in getattr(self.data, split)),
            *((f"tables.{name}.init_from", x) for name, x in self.pretrained.items()),
            *((f"tasks.{name}.items", x) for name, task in self.tasks.items() for x in task.items),
        ]

    def with_inputs(self, resolve: Callable[[str], str]) -> Self:
        """Return the config with what `resolve` makes of each of its `inputs`."""
        splits = {split: list(map(resolve, getattr(self.data, split))) for split in SPLITS}
        tables = self.tables | {
            name: self.tables[name].model_copy(update={"init_from": resolve(location)})
            for name, location in self.pretrained.items()
        }
        tasks = self.tasks | {
            label: task.model_copy(update={"items": list(map(resolve, task.items))})
            for label, task in self.tasks.items()
            if task.items
        }
        data = self.data.model_copy(update=splits)
        return self.model_copy(update={"data": data, "tables": tables, "tasks": tasks})

    @property
    def local_dir(self) -> str | None:
        """The folder for files that cannot live in an object store, such as W&B's."""
        return "~/shardline" if "://" in (self.run.dir or "") else self.run.dir

    @property
    def storage_dir(self) -> str | None:
        """The folder for the tables in the `disk` tier."""
        return self.storage.dir or self.local_dir

    @property
    def publish_seconds(self) -> float:
        """The time between two published versions. It is infinite if the clock plays no part."""
        is_default = self.data.follow and not self.publish.every_steps
        return self.publish.every_seconds or (FOLLOWING_PUBLISH_SECONDS if is_default else math.inf)

    @field_validator("checkpoint")
    @classmethod
    def _with_default_best(
        cls, section: CheckpointConfig, info: ValidationInfo
    ) -> CheckpointConfig:
        if section.best != "auto" or not {"data", "tasks"} <= info.data.keys():
            return section
        first = info.data["tasks"].get(info.data["data"].label[0], TaskConfig())
        return section.model_copy(update={"best": first.metrics()[0]})

    @model_validator(mode="after")
    def _check_tasks(self) -> Self:
        check_tasks(self.tasks, self.data.label)
        check_best(self.checkpoint.best, self.label_tasks)
        for label, task in self.tasks.items():
            if self.data.generate and task.kind != "binary":
                raise ValueError(f"tasks.{label}.kind: data.generate makes only binary labels.")
        return self

    @model_validator(mode="after")
    def _check_references(self) -> Self:
        self.input_schema.check()
        return self

    @model_validator(mode="after")
    def _check_features(self) -> Self:
        inputs = {name.casefold() for name in self._input_columns}
        retrieval = self.retrieval
        check_model_suits(self.model, self.input_schema, retrieval)
        for label in () if retrieval else self.data.label:
            if label.casefold() in inputs:
                raise ValueError(
                    f"data.label: {label!r} is an input too, which gives the answer away. "
                    "Remove it from data.dense and features."
                )
        for name in self.input_schema.unpooled:
            if self.tables[name].exchange == "pooled":
                raise ValueError(
                    f"tables.{name}.exchange: it serves a sequence or a weighted bag, which its "
                    "shards cannot pool. Set it to rows, or remove it."
                )
        for column, feature in self.input_schema.sequences.items():
            if not 0 < (feature.max_length or 0) <= MAX_SEQUENCE_LENGTH:
                raise ValueError(
                    f"features.{column}.max_length: a sequence keeps only its latest ids. "
                    f"Give a number of up to {MAX_SEQUENCE_LENGTH:,}."
                )
        return self

    @model_validator(mode="after")
    def _give_buckets_their_rows(self) -> Self:
        """Make a table of only buckets `direct` by default, as a hash would merge some of them."""
        for name, table in self.tables.items():
            counts = [x.bucket_count or 0 for x in self.features.values() if x.table == name]
            if table.rows and all(counts) and "ids" not in table.model_fields_set:
                table = self.tables[name] = table.model_copy(update={"ids": "direct"})
            if table.ids == "direct" and max(counts) > (table.rows or 0):
                raise ValueError(
                    f"tables.{name}.rows: it serves {max(counts)} buckets. Give it a row for each."
                )
        return self

    @model_validator(mode="after")
    def _check_optional(self) -> Self:
        inputs = self._input_columns
        if (retrieval := self.retrieval) and retrieval.seen:
            inputs.append(str(retrieval.seen.column))
        # What expressions read is known only once they are parsed, and is checked with the files.
        for name in () if self.data.has_expressions else self.data.optional:
            if name not in inputs:
                raise ValueError(
                    f"data.optional: {name!r} is not among the model's inputs, and only they may "
                    f"be empty. {suggest(name, inputs)}"
                )
        return self

    @property
    def _input_columns(self) -> list[str]:
        weights = (feature.weights for feature in self.features.values() if feature.weights)
        ids = (feature.column_or(name) for name, feature in self.features.items())
        times = (feature.times for feature in self.features.values() if feature.times)
        return [*self.data.dense, *ids, *weights, *times]

    @model_validator(mode="after")
    def _check_precision(self) -> Self:
        sparse = self.optimizer.sparse
        fp16_tables = [name for name, table in self.tables.items() if table.precision == "fp16"]
        if sparse.stochastic_rounding and not fp16_tables:
            raise ValueError(
                "optimizer.sparse.stochastic_rounding: it has no effect on fp32 tables. Give one "
                "`precision: fp16`, or remove it."
            )
        return self

    @model_validator(mode="after")
    def _check_validation(self) -> Self:
        for key in ("eval_every_steps", "eval_every_epochs", "early_stopping"):
            if getattr(self.train, key) and not self.data.has_valid:
                raise ValueError(f"train.{key}: there is nothing to evaluate. Set data.valid.")
        if self.train.early_stopping and self.checkpoint.best == "none":
            raise ValueError(
                "train.early_stopping: it goes by checkpoint.best, which is none. Name a metric."
            )
        best = self.checkpoint.best
        if is_by_group(best) and not (self.data.group or self.retrieval):
            raise ValueError(f"checkpoint.best: {best} needs a column to group by. Set data.group.")
        return self

    @model_validator(mode="after")
    def _check_semi_sync(self) -> Self:
        if self.train.pipeline != "semi_sync" and self.train.semi_sync != SemiSyncConfig():
            raise ValueError(
                f"train.semi_sync: it has no effect under the {self.train.pipeline} pipeline. "
                "Set train.pipeline=semi_sync, or train.semi_sync=null."
            )
        return self

    @model_validator(mode="after")
    def _check_following(self) -> Self:
        if not self.data.follow:
            return self
        train = self.train
        if train.epochs > 1 or train.eval_every_epochs:
            key = "epochs" if train.epochs > 1 else "eval_every_epochs"
            raise ValueError(
                f"train.{key}: under data.follow, each row is trained on once, and there are no "
                f"epochs. Add train.{key}=null."
            )
        if train.early_stopping:
            raise ValueError(
                "train.early_stopping: under data.follow, the newest model is the one to keep. Add "
                "train.early_stopping=false."
            )
        for part, optimizer in self.optimizer:
            if optimizer.schedule.follows_epochs:
                raise ValueError(
                    f"optimizer.{part}.schedule.decay: under data.follow, there is no last epoch "
                    f"to decay towards. Set optimizer.{part}.schedule.decay_steps."
                )
        if self.data.valid and not (train.eval_every_steps or train.max_steps):
            raise ValueError(
                "data.valid: under data.follow, no epoch ends, so it would never be evaluated. Set "
                "train.eval_every_steps, or add data.valid=null."
            )
        if self.data.test and not train.max_steps:
            raise ValueError(
                "data.test: under data.follow, the run has no end at which to evaluate it. Set "
                "train.max_steps, or add data.test=null."
            )
        if (retrieval := self.retrieval) and not retrieval.task.items:
            raise ValueError(
                f"tasks.{retrieval.label}.items: under data.follow, the catalogue cannot come from "
                "the training files, which have no end. Name files that list all items."
            )
        return self

    @model_validator(mode="after")
    def _check_publishing(self) -> Self:
        for key in self.publish.model_dump(exclude_defaults=True):
            if not self.publish.dir:
                raise ValueError(f"publish.{key}: there is nowhere to publish. Set publish.dir.")
        return self

    @model_validator(mode="after")
    def _check_locations(self) -> Self:
        for key, location in (*self.inputs, *self.folders.items()):
            # The config is saved and sent to W&B, so a credential must not get into it.
            if re.match(r"\w+://[^/@]*:[^@]*@", location):
                raise ValueError(f"{key}: move the URI's password to the environment.")
            if key in self.folders and re.match(r"\w+:/", location):
                _check_uri(key, location)
        if "://" in (self.storage.dir or ""):
            raise ValueError("storage.dir: give a folder on each node's own disk, not a URI.")
        return self


def _check_uri(key: str, uri: str) -> None:
    if not re.match(r"file:///|s3://[^/]", uri):
        raise ValueError(f"{key}: give a folder, or a URI such as s3://BUCKET/FOLDER.")
    if "?" in uri:
        raise ValueError(f"{key}: move the URI's options to the environment, as AWS_ENDPOINT_URL.")
