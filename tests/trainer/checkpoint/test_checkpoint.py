import pytest
import torch
from safetensors.torch import load_file

from tests.support.plain import Plain
from tests.support.runs import ALONE, plan_for, run, with_host_rows
from tests.support.samples import click_config, load_splits, read_all, sharded, tiered
from trainer.checkpoint.tensor_file import read_file
from trainer.checkpoint.whole_tensors import read_dense, read_manifest, read_table
from trainer.io.folder import Folder

ADAPTIVE = {"sparse": {"name": "rowwise_adagrad"}, "dense": {"name": "adam"}}


def stored_ids(folder, layer, table):
    chunks = [load_file(folder.parent / chunk.file) for chunk in layer if chunk.table == table]
    return sorted(row for chunk in chunks for row in chunk["ids"].tolist())


@pytest.mark.parametrize("sharding", ["row_wise", "data_parallel"])
def test_only_touched_rows_are_stored_once_each_by_their_number(ranks, clicks_file, sharding):
    tables = sharded(sharding)
    tables["user"]["rows"] = 100_000
    config = click_config(clicks_file, tables=tables, optimizer=ADAPTIVE)
    folder = run(ranks, 3, config, 17).checkpoint
    manifest = read_manifest(folder)

    (layer,) = manifest.layers
    touched = set(read_all(config)["bags1"].flatten().to_pylist())
    assert stored_ids(folder, layer, "user") == sorted(touched)
    chunks = [load_file(folder.parent / chunk.file) for chunk in layer]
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


def test_the_safetensors_library_reads_every_file_as_we_do(ranks, clicks_file):
    folder = run(ranks, 1, click_config(clicks_file, optimizer=ADAPTIVE), 3).checkpoint
    for file in read_manifest(folder).files:
        ours = read_file(Folder(folder.parent), file)
        torch.testing.assert_close(load_file(folder.parent / file.file), ours, atol=0, rtol=0)


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_a_delta_has_exactly_the_rows_trained_since_the_last_save(
    group, spread_file, few_clicks, tier
):
    changes = tiered(tier, "device", "device", "device", sharding=["row_wise"])
    config = click_config(spread_file, **changes, data={"valid": few_clicks})
    plan = with_host_rows(plan_for(config, group[1], group[0].device), 5)
    folder = run(*group, config, 29, 30, 33, 35, plan=plan).checkpoint
    batches = list(load_splits(config).loader("train", ALONE).epoch(0))

    spans = batches[:30], batches[30:33], batches[33:35]
    for layer, span in zip(read_manifest(folder).layers, spans, strict=True):
        trained = {row for b in span for row in b.ids.split(b.counts.tolist())[1].tolist()}
        assert stored_ids(folder, layer, "user") == sorted(trained)
