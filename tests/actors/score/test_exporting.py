"""`export`, through the command: its folder appears whole, and replaces only an export."""

import json
import signal
from pathlib import Path
from unittest.mock import patch

import pyarrow.parquet as pq
import pytest

from tests.support.command import shardline
from tests.support.samples import SMOOTH, click_config, write_clicks
from tests.support.scoring import Trained
from trainer.export import export as writer
from trainer.export.export import files_of
from trainer.io.folder import Folder


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    path = write_clicks(tmp_path_factory.mktemp("small") / "clicks.parquet", 70)
    return Trained.alone(click_config(path, model=SMOOTH | {"cross_layers": 1}))


@pytest.fixture
def export(small, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *flags: shardline("export", small.checkpoint.parent, "--output", *flags)


def contents():
    return {str(path): path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def test_an_export_is_replaced_only_if_asked_and_then_wholly(export, small):
    ids = "--ids", *small.saved.config.data.valid * 2
    assert "Wrote " in export("model", "--parquet", "item,user", *ids).output()
    assert pq.read_table("model/item.parquet")["id"][0].as_py() == "item-0"
    before = contents()
    assert "exists. Add --overwrite" in export("model").refusal()
    assert contents() == before

    export("model", "--overwrite", "--precision", "int8").output()
    assert contents().keys() == before.keys() - {"model/item.parquet", "model/user.parquet"}
    assert json.loads(Path("model/spec.json").read_text())["tables"]["tag"]["precision"] == "int8"


def test_export_never_replaces_a_file_that_is_not_an_exports(export, small):
    Path("notes").mkdir()
    Path("notes/spec.json").write_text('{"tables": 3}')
    before = contents()
    for output in ("notes", ".", small.checkpoint.parent):
        assert "which is no part of a finished export" in export(output, "--overwrite").refusal()
    assert "is a file" in export("notes/spec.json", "--overwrite").refusal()
    assert contents() == before


@pytest.mark.parametrize("earlier", [False, True])
def test_a_signal_during_an_export_leaves_the_folder_as_it_was(export, earlier):
    def write_and_stop(*arguments):
        write_table(*arguments)
        assert any(name.endswith(".safetensors") for name in contents().keys() - before.keys())
        signal.raise_signal(signal.SIGTERM)

    if earlier:
        Path("model").mkdir()  # as a mounted volume would be
        export("model").output()
    before, write_table = contents(), writer.write_table
    with patch.object(writer, "write_table", write_and_stop):
        assert export("model", "--overwrite").code == 143
    assert (contents(), [*Path().iterdir()]) == (before, [Path("model")] * earlier)


def test_an_export_that_was_cut_short_while_its_files_moved_in_is_simply_done_again(export):
    def fail_on_the_spec(folder, name):
        if name == "spec.json":
            raise OSError("the disk is gone")
        return making(folder, name)

    Path("model").mkdir()
    making = Folder.making
    with patch.object(Folder, "making", fail_on_the_spec):
        assert (export("model").code, Path("model/spec.json").exists()) == (1, False)
    export("model").output()
    assert {x.removeprefix("model/") for x in contents()} == files_of(contents()["model/spec.json"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--parquet", "items"], "--parquet: the model has no table 'items'. Did you mean 'item'?"),
        (["--parquet", "item", "user"], "'user' belongs to no flag"),
        (["--ids", "items.csv"], "--ids: it has no effect without a table"),
        (["--parquet", "item", "--ids", "items.csv"], "--ids: there is no data file at"),
    ],
)
def test_a_mistaken_export_gives_exit_code_2_and_no_folder(export, flags, message):
    assert message in export("model", *flags).refusal()
    assert [*Path().iterdir()] == []
