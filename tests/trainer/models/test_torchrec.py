"""TorchRec's modules on Shardline's inputs, and Shardline's tables in TorchRec's collection."""

import pyarrow.parquet as pq
import pytest
import torch

import shardline
from tests.support.plain import Plain
from tests.support.runs import assert_matches_plain, run
from tests.support.samples import SEQUENCE, click_config, load_splits, sharded, write_clicks
from tests.support.scoring import Trained
from tests.support.tasks import dense_of
from trainer.core.errors import UserError

DLRM = {
    "model": {"name": "examples.torchrec_dlrm:TorchRecDlrm"},
    "tables": sharded("row_wise", "table_wise", dim=8),
}


def jagged(path, torchrec):
    model = {"name": "tests.support.own_losses:Jagged", "bottom": None, "top": None}
    return click_config(path, model=model | {"torchrec": torchrec}, features=SEQUENCE)


def test_torchrecs_dlrm_trains_unchanged_and_scores_alike_on_the_tables_handed_back(
    ranks, clicks_file
):
    config = click_config(clicks_file, **DLRM)
    outcome = run(ranks, 3, config, 10)
    plain = assert_matches_plain(outcome, config, 10)

    model, rows = shardline.load(outcome.checkpoint, device="cpu"), pq.read_table(clicks_file)[:61]
    dlrm = Trained(outcome.checkpoint).saved.model().dlrm
    assert type(dlrm).__module__ == "torchrec.models.dlrm"
    dlrm.sparse_arch.embedding_bag_collection = model.embedding_bag_collection()
    dense, *_ = next(plain.batches("valid"))
    scores = dlrm(dense, model.keyed_jagged_tensor(rows)).sigmoid()[:, 0]
    assert scores.tolist() == pytest.approx(model.predict(rows)["score"].to_pylist(), abs=1e-6)


def test_jagged_tensors_train_as_the_padded_sequences_do(ranks, clicks_file):
    padded = jagged(clicks_file, torchrec=False)
    plain = Plain(padded, load_splits(padded)).train(5)
    assert_matches_plain(run(ranks, 1, jagged(clicks_file, True), 5), padded, plain=plain)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["dlrm", "jagged"])
def test_torchrecs_types_stay_in_the_graph(gpu_ranks, clicks_file, name):
    config = click_config(clicks_file, **DLRM) if name == "dlrm" else jagged(clicks_file, True)
    config = config.model_copy(update={"train": config.train.model_copy(update={"compile": True})})
    assert gpu_ranks.run(1, lambda comm: dense_of(config, comm).warning) == [None]
    assert_matches_plain(run(gpu_ranks, 1, config, 20), config, 20, tolerance=1e-4)


@pytest.mark.parametrize(
    "changes",
    [
        {"features": {"history": {"pooling": "sum"}}},
        {"features": {"tags": {"weights": "strength"}}, "tables": {"user": {"rows": None}}},
    ],
    ids=["unweighted", "weighted and partly keyed"],
)
def test_the_collection_pools_each_hashed_feature_as_the_model_does(tmp_path, changes):
    config = click_config(write_clicks(tmp_path / "rows.parquet", 61), **changes)
    model = shardline.load(Trained.alone(config, 1).checkpoint, device="cpu", batch_size=20)
    collection = model.embedding_bag_collection()
    assert collection.is_weighted() == ("tables" in changes)
    found = collection(model.keyed_jagged_tensor(pq.read_table(config.data.train[0]))).to_dict()
    plain = Plain(config, load_splits(config)).train(1)
    dense, bags, *_ = next(plain.batches("valid"))
    expected = plain.inputs(dense, plain.with_rows(bags)).features
    if "tables" in changes:
        del expected["user"]
    torch.testing.assert_close(found, expected)


def test_a_model_with_only_keyed_tables_has_no_collection(tmp_path):
    tables = {name: {"rows": None, "ids": "hash"} for name in sharded("auto")}
    config = click_config(write_clicks(tmp_path / "rows.parquet", 61), tables=tables)
    with pytest.raises(UserError, match="tables are keyed"):
        shardline.load(Trained.alone(config, 1).checkpoint, device="cpu").embedding_bag_collection()
