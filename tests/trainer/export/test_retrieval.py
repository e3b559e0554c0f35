"""A retrieval model's export, in FAISS and through `Export`."""

import json
import subprocess
import sys
from functools import cache

import faiss
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.command import ROOT
from tests.support.recommending import CATALOGUE, MODELS, Retriever, assert_lists
from tests.support.retrieval import retrieval_config, write_sessions
from tests.trainer.export.test_export import WITHOUT_TRAINING, export, spec_of
from trainer.export.export import files_of
from trainer.serving.export import Export


@pytest.fixture(scope="module")
def exports(retrievers, tmp_path_factory):
    return cache(lambda name: export(retrievers(name), tmp_path_factory.mktemp(name) / "model"))


@pytest.mark.parametrize("name", MODELS)
def test_faiss_gives_the_top_10_of_recommend(retrievers, exports, name):
    trained, folder = retrievers(name), exports(name)
    items = pq.read_table(folder / "item_vectors.parquet")
    vectors = np.array(items["embedding"].to_pylist(), "f4")
    index = faiss.IndexFlatIP(vectors.shape[1])
    index.add(vectors)
    served = Export.open(folder)
    scores, places = index.search(served.queries(trained.queries), 10)

    expected = trained.model.recommend(trained.queries, include_seen=True)
    assert np.array(items["id"])[places].tolist() == expected["items"].to_pylist()
    np.testing.assert_allclose(scores, expected["scores"].to_pylist(), atol=1e-5)
    seen = trained.rows["history"].to_pylist()
    assert_lists(served.recommend(trained.queries), trained.expected, seen)
    for n in range(10):  # histories of several lengths, which are padded to no more
        alone = served.recommend(trained.queries.slice(n, 1), top=50, include_seen=True)
        assert_lists(alone, trained.expected[n : n + 1], None, top=50)


def test_an_export_has_only_the_querys_side(exports):
    folder = exports("two_tower")
    spec = spec_of(folder)
    assert (spec["format"], spec["tasks"]) == (2, [{"kind": "retrieval"}])
    assert [feature["name"] for feature in spec["features"]] == ["history", "user"]
    assert (spec["dense"]["columns"], [*spec["tables"]]) == (["hour"], ["item", "user"])
    there = {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}
    assert there == files_of((folder / "spec.json").read_bytes())
    items = pq.read_table(folder / spec["retrieval"]["file"])
    assert items["embedding"].type == pa.list_(pa.float32(), spec["retrieval"]["width"])
    assert len(items) == spec["retrieval"]["items"] == 42
    with pytest.raises(ValueError, match="Use recommend"):
        Export.open(folder).predict(items)


@pytest.mark.slow
def test_derived_columns_of_either_side_and_of_the_seen_items(tmp_path):
    derive = {"cost": "2 * price", "late": "hour > 0.5", "latest": "history[-2:]"}
    changes = {
        "data": {"derive": derive, "dense": ["late", "cost"]},
        "tasks": {"item": {"item_features": ["genres", "cost"], "seen": "latest"}},
        "features": {"history": None},
    }
    trained = Retriever.of(retrieval_config(write_sessions(tmp_path, 90), "two_tower", **changes))
    folder = export(trained, tmp_path / "model", ram=0)
    assert spec_of(folder)["derive"].keys() == {"late", "latest"}
    assert [*spec_of(folder)["tables"]] == ["user"]
    seen = [history[-2:] for history in trained.rows["history"].to_pylist()]
    assert_lists(Export.open(folder).recommend(trained.queries), trained.expected, seen)
    assert_lists(trained.model.recommend(trained.queries, items=CATALOGUE), trained.expected, seen)


def test_a_stored_export_recommends_as_its_model_did():
    """The commit that documented recommend wrote these files. Never write them anew."""
    folder = ROOT / "tests/trainer/export/format2_retrieval"
    rows = pq.read_table(folder / "rows.parquet")
    found = Export.open(folder / "export").recommend(rows)
    assert found["items"].to_pylist() == rows["items"].to_pylist()
    np.testing.assert_allclose(found["scores"].to_pylist(), rows["scores"].to_pylist(), atol=1e-5)


@pytest.mark.slow
def test_the_exported_script_recommends_without_the_training_packages(retrievers, exports):
    trained, folder = retrievers("hstu"), exports("hstu")
    files = folder / "score.py", folder, trained.saved.config.data.valid[0]
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TRAINING, *files], text=True)
    found = pa.Table.from_pylist(list(map(json.loads, printed.splitlines())))
    assert_lists(found, trained.expected, trained.rows["history"].to_pylist())
