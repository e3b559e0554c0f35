"""The hyperparameters that `prepare` writes, as functions of the log's statistics."""

import math
from typing import Any, NamedTuple

FULL_SOFTMAX_ITEMS = 5000  # up to which every item is a negative in every step
BAG_LENGTH = 20  # of a history that is pooled


class Statistics(NamedTuple):
    """What the settings may depend on."""

    users: int
    items: int
    events: int  # for training
    rows: int  # of train.parquet
    max_length: int
    has_times: bool


class Settings(NamedTuple):
    """The keys of a config that do not follow from the columns."""

    table: dict[str, Any]  # of every table
    user_table: dict[str, Any]  # beside those
    item_table: dict[str, Any]
    task: dict[str, Any]
    sections: dict[str, Any]  # whole ones, such as `model`


def sequence_length(long_history: int) -> int:
    """Return a sequence model's max_length. Nine in ten users have at most so many events."""
    return min(50 * math.ceil(long_history / 50), 200)


def next_item(log: Statistics) -> Settings:
    return Settings(
        table={"dim": 64},
        user_table={},
        item_table={},
        task={"negatives": _negatives(log)},
        sections={
            "model": {"name": "hstu" if log.has_times else "sasrec"},  # only hstu reads times
            "train": {"batch_size": 128, "epochs": 100, "early_stopping": {"patience": 5}},
            "optimizer": {
                "sparse": {"name": "rowwise_adagrad", "lr": 0.05},
                "dense": {"name": "adam", "lr": 0.001},
            },
        },
    )


def retrieval(log: Statistics) -> Settings:
    return Settings(
        table={"dim": 64},
        user_table={"min_count": 5},
        item_table={"min_count": 2},
        task={"negatives": _negatives(log)},
        sections={
            "model": {"name": "two_tower"},
            "train": {"batch_size": 512, "epochs": 20, "early_stopping": {"patience": 2}},
            "optimizer": {
                "sparse": {"name": "rowwise_adagrad", "lr": 0.05},
                "dense": {"name": "adam", "lr": 0.001},
            },
            "checkpoint": {"best": "recall@100"},
        },
    )


def _negatives(log: Statistics) -> int:
    return log.items if log.items <= FULL_SOFTMAX_ITEMS else 1024
