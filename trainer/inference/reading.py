"""How a trained model reads new data: as its run did, except for what the user says otherwise."""

from collections.abc import Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from trainer.checkpoint.reader import CheckpointReader
from trainer.core.errors import UserError
from trainer.core.schema import FeatureConfig
from trainer.data.config import DataConfig
from trainer.data.discovery.survey import Head, check_seen, check_separator
from trainer.data.sources.options import ReadOptions
from trainer.data.transforms.encoder import ColumnReader, Encoder
from trainer.data.transforms.values import fold

_REMEDY = "Give --separator {}, or `separator` in Python."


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
    return _carrying(for_evaluation(saved)[1], *roles).only_queries(retrieval)


def for_items(saved: CheckpointReader) -> Encoder:
    """Return the encoder of a catalogue's records."""
    assert saved.config.retrieval
    return for_prediction(saved).only_items(saved.config.retrieval)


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


def joined_columns(encoder: Encoder, saved: CheckpointReader, given: str | None) -> ColumnReader:
    """Return a reader of the columns whose lists may be joined by a separator."""
    features = saved.config.features
    columns = [features[name].column_or(name) for name in _joined_features(encoder, saved, given)]
    seen = _seen_apart(encoder)
    return encoder.reading([*columns, str(seen.column)] if seen else columns)


def _joined_features(encoder: Encoder, saved: CheckpointReader, given: str | None) -> list[str]:
    """Return the features whose text is split: as in training, or at the `given` separator."""
    read = [x for n, (x, *_) in enumerate(encoder.features) if f"bags{n}" not in encoder.unread]
    lists = saved.manifest.lists if given else []
    return [name for name in read if saved.config.features[name].list_separator or name in lists]


def _seen_apart(encoder: Encoder) -> FeatureConfig | None:
    """Return how the encoder reads the seen items, if they have a column that no feature reads."""
    columns = {fold(feature.column_or(name)) for name, feature, _ in encoder.features}
    seen = (each.feature for each in encoder.carried if each.role == "seen")
    return next((feature for feature in seen if fold(str(feature.column)) not in columns), None)


def with_separator(
    encoder: Encoder, saved: CheckpointReader, first_rows: Sequence[Head], given: str | None
) -> Encoder:
    """Return the encoder for data whose lists may have another separator than in training.

    The `given` one splits every feature that training read as lists. A feature that had a separator
    takes it only if `first_rows`, which hold the `joined_columns`, show that it is joined by it.
    """
    given = _unescaped(given)
    separators = {}
    for name in _joined_features(encoder, saved, given):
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
    # The seen items are split as the feature on their column is, or else by the same rule.
    by_column = {fold(feature.column_or(name)): feature.separator for name, feature, _ in features}
    if seen := _seen_apart(encoder):
        own = seen.list_separator
        columns = [head.columns[str(seen.column)] for head in first_rows]
        is_given = given and (not own or _is_joined_by(given, own, None, columns))
        by_column[fold(str(seen.column))] = given if is_given else seen.separator
    carried = []
    for each in encoder.carried:
        if each.role == "seen":
            update = {"separator": by_column[fold(str(each.feature.column))]}
            each = each._replace(feature=each.feature.model_copy(update=update))
        carried.append(each)
    lists = () if given else encoder.lists
    return replace(encoder, features=tuple(features), carried=tuple(carried), lists=lists)


def check_separators(
    head: Head, encoder: Encoder, saved: CheckpointReader, given: str | None
) -> None:
    """Refuse lists that the encoder of `with_separator` would not split rightly."""
    given = _unescaped(given)
    joined = _joined_features(encoder, saved, given)
    for name, feature, _ in encoder.features:
        own = saved.config.features[name].list_separator
        if name in joined and given != own:
            remedy = _REMEDY
            if own:
                remedy += f" If that sign is part of the ids, give {own!r} there."
            check_separator(head, name, feature, saved.manifest.signs_in_ids.get(name), remedy)
    if seen := _seen_apart(encoder):
        check_seen(head, seen, _REMEDY)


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
