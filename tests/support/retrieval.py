"""A small log of sessions with a pattern to learn, and configs that retrieve from it."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.samples import merged
from trainer.config import Config

ITEMS = 40
MODELS = {
    "two_tower": {"name": "two_tower", "query": [12], "item": [], "dropout": 0.2},
    "sasrec": {"name": "sasrec", "heads": 2},
    "hstu": {"name": "hstu", "heads": 2},
}


def item_name(item):
    return f"item-{item}"


def item_columns(items):
    return {
        "item": [item_name(item) for item in items],
        "genres": [[int(item) % 3, 3 + int(item) % 4][: item % 3] for item in items],
        "price": [None if item % 7 == 0 else 1.5 * item for item in items],
    }


def sessions(rows, seed=0):
    """Each item is mostly followed by the next one. Some histories are empty, and some long."""
    rng = np.random.default_rng(seed)
    walks = [
        (rng.zipf(1.3) + np.cumsum(rng.choice([1, 1, 1, 5], n))) % ITEMS
        for n in rng.integers(1, 9, size=rows)
    ]
    columns = {
        "user": rng.integers(30, size=rows),
        "hour": rng.random(rows),
        "history": [[item_name(item) for item in walk[:-1]] for walk in walks],
        "when": [np.cumsum(rng.zipf(1.2, len(walk) - 1) % 10**7).tolist() for walk in walks],
        "rating": [rng.integers(5, size=len(walk) - 1).tolist() for walk in walks],
        "importance": rng.integers(4, size=rows) / 2,
    }
    return pa.table(columns | item_columns([walk[-1] for walk in walks]))


def write_sessions(folder, rows=300):
    """Write the three splits, and a catalogue that has two items more than they do."""
    for seed, split in enumerate(["train", "valid", "test"]):
        pq.write_table(
            sessions(rows if split == "train" else 90, seed), folder / f"{split}.parquet"
        )
    pq.write_table(pa.table(item_columns(range(ITEMS + 2))), folder / "items.parquet")
    return folder


def retrieval_tree(folder, model="sasrec", /, **changes):
    """two_tower has features on both sides, and hstu has times and actions."""
    tree = {
        "data": {split: str(folder / f"{split}.parquet") for split in ("train", "valid", "test")}
        | {"label": "item", "dense": ["hour"]},
        "tasks": {
            "item": {"kind": "retrieval", "items": str(folder / "items.parquet"), "negatives": 11}
        },
        "tables": {
            "item": {"dim": 8, "init_scale": 0.3},
            "user": {"rows": 31, "dim": 6, "init_scale": 0.3},
        },
        "features": {
            "history": {"table": "item", "pooling": "sequence", "max_length": 5},
            "user": {"table": "user"},
            "item": {"table": "item"},
        },
        "model": MODELS.get(model, {"name": model}),
        "train": {"batch_size": 23, "precision": "fp32", "compile": False},
        "optimizer": {"sparse": {"name": "sgd", "lr": 0.02}, "dense": {"name": "sgd", "lr": 0.01}},
    }
    more = {
        "two_tower": {
            "data": {"dense": ["price", "hour"]},
            "tasks": {"item": {"item_features": ["genres", "price"]}},
            "tables": {"genre": {"rows": 7, "dim": 5, "ids": "direct", "init_scale": 0.3}},
            "features": {"genres": {"table": "genre", "pooling": "mean"}},
        },
        "hstu": {
            "tables": {"rating": {"rows": 5, "dim": 4, "ids": "direct", "init_scale": 0.3}},
            "features": {
                "history": {"times": "when", "actions": "rating"},
                "rating": {"table": "rating", "pooling": "sequence", "max_length": 5},
            },
        },
    }
    return merged(merged(tree, more.get(model, {})), changes)


def retrieval_config(folder, model="sasrec", /, **changes):
    return Config.model_validate(retrieval_tree(folder, model, **changes))
