"""A model that has trained on vectors, padded lists and pairs, as files may have them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.samples import click_config, clicks, found, merged

NOTATIONS = {
    "data": {"dense": ["taste", "price"]},
    "features": {
        "history": {"separator": "|", "weight_separator": ":"},
        "tags": {"padding": -1, "max_length": 3},
        "genres": {"table": "item", "separator": "|"},
    },
}


def notated_clicks(rows, seed=0):
    table = clicks(rows, seed)
    rng = np.random.default_rng(seed)
    pairs = zip(table["history"].to_pylist(), table["dwell"].to_pylist(), strict=True)
    columns = {
        "history": ["|".join(f"{x}:{w:.3f}" for x, w in zip(*row, strict=True)) for row in pairs],
        "tags": [ids + [-1] * (6 - len(ids)) for ids in table["tags"].to_pylist()],
        "genres": [
            "|".join(rng.choice(["Drama", "Sci Fi", "War"], 1 + n % 3)) for n in range(rows)
        ],
        "taste": [None if n % 9 == 0 else rng.normal(size=5).tolist() for n in range(rows)],
    }
    return pa.table({name: table[name] for name in table.column_names} | columns)


def notated_config(folder, **changes):
    pq.write_table(notated_clicks(300), folder / "train.parquet")
    pq.write_table(notated_clicks(100, seed=1), folder / "valid.parquet")
    changes = merged(merged(NOTATIONS, {"data": {"valid": str(folder / "valid.parquet")}}), changes)
    config = click_config(folder / "train.parquet", **changes)
    return config.model_copy(update={"data": found(config).spec.data})
