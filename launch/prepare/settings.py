"""The hyperparameters that `prepare` writes, as functions of the log's statistics."""

import math
from typing import Any, NamedTuple

from launch.init.writer import batch_size_for

FULL_SOFTMAX_ITEMS = 5000  # up to which every item is a negative in every step
SPARSE_EVENTS = 50  # an item's mean events, below which a model soon learns its rows by heart
# A sequence model takes so many epochs: more of a small log, and fewer of a huge one.
EPOCHS = 20
LEAST_STEPS = 1300
MOST_EVENTS = 200_000_000
BAG_LENGTH = 20  # of a history that is pooled


class Statistics(NamedTuple):
    """What the settings may depend on."""

    users: int
    items: int
    events: int  # for training
    rows: int  # of train.parquet
    max_length: int
    has_times: bool


class Hyperparameters(NamedTuple):
    """The keys of a config that do not follow from the columns."""

    table: dict[str, Any]  # of every table
    user_table: dict[str, Any]  # beside those
    item_table: dict[str, Any]
    task: dict[str, Any]
    sections: dict[str, Any]  # whole ones, such as `model`, and any more keys of `data`


def sequence_length(long_history: int) -> int:
    """Return a sequence model's max_length. Nine in ten users have at most so many events."""
    return min(50 * math.ceil(long_history / 50), 200)


def next_item(log: Statistics) -> Hyperparameters:
    """Both recipes were tuned on validation: on Amazon Beauty, which is sparse, and on ML-1M."""
    is_sparse = log.events < SPARSE_EVENTS * log.items
    batch_size = 256 if log.max_length <= 50 else 128
    enough_epochs = min(math.ceil(LEAST_STEPS * batch_size / log.rows), 3 * EPOCHS)
    epochs = min(max(EPOCHS, enough_epochs), math.ceil(MOST_EVENTS / log.events))
    task = {"negatives": log.items if log.items <= FULL_SOFTMAX_ITEMS else 4096}
    name = "hstu" if log.has_times else "sasrec"  # only hstu reads times
    return Hyperparameters(
        table={"dim": 128},
        user_table={},
        item_table={},
        task=task | ({"temperature": 0.07} if is_sparse else {}),
        sections={
            "model": {"name": name, "heads": 2, "dropout": 0.5 if is_sparse else 0.1},
            "train": {
                "batch_size": batch_size,
                "epochs": epochs,
                "early_stopping": {"patience": 5},
            },
            "optimizer": {
                "sparse": {
                    "name": "rowwise_adagrad",
                    "lr": 0.05 if is_sparse else 0.1,
                    "schedule": {"decay": "linear"},
                },
                "dense": {
                    "name": "adam",
                    "lr": 0.001 if is_sparse else 0.005,
                    "schedule": {"decay": "linear"},
                },
            },
        },
    )


def retrieval(log: Statistics) -> Hyperparameters:
    """It was tuned on MovieTweetings' validation split."""
    task = {
        "negatives": log.items if log.items <= FULL_SOFTMAX_ITEMS else 1024,
        "temperature": 0.15,
    }
    # In the order of time, the model ends on what is popular now. A batch's other labels are then
    # popular too, and as negatives they would cancel that.
    in_order = log.has_times
    return Hyperparameters(
        table={"dim": 64},
        user_table={"min_count": 5},
        item_table={"min_count": 2},
        task=task | ({"in_batch": False} if in_order else {}),
        sections={
            "data": {"shuffle": False} if in_order else {},
            "model": {"name": "two_tower", "dropout": 0.1},
            "train": {
                "batch_size": batch_size_for(log.rows),
                "epochs": 10,
                "early_stopping": {"patience": 2},
            },
            "optimizer": {
                "sparse": {"name": "rowwise_adagrad", "lr": 0.1},
                "dense": {"name": "adagrad", "lr": 0.01},
            },
            # Nearly all of a small catalogue is among any model's top 100.
            "checkpoint": {"best": "recall@100" if log.items > 1000 else "ndcg@10"},
        },
    )
