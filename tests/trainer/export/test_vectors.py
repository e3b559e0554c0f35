"""A table as Parquet."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.trainer.checkpoint.test_checkpoint import stored_ids
from trainer.checkpoint.whole_tensors import read_table
from trainer.core.errors import UserError
from trainer.data.discovery.listing import Listed
from trainer.data.sources.options import ReadOptions
from trainer.data.transforms.parsing.ids import bags
from trainer.export.vectors import distinct_ids, write_vectors


def vectors(trained, name, ids, tmp_path):
    stored = trained.saved.sparse_store(name)
    trained.saved.restore([stored])
    write_vectors(stored, ids, False, tmp_path / "vectors.parquet")
    found = pq.read_table(tmp_path / "vectors.parquet").to_pydict()
    expected = read_table(trained.checkpoint, name)["weights"][found["row"]].float()
    assert torch.equal(torch.tensor(found["embedding"]), expected)
    return found


def listed(paths):
    return [Listed(path, outright=True) for path in paths]


def test_exported_vectors_without_ids_are_the_trained_rows(trained, tmp_path):
    found = vectors(trained, "tag", None, tmp_path)
    assert (found["row"], set(found["trained"])) == ([*range(30)], {True})


def test_exported_vectors_list_each_id_once_with_its_row_and_trained_flag(trained, tmp_path):
    config = trained.saved.config
    ids = distinct_ids(
        config, "user", listed([*config.data.valid, *config.data.train]), ReadOptions()
    )
    found = vectors(trained, "user", ids, tmp_path)
    seen = set(pq.read_table(config.data.train[0])["user"].drop_null().to_pylist())
    assert found["id"] == sorted(seen | set(trained.rows["user"].drop_null().to_pylist()))
    rows = bags(pa.array(found["id"]), config.features["user"], config.tables["user"])
    assert found["row"] == rows.flatten().to_pylist()
    layers = trained.saved.manifest.layers
    saved = {row for x in layers for row in stored_ids(trained.checkpoint, x, "user")}
    assert found["trained"] == [row in saved for row in found["row"]]
    assert set(found["trained"]) == {True, False}


def test_ids_come_from_whichever_of_the_tables_features_a_file_has(trained, tmp_path):
    config, paths = trained.saved.config, [str(tmp_path / n) for n in ("a.csv", "b.parquet")]
    (tmp_path / "a.csv").write_text("title,item\nx, item-1 \ny,7.0\nz,\n")
    pq.write_table(pa.table({"history": [[7, 8], None], "recent": [[], [9]]}), paths[1])
    assert distinct_ids(config, "item", listed(paths), ReadOptions())["id"].to_pylist() == [
        "7",
        "8",
        "9",
        "item-1",
    ]
    with pytest.raises(UserError, match="has no column 'user'"):
        distinct_ids(config, "user", listed(paths), ReadOptions())
