"""The `data` section of the config."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from trainer.section import Count, Positive, Section, Text, listed

SPLITS = ("train", "valid", "test")

Texts = Annotated[list[Text], BeforeValidator(listed)]


class GeneratedColumn(Section):
    values: Annotated[Count, Field(le=2**32)]
    length: Count = 1
    ragged: bool = False


class GenerateConfig(Section):
    train_rows: Count
    valid_rows: Count | None = None
    test_rows: Count | None = None
    exponent: Positive = 1.05
    columns: dict[Text, GeneratedColumn] = Field(min_length=1)


class DataConfig(Section):
    train: Texts = []
    valid: Texts = []
    test: Texts = []
    generate: GenerateConfig | None = None
    format: Literal["parquet", "csv", "criteo"] | None = None
    label: Text
    dense: Texts = []
    dense_transform: Literal["standard", "none"] = "standard"
    shuffle: bool = True
    shuffle_window: Count = 32_768
    streams: Count | None = None
    in_memory: bool = False
    cache_dir: Text | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if not self.train and not self.generate:
            raise ValueError("data.train is missing. Name the files to train on.")
        if self.generate and (self.train or self.valid or self.test):
            raise ValueError(
                "data.generate makes its own files. To use yours, add data.generate=null."
            )
        for name in self.dense:
            if self.dense.count(name) > 1:
                raise ValueError(f"data.dense names {name!r} twice. Remove one.")
        return self

    @property
    def has_valid(self) -> bool:
        return bool(self.generate.valid_rows if self.generate else self.valid)

    @property
    def dense_width(self) -> int:
        """How many numbers the model gets for a sample: `standard` adds a gap flag for each."""
        return len(self.dense) * (2 if self.dense_transform == "standard" else 1)
