"""Tables that start from vectors or a state dict, are frozen, or have their own rate."""

import shutil
from fractions import Fraction
from unittest.mock import patch

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from pydantic import ValidationError
from safetensors.torch import save_file

from tests.support.plain import Plain
from tests.support.runs import assert_identical, assert_matches_plain, run
from tests.support.samples import (
    MIXED,
    UNPOOLED,
    click_config,
    load_splits,
    merged,
    sharded,
    tiered,
    write_clicks,
)
from tests.support.scoring import Trained
from trainer.checkpoint.pretrained import state_dict
from trainer.checkpoint.pretrained.loading import check_pretrained, load_pretrained
from trainer.checkpoint.whole_tensors import read_manifest, read_table
from trainer.core.errors import UserError
from trainer.core.hashing import hash_rows, text_keys
from trainer.data.discovery.listing import Listed
from trainer.data.sources.options import ReadOptions
from trainer.embeddings.plan import Shard
from trainer.embeddings.storage.device import DenseStore
from trainer.export.export import write_export
from trainer.export.vectors import distinct_ids
from trainer.ops.torchrec_types import EmbeddingBagCollection, EmbeddingBagConfig

ITEMS = [f"item-{n}" for n in range(30)]
ITEM_VECTORS = torch.randn(30, 10, generator=torch.Generator().manual_seed(0)) / 3
TAGS = torch.randn(33, 5, generator=torch.Generator().manual_seed(1)) / 3
ROWWISE = {"sparse": {"name": "rowwise_adagrad", "lr": 0.1, "schedule": {"warmup_steps": 3}}}


def write_vectors(path, ids=ITEMS, vectors=ITEM_VECTORS):
    pq.write_table(pa.table({"id": ids, "embedding": vectors.tolist()}), path)
    return str(path)


def with_sources(folder, spread=1, **changes):
    save_file({"tag": TAGS}, folder / "tags.safetensors")
    tables = {
        "item": {"init_from": write_vectors(folder / "items.parquet")},
        "tag": {"init_from": str(folder / "tags.safetensors")},
    }
    data = write_clicks(folder / "clicks.parquet", 300, spread=spread)
    return click_config(data, **merged({"tables": tables, "optimizer": ROWWISE}, changes))


def plain_from_sources(config):
    plain = Plain(config, load_splits(config))
    rows = hash_rows(text_keys(pa.array(ITEMS)), config.tables["item"].rows)
    for row, vector in zip(rows, ITEM_VECTORS, strict=True):
        plain.tables["item"].data[row] = vector
    plain.tables["tag"].data[: len(TAGS)] = TAGS
    return plain


def loaded(name, rows=None, **table):
    """Return what a table of NaNs holds after loading, and what the user is told."""
    config = click_config("a.parquet", tables={name: table})
    table = config.tables[name]
    rows = rows or range(table.rows)
    weights = torch.full((len(rows), table.dim), torch.nan)
    notes = []
    check_pretrained(config, None, notes.append)
    shard = Shard(name, 0, rows, range(table.dim))
    load_pretrained(config, None, [DenseStore({shard: {"weights": weights}})], admission=None)
    return weights, "".join(notes)


RATES = {"user": {"lr": 0.7}, "flag": {"dim": 24}}  # which would share a backend


@pytest.mark.parametrize(
    ("workers", "frozen", "changes"),
    [
        (1, "tag", {}),
        (2, "item", {"tables": sharded(*MIXED)}),
        (2, "tag", {"tables": sharded("data_parallel")}),
        (2, "item", {"tables": sharded("table_wise", "column_wise", "row_wise", "table_wise")}),
        (2, "tag", {"tables": sharded("row_wise"), "features": UNPOOLED, "model": {"name": "din"}}),
        (1, "item", tiered("device", "host", "host", "device") | {"spread": 5}),
        (2, "tag", tiered("disk", sharding=["row_wise"]) | {"spread": 5}),
    ],
)
def test_sources_rates_and_freezing_give_the_plain_model(ranks, tmp_path, workers, frozen, changes):
    changes = merged(changes, {"tables": RATES | {frozen: {"frozen": True}}})
    config = with_sources(tmp_path, **changes)
    outcome = run(ranks, workers, config, 12, 13, 14)
    assert_matches_plain(outcome, config, plain=plain_from_sources(config).train(14))
    assert set(read_table(outcome.checkpoint, frozen)) == {"weights"}
    for delta in read_manifest(outcome.checkpoint).layers[1:]:
        assert frozen not in {chunk.table for chunk in delta}


def test_a_frozen_table_adds_nothing_to_a_delta_and_a_resume_needs_no_source(ranks, tmp_path):
    config = with_sources(tmp_path, tables={"item": {"frozen": True}}, train={"batch_size": 7})
    whole = run(ranks, 1, config, 9, 10, 11)
    first = run(ranks, 1, config, 9, 10)
    (tmp_path / "items.parquet").unlink()
    (tmp_path / "tags.safetensors").unlink()
    resumed = run(ranks, 1, config, 11, start=first.start())
    assert_identical(resumed, whole)
    _, delta = read_manifest(resumed.checkpoint).layers
    assert {chunk.table for chunk in delta} == {"user", "tag", "flag"}


def test_a_warm_start_keeps_what_it_trained_unless_the_source_is_another(ranks, tmp_path):
    first = run(ranks, 1, with_sources(tmp_path), 3)
    trained = first.tensors()
    save_file({"tag": TAGS[:2] + 1}, other := tmp_path / "other.safetensors")
    (tmp_path / "moved").mkdir()
    moved = shutil.copy(with_sources(tmp_path).tables["item"].init_from, tmp_path / "moved")
    sources = {"item": moved, "tag": str(other)}
    tables = {name: {"frozen": True, "init_from": path} for name, path in sources.items()}
    second = run(ranks, 2, with_sources(tmp_path, tables=tables), 1, start=first.start(False))
    found = second.tensors()
    assert found["item/weights"].equal(trained["item/weights"])
    assert found["tag/weights"].equal(torch.cat([TAGS[:2] + 1, trained["tag/weights"][2:]]))

    thawed = run(ranks, 1, with_sources(tmp_path), 1, start=second.start(False)).tensors()
    assert thawed["item/sum"].any()


def test_an_exported_table_comes_back_without_its_untrained_rows(tmp_path):
    path = write_clicks(tmp_path / "clicks.parquet", 300)
    trained = Trained.alone(click_config(path))
    new_items = write_clicks(tmp_path / "new.parquet", 50, spread=9)
    ids = distinct_ids(trained.saved.config, "item", [Listed(new_items, True)], ReadOptions())
    (folder := tmp_path / "export").mkdir()
    write_export(trained.saved, folder, None, {"item": ids, "tag": None}, 2**30)

    exported = pq.read_table(folder / "item.parquet")
    weights, _ = loaded("item", init_from=str(folder / "item.parquet"))
    rows = exported["row"].to_pylist()
    is_trained = torch.tensor(exported["trained"].to_pylist())
    assert 0 < is_trained.sum() < len(rows)
    before = read_table(trained.checkpoint, "item")["weights"]
    assert weights[rows][is_trained].equal(before[rows][is_trained])
    assert weights[rows][~is_trained].isnan().all()

    weights, _ = loaded("tag", init_from=str(folder / "tag.parquet"))
    assert weights[:30].equal(read_table(trained.checkpoint, "tag")["weights"][:30])
    with pytest.raises(UserError, match="only under --ids"):
        loaded("tag", init_from=str(folder / "tag.parquet"), ids="hash")


def test_text_files_mark_untrained_rows_too_and_files_with_no_usable_row_are_refused(tmp_path):
    path = tmp_path / "vectors.csv"
    path.write_text('id,embedding,Trained\n1,"[1, 1]",True\n2,"[2, 2]",False\n')
    weights, _ = loaded("tag", range(3), dim=2, init_from=str(path))
    assert weights.nan_to_num().tolist() == [[0, 0], [1, 1], [0, 0]]
    path.write_text('id,embedding\n,"[1, 1]"\n')
    with pytest.raises(UserError, match="has an id and a trained vector"):
        loaded("tag", range(3), dim=2, init_from=str(path))


def test_the_last_vector_of_a_row_counts_and_incomplete_rows_are_passed_over(tmp_path):
    (tmp_path / "1.csv").write_text('ID,Embedding\n1,"[1, 1]"\n2,"[2, 2]"\n1,"[3, 3]"\n0,\n')
    write_vectors(tmp_path / "2.parquet", [None, 2], torch.tensor([[4.0, 4], [5, 5]]))
    weights, _ = loaded("tag", range(3), dim=2, init_from=str(tmp_path))
    assert weights.nan_to_num().tolist() == [[0, 0], [3, 3], [5, 5]]


def test_the_user_is_told_how_many_ids_lose_their_vector(tmp_path):
    path = write_vectors(tmp_path / "a.parquet", range(100), torch.ones(100, 24))
    weights, said = loaded("user", init_from=path)
    assert "the 100 vectors" in said
    assert "About 37% of the ids" in said
    assert (~weights[:, 0].isnan()).sum() == pytest.approx(63, abs=7)


def torchrec_state():
    configs = [
        EmbeddingBagConfig(name=name, num_embeddings=33, embedding_dim=5, feature_names=[name])
        for name in ("hashtag", "tag")
    ]
    tables = EmbeddingBagCollection(configs)
    tables.embedding_bags["tag"].weight.data = TAGS.clone()
    return tables.state_dict()


@pytest.mark.parametrize(
    ("name", "state", "key"),
    [
        ("a.safetensors", torchrec_state, None),
        ("a.pt", torchrec_state, None),
        ("a.PTH", lambda: TAGS, None),
        (
            "a.bin",
            lambda: {"weight": torch.nn.Parameter(TAGS)},
            None,
        ),
        ("a.ckpt", lambda: {"epoch": 3, "model": {"a": TAGS + 1, "b": TAGS}}, "model.b"),
        ("a.pt", lambda: {"tag": torch.cat([TAGS + 1, TAGS])[33:], "bias": TAGS[0]}, None),
        ("a.pt", lambda: {"tag": TAGS.double()}, None),
    ],
)
def test_a_shards_rows_are_read_from_a_state_dict_in_blocks(tmp_path, name, state, key):
    (save_file if name.endswith("safetensors") else torch.save)(state(), tmp_path / name)
    with patch.object(state_dict, "BLOCK_BYTES", 200):
        weights, said = loaded("tag", range(4, 37), init_from=str(tmp_path / name), init_key=key)
    assert weights[:29].equal(TAGS[4:])
    assert weights[29:].isnan().all()
    assert "the 33 rows of" in said


@pytest.mark.parametrize("name", ["a.safetensors", "a.pt"])
def test_a_state_dict_is_read_from_s3(store, tmp_path, name):
    remote, _ = store
    (torch.save if name == "a.pt" else save_file)({"tag": TAGS.bfloat16()}, tmp_path / name)
    remote.write(name, (tmp_path / name).read_bytes())
    weights, _ = loaded("tag", init_from=remote.path(name))
    assert weights[:33].equal(TAGS.bfloat16().float())


def cut_short(path):
    (torch.save if path.suffix == ".pt" else save_file)({"tag": TAGS}, path)
    path.write_bytes(path.read_bytes()[:-100])


@pytest.mark.parametrize(
    ("name", "write", "message"),
    [
        ("a.pt", lambda x: torch.save({"a": TAGS, "b": TAGS}, x), "init_key to one of 'a', 'b'."),
        ("a.pt", lambda x: torch.save(TAGS[:, :4].clone(), x), "is 4 wide"),
        ("a.pt", lambda x: torch.save(TAGS.repeat(2, 1), x), "has 66 rows"),
        ("a.pt", lambda x: torch.save(torch.ones(5, 9).T, x), "is a view"),
        ("a.pt", lambda x: torch.save(TAGS.long(), x), "no matrix of floats"),
        ("a.pt", lambda x: torch.save(TAGS.log(), x), "no finite number in fp32"),
        ("a.pt", lambda x: torch.save({"tag": TAGS, "x": Fraction(1)}, x), "could run code"),
        ("a.pt", lambda x: x.write_text("version https://git-lfs"), "not a file that `torch.save`"),
        ("a.pt", cut_short, "cannot be read"),
        ("a.pt", lambda x: None, "cannot be read"),
        ("a.safetensors", cut_short, "past the file's end"),
        ("a.safetensors", lambda x: x.write_text("version https://git-lfs"), "not a safetensors"),
        ("a.parquet", lambda x: write_vectors(x, range(30)), "have 10 numbers"),
        ("a.parquet", lambda x: write_vectors(x, range(10, 43), TAGS), "row 28, column 'id'"),
        ("a.parquet", lambda x: write_vectors(x, [[1, 2]], TAGS[:1]), "several ids"),
        (
            "a.parquet",
            lambda x: write_vectors(x, [1], torch.tensor([[1, 2, torch.nan, 4, 5]])),
            "no finite number",
        ),
        ("a.parquet", lambda x: write_vectors(x, [], TAGS[:0]), "have no vectors"),
        ("a.parquet", lambda x: None, "tables.tag.init_from: there is no data file"),
    ],
)
def test_a_source_that_does_not_fit_is_refused(tmp_path, name, write, message):
    write(tmp_path / name)
    with pytest.raises(UserError, match=message):
        loaded("tag", init_from=str(tmp_path / name))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"init_from": "a.pt"}, "ids to direct"),
        ({"init_from": "a.parquet", "init_key": "a"}, "init_key needs a state dict"),
        ({"frozen": True, "lr": 1}, "no effect on a frozen table"),
        ({"init_from": "s3://key:secret@bucket/a.parquet"}, "move the URI's password"),
    ],
)
def test_keys_that_contradict_each_other_are_refused(table, message):
    with pytest.raises(ValidationError, match=message):
        click_config("a.parquet", tables={"user": table})
