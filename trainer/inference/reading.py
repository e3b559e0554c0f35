"""How a trained model reads new data: as its run did, except for what the user says otherwise."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from trainer.checkpoint.reader import CheckpointReader
from trainer.data.config import DataConfig
from trainer.data.discovery.survey import Head, check_separator
from trainer.data.sources.options import ReadOptions
from trainer.data.transforms.encoder import Encoder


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
    return for_evaluation(saved)[1].only_inputs()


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


def joined_features(saved: CheckpointReader, given: str | None) -> list[str]:
    """Return the features whose text is split: as in training, or at the `given` separator."""
    own = [name for name, feature in saved.config.features.items() if feature.list_separator]
    return own + (saved.manifest.lists if given else [])


def with_separator(
    encoder: Encoder, saved: CheckpointReader, first_rows: Sequence[Head], given: str | None
) -> Encoder:
    """Return the encoder for data whose lists may have another separator than in training.

    The `given` one splits every feature that training read as lists. A feature that had a separator
    takes it only if `first_rows`, which hold the `joined_features`, show that it is joined by it.
    """
    given = _unescaped(given)
    separators = {}
    for name in joined_features(saved, given):
        own = saved.config.features[name].list_separator
        in_ids = saved.manifest.signs_in_ids.get(name)
        column = saved.config.features[name].column_or(name)
        columns = [head.columns[column] for head in first_rows]
        is_given = given and (not own or _is_joined_by(given, own, in_ids, columns))
        separators[name] = given if is_given else own
    features = []
    for name, feature, table in encoder.features:
        separator = separators.get(name, feature.separator)
        features.append((name, feature.model_copy(update={"separator": separator}), table))
    return replace(encoder, features=tuple(features), lists=() if given else encoder.lists)


def check_separators(
    head: Head, encoder: Encoder, saved: CheckpointReader, given: str | None
) -> None:
    """Refuse lists that the encoder of `with_separator` would not split rightly."""
    given = _unescaped(given)
    joined = joined_features(saved, given)
    for name, feature, _ in encoder.features:
        own = saved.config.features[name].list_separator
        if name in joined and given != own:
            remedy = "Give --separator {}, or `separator` in Python."
            if own:
                remedy += f" If that sign is part of the ids, give {own!r} there."
            check_separator(head, name, feature, saved.manifest.signs_in_ids.get(name), remedy)


def _unescaped(separator: str | None) -> str | None:
    """Read a typed backslash and t as a tab."""
    return separator and separator.replace("\\t", "\t")


def _is_joined_by(given: str, own: str, in_ids: str | None, columns: list[pa.Array]) -> bool:
    """Return whether a feature's columns are joined by the `given` separator, and not its `own`.

    That it occurs is not enough: it may be meant for another column, and be part of these ids.
    `in_ids` has the signs that training saw within them, if that is known.
    """
    texts = [column for column in columns if pa.types.is_string(column.type)]

    def occurs(sign: str) -> bool:
        return any(pc.match_substring(column, sign).true_count for column in texts)

    is_new = in_ids is not None and given not in in_ids
    return occurs(given) and (is_new or not occurs(own))
