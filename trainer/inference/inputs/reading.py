"""How a trained model reads new data: as its run did, except for what the user says otherwise."""

from dataclasses import replace

from trainer.checkpoint.reader import CheckpointReader
from trainer.core.errors import UserError
from trainer.data.config import DataConfig
from trainer.data.sources.options import ReadOptions
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.towers import item_encoder, query_encoder
from trainer.inference.inputs.separators import Separators


def read_options(saved: CheckpointReader, given: ReadOptions) -> ReadOptions:
    """Fill in what was not given from the run. Its format holds only where a name does not tell."""
    run = saved.config.data.read_options
    return ReadOptions(
        format=given.format,
        default_format=run.format,
        encoding=given.encoding or run.encoding,
        columns=given.columns or run.columns,
        quoting=given.quoting or run.quoting,
        decimal=given.decimal or run.decimal,
        skips_bad_rows=given.skips_bad_rows or run.skips_bad_rows,
        optional=run.optional,
    )


def for_prediction(saved: CheckpointReader) -> Encoder:
    """Return the encoder of the model's inputs, which needs no labels."""
    return _carrying(for_evaluation(saved)[1].only_inputs(), "times")


def for_recommendation(saved: CheckpointReader, include_seen: bool) -> Encoder:
    """Return the encoder of a retrieval model's queries, which reads nothing of the item's side."""
    retrieval = saved.config.retrieval
    if not retrieval:
        raise UserError(
            f"{saved}: this model ranks given candidates, and cannot find any. Score them with "
            "predict, or train a model whose task has `kind: retrieval`."
        )
    roles = ("times",) if include_seen else ("times", "seen")
    return query_encoder(_carrying(for_evaluation(saved)[1], *roles), retrieval)


def for_items(saved: CheckpointReader) -> Encoder:
    """Return the encoder of a catalogue's records."""
    assert saved.config.retrieval
    return item_encoder(for_prediction(saved), saved.config.retrieval)


def _carrying(encoder: Encoder, *roles: str) -> Encoder:
    return replace(encoder, carried=tuple(x for x in encoder.carried if x.role in roles))


def for_evaluation(
    saved: CheckpointReader, group: str | None = None, sample_weight: str | None = None
) -> tuple[DataConfig, Encoder]:
    """Return the run's data config and encoder, with these columns for groups and weights.

    None keeps the run's column, and an empty name does without one.
    """
    config = saved.config
    given = {"group": group, "sample_weight": sample_weight}
    data = config.data.model_copy(update={k: v or None for k, v in given.items() if v is not None})
    encoder = Encoder.of(config.model_copy(update={"data": data}).data_spec)
    return data, replace(encoder, lists=tuple(saved.manifest.lists))


def separators_of(saved: CheckpointReader, given: str | None) -> Separators:
    """Return how to split new data's lists, with the separator that the user has given, if any."""
    manifest = saved.manifest
    return Separators(saved.config.features, manifest.lists, manifest.signs_in_ids, given)
