from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file

from tests.support.plain import Plain
from tests.support.runs import plan_for, run
from tests.support.samples import click_config, load_splits, read_all, sharded
from trainer.checkpoint.commit import committed, save_checkpoint
from trainer.checkpoint.read import read_dense, read_manifest, read_table
from trainer.errors import RunError
from trainer.peers import Peers
from trainer.trainer import Trainer

ADAPTIVE = {"sparse": {"name": "rowwise_adagrad"}, "dense": {"name": "adam"}}


@pytest.mark.parametrize("sharding", ["row_wise", "data_parallel"])
def test_only_touched_rows_are_stored_once_each_by_their_number(ranks, clicks_file, sharding):
    tables = sharded(sharding)
    tables["user"]["rows"] = 100_000
    config = click_config(clicks_file, tables=tables, optimizer=ADAPTIVE)
    folder = run(ranks, 3, config, 17).checkpoint
    manifest = read_manifest(folder)

    chunks = [load_file(folder / chunk.file) for chunk in manifest.chunks if chunk.table == "user"]
    touched = set(read_all(config)["bags1"].flatten().to_pylist())
    assert sorted(torch.cat([chunk["ids"] for chunk in chunks]).tolist()) == sorted(touched)
    assert all(chunk["sum"].shape == chunk["ids"].shape for chunk in chunks)
    assert {path.suffix for path in folder.iterdir()} == {".json", ".safetensors"}
    assert len({path.stat().st_mode for path in folder.iterdir()}) == 1
    assert (manifest.format, manifest.step) == (1, 17)
    assert manifest.scaling == load_splits(config).scaling
    assert read_dense(folder)["optimizer/top.head.weight/step"] == 17


def test_dense_optimizer_state_is_stored_under_each_weights_name(ranks, clicks_file):
    config = click_config(clicks_file, optimizer={"dense": {"name": "adam"}})
    saved = read_dense(run(ranks, 2, config, 3).checkpoint)
    plain = Plain(config, load_splits(config)).train(3)
    for name, weights in plain.model.named_parameters():
        for kind, state in plain.optimizer.state[weights].items():
            torch.testing.assert_close(
                saved[f"optimizer/{name}/{kind}"], state, atol=1e-7, rtol=1e-3
            )


def test_each_column_shard_keeps_its_own_row_wise_state(ranks, clicks_file):
    config = click_config(clicks_file, tables=sharded("column_wise"), optimizer=ADAPTIVE)
    outcome = run(ranks, 3, config, 5)
    saved = read_table(outcome.checkpoint, "item")["sum"]
    states = {
        s.columns.start: t["sum"] for w in outcome.held for s, t in w.items() if s.table == "item"
    }
    assert len(states) == 3
    assert not torch.equal(states[0], states[4])
    assert all(torch.equal(saved[:, column], state) for column, state in states.items())


def test_a_large_shard_is_cut_into_bounded_chunks(tmp_path, clicks_file):
    config = click_config(clicks_file, tables={"user": {"rows": 50_000}})
    trainer = Trainer(config, plan_for(config, 1), load_splits(config), Peers(torch.device("cpu")))
    list(trainer.train(17))
    with patch("trainer.checkpoint.write.CHUNK_BYTES", 7 * 24 * 4):
        folder = save_checkpoint(tmp_path, config, None, 17, 1001, trainer.save)
    assert max(chunk.rows for chunk in read_manifest(folder).chunks if chunk.table == "user") == 7
    for shard, tensors in trainer.tables.tensors():
        assert torch.equal(read_table(folder, shard.table)["weights"], tensors["weights"])


def test_a_save_that_fails_leaves_the_last_checkpoint_and_can_be_repeated(tmp_path):
    def fail(folder):
        (folder / "half.safetensors").touch()
        raise OSError("disk full")

    config = click_config("unused", checkpoint={"keep": 1})
    first = save_checkpoint(tmp_path, config, None, 9, 0, lambda folder: [])
    with pytest.raises(RunError, match=r"cannot write the checkpoint .*10: disk full"):
        save_checkpoint(tmp_path, config, None, 10, 0, fail)
    assert list(tmp_path.iterdir()) == committed(tmp_path) == [first]
    second = save_checkpoint(tmp_path, config, None, 10, 0, lambda folder: [])
    assert list(tmp_path.rglob("*")) == [second, second / "manifest.json"]
