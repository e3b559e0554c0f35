"""Works out a retrieval task's two sides, the query's and the item's, and checks the model's fit.

This is part of checking a config, so a mistake raises a `ValueError`, and nothing imports torch.
"""

from collections.abc import Mapping, Sequence

from trainer.core.errors import suggest
from trainer.core.schema import NONE, FeatureConfig, Retrieval, Schema
from trainer.core.sections.tasks import MAX_TOP, TaskConfig
from trainer.models.config import (
    AttentionConfig,
    HstuConfig,
    ModelConfig,
    OwnModelConfig,
    SasRecConfig,
    SequenceModelConfig,
    TwoTowerConfig,
)


def retrieval_of(
    tasks: Mapping[str, TaskConfig], schema: Schema, dense: Sequence[str], model: ModelConfig
) -> Retrieval:
    """`tasks` has every label's task, of which one is of the kind `retrieval`."""
    if len(tasks) > 1:
        raise ValueError("data.label: a retrieval task is its run's only one. Remove the others.")
    ((label, task),) = tasks.items()
    if task.top[-1] > MAX_TOP:  # the task's own have been checked
        raise ValueError(f"checkpoint.best: a list has at most {MAX_TOP:,} items.")
    features = schema.features
    inputs = [*features, *dense]
    for name in task.item_features:
        if name not in inputs:
            raise ValueError(
                f"tasks.{label}.item_features: {name!r} is neither a feature nor in data.dense. "
                + suggest(name, inputs)
            )
    target = _target(label, task, features)
    of_items = tuple(name for name in features if name == target or name in task.item_features)
    item_dense = tuple(name for name in dense if name in task.item_features)
    if len(of_items) + len(item_dense) == len(inputs):
        raise ValueError(f"tasks.{label}: no input describes the query. Add a user, or a history.")
    table = features[target].table
    of_same_ids = {n: x for n, x in features.items() if x.table == table and n not in of_items}
    history = _history(label, task, of_same_ids, model)
    if history and len(of_items) + len(item_dense) > 1:
        raise ValueError(
            f"tasks.{label}.item_features: the items of {history!r} are targets too, and have only "
            "their ids. Remove item_features, or use two_tower."
        )
    seen = _seen(label, task, features[target], of_same_ids, history)
    retrieval = Retrieval(label, task, target, of_items, item_dense, history, seen)
    _check_apart(retrieval, schema, dense)
    return retrieval


def check_model_suits(model: ModelConfig, schema: Schema, retrieval: Retrieval | None) -> None:
    """Raise unless a built-in model does the run's task, and has the features that it needs."""
    if isinstance(model, OwnModelConfig):
        return
    only_retrieves = isinstance(model, TwoTowerConfig | SasRecConfig)
    if retrieval and not (only_retrieves or isinstance(model, HstuConfig)):
        raise ValueError(
            f"model.name: {model.name} ranks given candidates, and cannot retrieve. Choose "
            "two_tower, sasrec or hstu."
        )
    if only_retrieves and not retrieval:
        raise ValueError(
            f"model.name: {model.name} retrieves items. Make the item's column data.label, and "
            "give its task `kind: retrieval`."
        )
    if isinstance(model, HstuConfig) and retrieval:
        for key in ("bottom", "top", "candidates"):
            if getattr(model, key) != getattr(HstuConfig(), key):
                raise ValueError(f"model.{key}: hstu has it only when it ranks. Remove it.")
    histories = [retrieval.history] if retrieval else [*schema.histories]
    if isinstance(model, AttentionConfig) and not retrieval:
        tables = {name: feature.table for name, feature in schema.features.items()}
        sequences = schema.histories if isinstance(model, HstuConfig) else schema.sequences
        unused = schema.sequences.keys() - sequences.keys()
        model.pairs({n: x for n, x in tables.items() if n not in unused}, sequences)
    if isinstance(model, SequenceModelConfig):
        for history in histories:
            width = model.width or schema.tables[schema.features[str(history)].table].dim
            if width % model.heads:
                raise ValueError(f"model.heads: it must divide the width, which is {width}.")


def _check_apart(retrieval: Retrieval, schema: Schema, dense: Sequence[str]) -> None:
    """Raise if the query reads what it is to predict: the item's side, or its history's future."""
    label, history = retrieval.label, retrieval.history
    of_items = {x.casefold() for _, x in retrieval.columns(schema, dense, of_items=True)}
    learnt = history and schema.features[history].column_or(history).casefold()
    for name, column in retrieval.columns(schema, dense, of_items=False):
        if column.casefold() in of_items:
            raise ValueError(
                f"tasks.{label}: the query's {name!r} reads the item's column {column!r}, which "
                f"gives the answer away. Remove it, or add it to tasks.{label}.item_features."
            )
        if column.casefold() == learnt and name != history:
            raise ValueError(
                f"features.{name}: it reads all of {column!r}, and so shows each position of "
                f"{history!r} the items that it is to predict. Remove it."
            )
    for name, feature in schema.features.items():
        sides = {x in retrieval.item_features for x in (name, feature.actions or name)}
        if len(sides) > 1:
            raise ValueError(
                f"tasks.{label}.item_features: {feature.actions!r} has the actions of {name!r}. "
                "Name both, or neither."
            )


def _target(label: str, task: TaskConfig, features: Mapping[str, FeatureConfig]) -> str:
    """Return the feature with the item's id. Others on its column are item features."""
    readers = [
        name
        for name, x in features.items()
        if x.column_or(name).casefold() == label.casefold() and not x.bucket_count
    ]
    if not readers:
        raise ValueError(
            f"tasks.{label}: no feature reads the item's id. Add features.{label}, with the table "
            "of the items."
        )
    target = min(readers, key=lambda name: (name != label, name in task.item_features))
    feature = features[target]
    if feature.is_sequence or feature.is_weighted or feature.list_separator or feature.padding_id:
        raise ValueError(f"features.{target}: the label is a single id. Give it only its table.")
    return target


def _history(
    label: str, task: TaskConfig, of_same_ids: Mapping[str, FeatureConfig], model: ModelConfig
) -> str | None:
    sequences = [name for name, x in of_same_ids.items() if x.is_sequence and not x.is_weighted]
    if task.history and isinstance(model, TwoTowerConfig):
        raise ValueError(
            f"tasks.{label}.history: two_tower predicts only the label. Remove it, or use sasrec."
        )
    if task.history and task.history not in sequences:
        raise ValueError(
            f"tasks.{label}.history: {task.history!r} is not an unweighted sequence that shares "
            f"the label's table. {suggest(task.history, sequences) if sequences else 'Add one.'}"
        )
    if task.history or not isinstance(model, SequenceModelConfig):
        return task.history
    if not sequences:
        raise ValueError(
            f"model.name: {model.name} reads a history of items. Add a feature with the label's "
            "table, `pooling: sequence` and a max_length."
        )
    if sequences[1:]:
        raise ValueError(
            f"tasks.{label}.history: {' and '.join(sequences)} all share the label's table. "
            "Name one."
        )
    return sequences[0]


def _seen(
    label: str,
    task: TaskConfig,
    target: FeatureConfig,
    of_same_ids: Mapping[str, FeatureConfig],
    history: str | None,
) -> FeatureConfig | None:
    """Return how to read all the items that were seen: as a feature on that column does, if any."""
    by_column = {feature.column_or(name): feature for name, feature in of_same_ids.items()}
    column = task.seen or (history and of_same_ids[history].column_or(history))
    if not column and len(by_column) > 1:
        raise ValueError(
            f"tasks.{label}.seen: {' and '.join(by_column)} all hold items. Name the column of "
            "those that a user has seen, or none."
        )
    column = column or next(iter(by_column), NONE)
    if column == NONE:
        return None
    if column.casefold() == label.casefold():
        raise ValueError(f"tasks.{label}.seen: it cannot be the label. Name a history, or none.")
    written = by_column.get(column) or next(iter(by_column.values()), target)
    notation = (
        {"separator", "padding", "weight_separator"} if column in by_column else {"separator"}
    )
    return FeatureConfig(table=target.table, column=column, **written.model_dump(include=notation))
