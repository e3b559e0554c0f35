"""Small data sets and configs."""

import shutil
from itertools import cycle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from trainer.config import Config
from trainer.data.discovery.finding import find_data
from trainer.data.discovery.opening import checked_files
from trainer.data.loader.loaders import Loaders
from trainer.data.preparation.prepare import prepare
from trainer.data.records.collation import Collator
from trainer.data.records.records import Records
from trainer.data.sources.options import ReadOptions
from trainer.data.splits import Splits
from trainer.data.transforms.encoder import Encoder
from trainer.models.build import BUILT_IN

RANKERS = [name for name in BUILT_IN if name not in ("two_tower", "sasrec")]  # these only retrieve
PIPELINES = {
    "serial": {"pipeline": "serial"},
    "sync": {"pipeline": "sync"},
    "semi_sync": {"pipeline": "semi_sync"},
    "delayed": {"pipeline": "semi_sync", "semi_sync": {"delay_dense": True}},
}
MIXED = ("row_wise", "data_parallel", "table_wise", "table_row_wise")
# At the click config's own rates, one stale lookup moves a weight by less than any tolerance.
BRISK = {"sparse": {"lr": 10}, "dense": {"lr": 0.3}}
# For runs of hundreds of steps, in which rounding would sooner or later flip a ReLU.
SMOOTH = {"bottom": [], "top": []}
# Changes to the click config's features. The item table then serves a sequence and a pooled id.
SEQUENCE = {"history": {"pooling": "sequence", "max_length": 4}}
UNPOOLED = SEQUENCE | {"tags": {"weights": "strength"}}


def clicks(rows, seed=0, spread=1):
    """Ids of every kind, with nulls, empty bags and repeats, and a label that follows them."""
    rng = np.random.default_rng(seed)
    users, items, tags = 60 * spread, 40 * spread, 30 * spread
    user, item = rng.integers(users, size=rows), rng.integers(items, size=rows)
    price = rng.random(rows)
    logit = 2 * (user % 2) - 1.5 * (item % 3 == 0) + price - 1
    table = pa.table(
        {
            "label": (rng.random(rows) < 1 / (1 + np.exp(-logit))).astype(np.int8),
            "price": pa.array(price * 100, mask=rng.random(rows) < 0.1),
            "user": pa.array(user, mask=rng.random(rows) < 0.05),
            "item": [f"item-{i}" for i in item],
            "history": [
                [f"item-{i}" for i in rng.integers(items, size=n)]
                for n in rng.integers(6, size=rows)
            ],
            "tags": [rng.integers(tags, size=n).tolist() for n in rng.integers(5, size=rows)],
            "flag": rng.integers(2, size=rows),
        }
    )
    more = {
        "liked": (rng.random(rows) < 0.2 + 0.5 * (item % 2)).astype(np.int8),
        "importance": rng.integers(4, size=rows) / 2,
        "dwell": [rng.random(len(ids)).tolist() for ids in table["history"].to_pylist()],
        "strength": [rng.normal(size=len(ids)).tolist() for ids in table["tags"].to_pylist()],
    }
    return pa.table(dict(zip(table.column_names, table.columns, strict=True)) | more)


def write_clicks(path, rows, seed=0, spread=1):
    pq.write_table(clicks(rows, seed, spread), path)
    return str(path)


def merged(tree, changes):
    """Return `tree` with nested dictionaries of changes laid over it."""
    return tree | {
        key: merged(tree[key], value) if isinstance(value, dict) and key in tree else value
        for key, value in changes.items()
    }


def copy_of(path):
    """Return a hidden file with the same rows, as a run may not validate on a training file."""
    path = Path(path)
    if not path.is_file():
        return f"{path}.valid.parquet"
    copy = path.parent / ".valid" / path.name
    if not (copy.exists() and copy.read_bytes() == path.read_bytes()):
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)
    return str(copy)


def click_tree(path, **changes):
    """Odd widths, a shared table, both poolings and a table of two rows."""
    tree = {
        "data": {"train": str(path), "valid": copy_of(path), "label": "label", "dense": ["price"]},
        "tables": {
            "user": {"rows": 101, "dim": 24, "init_scale": 0.3},
            "item": {"rows": 50, "dim": 10, "init_scale": 0.3},
            "tag": {"rows": 37, "dim": 5, "init_scale": 0.3, "ids": "direct"},
            "flag": {"rows": 2, "dim": 8, "init_scale": 0.3, "ids": "direct"},
        },
        "features": {
            "history": {"table": "item", "pooling": "mean"},
            "user": {"table": "user"},
            "tags": {"table": "tag"},
            "item": {"table": "item"},
            "flag": {"table": "flag", "pooling": "mean"},
        },
        "model": {"bottom": [8], "top": [16]},
        "train": {"batch_size": 61, "precision": "fp32", "compile": False},
        "optimizer": {"sparse": {"name": "sgd", "lr": 0.5}, "dense": {"name": "sgd", "lr": 0.1}},
    }
    return merged(tree, changes)


def click_config(path, **changes):
    return Config.model_validate(click_tree(path, **changes))


def sharded(*types, **alike):
    """Changes that give the click config's tables these sharding types, or all the same one."""
    names = ["user", "item", "tag", "flag"]
    return {name: {"sharding": types[i % len(types)]} | alike for i, name in enumerate(names)}


def tiered(*tiers, cache_rows=8, sharding=("table_wise",), **changes):
    """Changes for clicks of spread 5: small batches, whose rows are few beside the tables'."""
    rows = {"user": 300, "item": 400, "tag": 150, "flag": 2}
    tables = {
        name: table | {"rows": rows[name], "storage": tier, "cache_rows": cache_rows}
        for (name, table), tier in zip(sharded(*sharding).items(), cycle(tiers))
    }
    # This budget leaves a disk table no host cache, and no room for a host table.
    storage = {} if "host" in tiers else {"host_gb": 1e-9}
    return merged({"tables": tables, "train": {"batch_size": 7}, "storage": storage}, changes)


def keyed(*tiers, sharding=("table_wise",), **changes):
    """Like `tiered`, with three keyed tables that keep admitting and evicting, two of one width."""
    rules = {
        "user": {"min_count": 2, "ttl_steps": 12, "dim": 10},
        "item": {"max_rows": 40},
        "tag": {"ids": "hash", "min_count": 3, "ttl_steps": 33, "max_rows": 30},
    }
    tables = {name: {"rows": None} | rule for name, rule in rules.items()}
    return merged(tiered(*tiers, sharding=sharding, tables=tables), changes)


def found(config, note=print):
    return find_data(config.data_spec, note)


def files_at(entries, encoder, **options):
    return checked_files(list(map(str, entries)), ReadOptions(**options), encoder, "data", print)


class LocalSplits(Splits):
    """Splits that a trainer can be given, in any process. Each worker decodes for itself."""

    def loader(self, split, comm):
        return Loaders(self).loader(split, comm)


def load_splits(config, note=print, **options):
    data = found(config)
    cache = config.data.cache_dir or Path(data.files["train"][0].path).parent / ".cache"
    return LocalSplits(**vars(prepare(data, str(cache), note, **options)))


def batch_of(encoder, samples, size=None, scaling=None):
    """Collate a record batch of the encoder's records."""
    collator = Collator(encoder.layout, scaling, pinned=False)
    (batch,) = collator(Records.of(samples["record"]), [len(samples)], size or 0)
    return batch


def read_all(config, split="train"):
    """A split's encoded samples, in file order."""
    dataset = load_splits(config).datasets[split]
    return pa.concat_batches(list(dataset.read(Encoder.of(found(config).spec), 0, dataset.rows)))


def dense_inputs(config):
    """The model's dense input for all training rows, in file order."""
    splits = load_splits(config)
    dataset, encoder = splits.datasets["train"], Encoder.of(splits.spec).packing()
    samples = pa.concat_batches(list(dataset.read(encoder, 0, dataset.rows)))
    return batch_of(encoder, samples, scaling=splits.scaling).dense.numpy()
