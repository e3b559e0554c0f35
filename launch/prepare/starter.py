"""Writes the config for the prepared files.

The user, the item and the history are known for what they are. `init` judges the other columns, and
writes the whole config for ranking.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from launch.init.roles import IdRole, Roles, find_roles
from launch.init.sample import take_sample
from launch.init.writer import Prepared, starter_config, tables_and_features
from launch.init.yaml_text import comment, flow
from launch.prepare import settings
from launch.prepare.columns import Column
from launch.prepare.labels import Labels
from launch.prepare.request import PrepareRequest
from launch.prepare.samples import SampleWriter
from trainer.core.schema import NONE, FeatureConfig
from trainer.data.config import SPLITS
from trainer.data.discovery.opening import found_files
from trainer.data.sources.options import ReadOptions
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.values import fold
from trainer.io.paths import absolute

HEADER = "# Made by `shardline prepare`"  # by which it knows a folder for its own
ITEMS = "items.parquet"
NOTABLE_REPEATS = 0.05  # the share of events with a seen item, above which the user is told
ACTION_BUCKETS = 16


def config_text(
    request: PrepareRequest, samples: SampleWriter, labels: Labels, folder: Path, notes: list[str]
) -> tuple[str, list[str]]:
    """Return the config of the files in `folder`, as they will lie in the output, and new notes."""
    log = samples.log
    header = f"{HEADER}, from {log.events:,} events of {log.users:,} users and {log.items:,} items."
    output = absolute(request.output).rstrip("/")
    splits = {split: [f"{output}/{split}.parquet"] for split in SPLITS}
    train = str(folder / "train.parquet")
    if request.task == "ranking":
        text, new = _ranking(samples, labels, train, splits)
    else:
        text, new = _retrieval(request, samples, train, splits, f"{output}/{ITEMS}")
    return "\n".join([header, *map(comment, notes + new), text]), new


def _ranking(
    samples: SampleWriter, labels: Labels, train: str, splits: dict[str, list[str]]
) -> tuple[str, list[str]]:
    outcomes = dict.fromkeys(labels.inputs, "a label is made from it")
    if samples.log.action:
        outcomes.setdefault(samples.log.action.name, "it is what the user did with this very item")
    roles = _known_roles(samples)
    outcomes = {x: why for x, why in outcomes.items() if x not in (*labels.names, *roles.ids)}
    prepared = Prepared(labels.names, splits, roles, left_out=[*outcomes, samples.names.actions])
    text, notes = starter_config([train], [], ReadOptions(), prepared)
    return text, [f"{name!r} is no input: {why}." for name, why in outcomes.items()] + notes


def _retrieval(
    request: PrepareRequest,
    samples: SampleWriter,
    train: str,
    splits: dict[str, list[str]],
    items: str,
) -> tuple[str, list[str]]:
    """Write the config of `retrieval` or `next_item`, whose label is the item."""
    log = samples.log
    counts = samples.counts
    statistics = settings.Statistics(
        users=log.users,
        items=log.items,
        events=counts.training_events,
        rows=counts.rows["train"],
        max_length=samples.max_length,
        has_times=bool(log.time),
    )
    is_sequence = request.task == "next_item"
    chosen = (settings.next_item if is_sequence else settings.retrieval)(statistics)
    roles = _known_roles(samples)
    if not is_sequence:
        roles = _with_attributes(request, samples, train)
    notes = roles.notes + _unused_notes(request, samples)

    data: dict[str, Any] = {split: paths[0] for split, paths in splits.items()}
    data["derive"] = {name: part.sql for name, part in roles.derived.items()}
    data["types"] = {name: x for part in roles.derived.values() for name, x in part.types.items()}
    data |= {"label": log.item.name, "dense": roles.dense}
    sections = dict(chosen.sections)
    data |= sections.pop("data", {})
    of_items = {column.name for column in log.sources.attributes_of("item")}
    of_items |= {name for name, part in roles.derived.items() if part.column in of_items}
    task: dict[str, Any] = {"kind": "retrieval", "items": items}
    task["item_features"] = [name for name in (*roles.ids, *roles.dense) if name in of_items]
    task["seen"] = samples.names.seen
    repeats = counts.repeats / counts.training_events
    if repeats > NOTABLE_REPEATS:
        notes.append(
            f"In {repeats:.0%} of the training events, a user returns to an item. Seen items are "
            "not recommended, so such events count as misses. To recommend them too, give the "
            "task `seen: none`."
        )
    task |= chosen.task

    def table_keys(table: str) -> dict[str, Any]:
        own = {log.user.name: chosen.user_table, log.item.name: chosen.item_table}
        return chosen.table | own.get(table, {})

    lines = [
        *_block("data", data),
        "tasks:",
        *(f"  {line}" for line in _block(log.item.name, task)),
        *tables_and_features(roles.ids, table_keys),
        *(line for name, keys in sections.items() for line in _block(name, keys)),
    ]
    return "\n".join(lines) + "\n", notes


def _known_roles(samples: SampleWriter) -> Roles:
    names = samples.names
    dense = [name for name in (names.prior, names.prior_mean, names.item_prior) if name]
    return Roles(dense, _known_ids(samples), derived={}, notes=[])


def _known_ids(samples: SampleWriter) -> dict[str, IdRole]:
    """Return the features of the user, the item and the history."""
    log = samples.log
    names = samples.names
    item = log.item.name
    ids = {}

    def add(name: str, distinct: int, column: Column | None, **keys: Any) -> None:
        # Training would otherwise ask whether texts such as a|b are lists, or 7:1 has a weight.
        if column and not column.is_number:
            keys["weight_separator" if "pooling" in keys else "separator"] = NONE
        feature = FeatureConfig(**keys)
        is_list = "pooling" in keys
        ids[name] = IdRole(np.empty(0, np.int64), distinct, is_list, feature, None, False)

    history = {"padding": NONE, "max_length": samples.max_length}
    if samples.task != "next_item":
        add(log.user.name, log.users, log.user, table=log.user.name)
        add(item, log.items, log.item, table=item)
        add(names.history, log.items, log.item, table=item, pooling="mean", **history)
        return ids
    history["pooling"] = "sequence"
    add(item, log.items, log.item, table=item)
    beside = {"times": names.times or None, "actions": names.actions or None}
    beside["time_unit"] = log.time_unit()
    add(names.history, log.items, log.item, table=item, **history, **beside)
    if log.action:
        buckets = ACTION_BUCKETS if samples.has_amounts else None
        distinct = buckets or samples.actions
        add(names.actions, distinct, log.action, table=names.actions, buckets=buckets, **history)
    return ids


def _with_attributes(request: PrepareRequest, samples: SampleWriter, train: str) -> Roles:
    """Return the roles of all that is known when a request comes, and of the items' attributes."""
    sources = samples.log.sources
    columns = [*sources.attributes_of("user"), *sources.attributes_of("item")]
    columns += filter(None, map(sources.events.column, request.context))
    no_labels = Encoder((), (), ())
    files = found_files([train], ReadOptions(), no_labels, "--output", lambda _: None)
    sample = take_sample(files, no_labels)
    inputs = {column.name for column in columns}
    unused = [name for name in sample.columns if name not in inputs]
    return find_roles(sample, [], None, _known_roles(samples), unused)


def _unused_notes(request: PrepareRequest, samples: SampleWriter) -> list[str]:
    sources = samples.log.sources
    used = {fold(name) for name in (*request.named_columns.values(), *request.context)}
    of_events = [column for column in sources.events.columns if fold(column.name) not in used]
    if request.task == "next_item":
        unused = [*of_events, *sources.attributes_of("user"), *sources.attributes_of("item")]
        why = "a sequence model reads only the history"
    else:
        unused = of_events
        why = "a request may not know them. Name those that it does with --context"
    return [f"These are in the files, but no inputs: {_listed(unused)}, as {why}."] * bool(unused)


def _listed(columns: Iterable[Column]) -> str:
    return ", ".join(repr(column.name) for column in columns)


def _block(name: str, keys: dict[str, Any]) -> Iterator[str]:
    """Yield a mapping's lines, one for each key that is not empty."""
    yield f"{flow(name)}:"
    yield from (f"  {flow(key)}: {flow(x)}" for key, x in keys.items() if x not in ("", [], {}))
