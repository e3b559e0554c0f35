"""The `model` section of the config. The docstring under a key is its entry in the reference."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Discriminator, Field, Tag, model_validator

from trainer.core.errors import suggest
from trainer.core.schema import Retrieval, Schema
from trainer.core.section import BelowOne, Count, Section, Text, listed, without_nulls

OWN = "own"  # the tag of a user's own class, among the kinds of `ModelConfig`

Widths = Annotated[list[Count], BeforeValidator(listed)]


class BuiltInConfig(Section):
    """The keys that all built-in models have."""

    name: str
    bottom: Widths = [64]
    """Layer widths of the MLP over the dense columns."""
    top: Widths = [256, 128]
    """Layer widths of the MLP before the heads."""
    dropout: BelowOne = 0.0
    """After each layer of `top` and of the experts, and on each transformer block's outputs."""


class DlrmConfig(BuiltInConfig):
    """DLRM: the dot products of all pairs of features, and then an MLP."""

    name: Literal["dlrm"] = "dlrm"


class DcnV2Config(BuiltInConfig):
    """DCN-v2: low-rank cross layers, and then an MLP."""

    name: Literal["dcn_v2"] = "dcn_v2"
    cross_layers: Count = 2
    """How many there are."""
    cross_rank: Count = 64
    """Of each one's matrix."""


class DeepFmConfig(BuiltInConfig):
    """DeepFM: a factorization machine beside an MLP."""

    name: Literal["deepfm"] = "deepfm"


class MmoeConfig(BuiltInConfig):
    """MMoE: shared experts, and a gate and a tower for each label."""

    name: Literal["mmoe"] = "mmoe"
    top: Widths = [64]
    """Layer widths of each label's tower."""
    experts: Count = 4
    """How many there are."""
    expert: Annotated[Widths, Field(min_length=1)] = [128]
    """Layer widths of each."""


class AttentionConfig(BuiltInConfig):
    """The keys of the models that attend over sequence features."""

    candidates: Annotated[dict[Text, Text], BeforeValidator(without_nulls)] = {}
    """By sequence, the feature that [attends over it](../guides/models.md#histories)."""

    def pairs(self, tables: Mapping[str, str], sequences: Collection[str]) -> dict[str, str | None]:
        """Return each sequence's candidate, given every feature's table.

        Unless `candidates` names one, it is the pooled feature that shares the sequence's table.
        """
        pooled = [name for name in tables if name not in sequences]
        if not sequences:
            raise ValueError(
                f"model.name: {self.name} attends over a sequence, and no feature is one. Give "
                "the history `pooling: sequence` and a max_length. The features are "
                f"{', '.join(tables):.200}."
            )
        for sequence, candidate in self.candidates.items():
            if sequence not in sequences:
                raise ValueError(
                    f"model.candidates: {sequence!r} is not a sequence feature. "
                    + suggest(sequence, sequences)
                )
            if candidate not in pooled:
                raise ValueError(
                    f"model.candidates.{sequence}: {candidate!r} is not a pooled feature. "
                    + (suggest(candidate, pooled) if pooled else "Add one.")
                )
        pairs: dict[str, str | None] = {}
        for sequence in sequences:
            sharing = [name for name in pooled if tables[name] == tables[sequence]]
            found = [self.candidates[sequence]] if sequence in self.candidates else sharing
            if len(found) > 1 or (not found and self.name == "din"):
                who = f"{' and '.join(found)} all share" if found else "no pooled feature shares"
                raise ValueError(
                    f"features.{sequence}: {self.name} attends over it by a candidate, and {who} "
                    f"its table. Name one in model.candidates.{sequence}."
                )
            pairs[sequence] = found[0] if found else None
        return pairs


class DinConfig(AttentionConfig):
    """DIN: an MLP weighs each item of a history, given the candidate."""

    name: Literal["din"] = "din"
    attention: Annotated[Widths, Field(min_length=1)] = [64, 32]
    """Layer widths of the MLP that scores an item."""
    softmax: bool = False
    """Normalise the items' weights."""


class TransformerConfig(AttentionConfig):
    """A transformer encoder over each history."""

    name: Literal["transformer"] = "transformer"
    layers: Count = 2
    """How many blocks there are."""
    heads: Count = 2
    """Of attention. It must divide `width`."""
    width: Count = 32
    """Of a token."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.width % self.heads:
            raise ValueError(f"model.heads: it must divide model.width, which is {self.width}.")
        return self


class TwoTowerConfig(Section):
    """Two towers for retrieval: an MLP over the query's features, and one over the item's."""

    name: Literal["two_tower"] = "two_tower"
    query: Widths = [256]
    """Hidden layer widths of the query's tower."""
    item: Widths = [256]
    """Hidden layer widths of the item's tower."""
    width: Count | None = None
    """Of the towers' vectors. If unset, that of the label's table."""
    dropout: BelowOne = 0.0
    """On the query's inputs, and after each of its hidden layers."""


class SequenceModelConfig(Section):
    """The keys of the models that read a history from its oldest item to its latest."""

    name: str
    layers: Count = 2
    """How many blocks there are."""
    heads: Count = 1
    """Of attention. It must divide the width."""
    width: Count | None = None
    """Of a token. If unset, that of the history's table."""
    dropout: BelowOne = 0.2
    """On the tokens, and inside each block."""


class SasRecConfig(SequenceModelConfig):
    """SASRec: a causal transformer that predicts a history's next item."""

    name: Literal["sasrec"] = "sasrec"


class HstuConfig(SequenceModelConfig, AttentionConfig):
    """HSTU: gated pointwise attention with position and time biases, to retrieve or to rank."""

    name: Literal["hstu"] = "hstu"


class OwnModelConfig(Section):
    """A user's class, named as package.module:Class. All other keys are its arguments."""

    model_config = ConfigDict(extra="allow")
    name: Text


def _kind(section: Any) -> str:
    """Return a section's tag. A value that is no section gets the default's, which refuses it."""
    name = section.get("name") if isinstance(section, dict) else getattr(section, "name", None)
    return OWN if {":", "."} & set(str(name)) or name == OWN else str(name or "dcn_v2")


ModelConfig = Annotated[
    Annotated[DlrmConfig, Tag("dlrm")]
    | Annotated[DcnV2Config, Tag("dcn_v2")]
    | Annotated[DeepFmConfig, Tag("deepfm")]
    | Annotated[DinConfig, Tag("din")]
    | Annotated[TransformerConfig, Tag("transformer")]
    | Annotated[MmoeConfig, Tag("mmoe")]
    | Annotated[TwoTowerConfig, Tag("two_tower")]
    | Annotated[SasRecConfig, Tag("sasrec")]
    | Annotated[HstuConfig, Tag("hstu")]
    | Annotated[OwnModelConfig, BeforeValidator(without_nulls), Tag(OWN)],
    Discriminator(_kind),
]


@dataclass(frozen=True)
class ModelSpec(Schema):
    """All of a run's config that its dense model is built from."""

    model: ModelConfig
    dense_width: int
    labels: tuple[str, ...]
    classes: dict[str, tuple[str, ...]]  # of each multiclass label
    seed: int
    retrieval: Retrieval | None = None
    # Under retrieval, the start and stop of each part of `Inputs.dense`, and if it is the item's.
    dense_sides: tuple[tuple[int, int, bool], ...] = ()
