"""An export's tables under updates, against a dict of rows."""

import numpy as np
import pytest
import torch
from safetensors.numpy import save_file

from trainer.core.errors import UserError
from trainer.ops.initializer import initial_rows, table_key
from trainer.serving.lookup_kernels import FEATURE, Pooling, look_up
from trainer.serving.spec import TableEntry
from trainer.serving.tables import CPU, Table, TableUpdate, describe

DIM = 5
ROWS = 3000
SCALE = 1e-3  # some initial values are then too small for fp16's normal numbers
KINDS = ["whole", "sparse", "keyed"]


def opened(folder, kind, precision="fp32"):
    """Return a table in files of unequal sizes, and each id's row and last step in them."""
    rng = np.random.default_rng(0)
    ids = np.arange(ROWS) if kind == "whole" else np.sort(rng.choice(ROWS, 700, replace=False))
    ids -= ROWS // 2 * (kind == "keyed")
    values = rng.normal(size=(len(ids), DIM)) * 10.0 ** rng.integers(-7, 2, (len(ids), 1))
    tensors = {"weights": values.astype({"fp16": "f2"}.get(precision, "f4"))}
    values = tensors["weights"].astype("f4")
    if precision == "int8":
        tensors["weights"] = rng.integers(-127, 128, values.shape, "i1")
        tensors["scale"], tensors["offset"] = rng.random((2, len(ids)), "f4") / 100
        values = tensors["offset"][:, None] + tensors["scale"][:, None] * tensors["weights"]
    seen = rng.integers(40, size=len(ids), dtype="i4")
    tensors |= {} if kind == "whole" else {"ids": ids}
    tensors |= {"last_seen": seen} if kind == "keyed" else {}
    files = []
    for part in (slice(300), slice(300, 301), slice(301, None)):
        files.append(f"{len(files)}.safetensors")
        save_file({name: x[part] for name, x in tensors.items()}, folder / files[-1])
    initial = {"key": hex(table_key(0, "t") % 2**64), "scale": SCALE, "precision": "fp16"}
    entry = TableEntry(
        rows=len(ids) if kind == "keyed" else ROWS,
        dim=DIM,
        ids="keyed" if kind == "keyed" else "direct",
        precision=precision,
        whole=kind == "whole",
        files=files,
        **({"unknown": [7.0] * DIM} if kind == "keyed" else {"initial": initial}),
    )
    return Table.open(folder, "t", entry), dict(
        zip(ids, zip(values, seen, strict=True), strict=True)
    )


def all_ids(kind):
    return np.arange(ROWS) - ROWS // 2 * (kind == "keyed")


def looked_up(table, ids):
    found = np.empty((len(ids), DIM), "f4")
    feature = np.array([(0, Pooling.SUM, False, 0, 0)], FEATURE)
    bags = np.ones((1, len(ids)), "i4"), ids, np.zeros(0, "f4")
    look_up(feature, *describe([table], CPU), *bags, np.array([[found.ctypes.data, DIM]]), len(ids))
    return found


def expected(rows, ids, unknown):
    others = initial_rows(0, "t", SCALE, torch.from_numpy(ids), range(DIM)).half().float().numpy()
    others = others if unknown is None else np.tile(np.float32(unknown), (len(ids), 1))
    return np.array([rows[x][0] if x in rows else others[n] for n, x in enumerate(ids)], "f4")


def updates(kind, rows, count):
    """Yield updates of many sizes, each with the unknown row after it, and keep `rows` in step."""
    rng = np.random.default_rng(1)
    unknown = [7.0] * DIM if kind == "keyed" else None
    for step in range(40, 40 + count):
        ids = np.sort(rng.choice(all_ids(kind), rng.choice([0, 1, 5, 30, 200]), replace=False))
        weights = rng.normal(size=(len(ids), DIM)).astype(rng.choice(["f2", "f4"]))
        rows |= {x: (row, step) for x, row in zip(ids, weights.copy(), strict=True)}
        if kind != "keyed":
            yield TableUpdate(ids, weights), unknown
            continue
        horizon = step - 30, int(rng.choice(all_ids(kind))), 0
        for x in [x for x, (_, seen) in rows.items() if (seen, x) <= horizon[:2]]:
            del rows[x]
        changed = rng.normal(size=DIM).astype("f4") if step % 3 else None
        unknown = unknown if changed is None else changed
        yield TableUpdate(ids, weights, np.full(len(ids), step, "i4"), changed, horizon), unknown


@pytest.mark.parametrize("precision", ["fp32", "fp16", "int8"])
@pytest.mark.parametrize("kind", KINDS)
def test_an_id_reads_its_stored_row_or_else_its_initial_or_unknown_one(tmp_path, kind, precision):
    table, rows = opened(tmp_path, kind, precision)
    ids = np.random.default_rng(2).permutation(all_ids(kind))
    unknown = table.entry.unknown
    np.testing.assert_array_equal(looked_up(table, ids), expected(rows, ids, unknown))


@pytest.mark.parametrize("kind", KINDS)
def test_hundreds_of_updates_stay_few_segments_and_leave_earlier_versions_alone(tmp_path, kind):
    table, rows = opened(tmp_path, kind)
    ids = all_ids(kind)
    versions = []
    for n, (update, unknown) in enumerate(updates(kind, rows, 300)):
        table = table.updated(update)
        update.weights[:] = np.nan  # the caller may reuse its memory
        assert len(table.updates) <= 4
        if n % 20 == 0:
            versions.append((table, expected(rows, ids, unknown)))
    for version, wanted in versions:
        np.testing.assert_array_equal(looked_up(version, ids), wanted)


@pytest.mark.parametrize(
    ("kind", "changes", "fault"),
    [
        ("whole", {"ids": np.array([2, 1])}, "not rising"),
        ("whole", {"ids": np.array([1, ROWS])}, "beyond the table's 3,000"),
        ("whole", {"weights": np.zeros((2, DIM + 1), "f4")}, r"not \[2, 5\]"),
        ("whole", {"horizon": (1, 1, 1)}, "that of a keyed table"),
        ("keyed", {}, "last_seen for each id"),
    ],
)
def test_an_update_that_does_not_fit_is_refused(tmp_path, kind, changes, fault):
    update = {"ids": np.array([1, 2]), "weights": np.zeros((2, DIM), "f4")} | changes
    with pytest.raises(UserError, match=fault):
        opened(tmp_path, kind)[0].updated(TableUpdate(**update))
