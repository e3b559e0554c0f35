"""What an export holds, and that it scores as its checkpoint does."""

import json
import subprocess
import sys
import zipfile
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import load_file

from tests.support.command import ROOT
from tests.support.own_models import Linear
from tests.support.samples import RANKERS, SEQUENCE, click_config, write_clicks
from tests.support.scoring import Trained, assert_scores
from trainer.checkpoint.whole_tensors import read_table
from trainer.core.errors import UserError
from trainer.core.sections.run import PublishConfig
from trainer.embeddings.plan import Shard
from trainer.export.export import files_of, write_export
from trainer.export.model import DenseProgram
from trainer.export.tables import write_table
from trainer.models.config import OwnModelConfig
from trainer.publishing.coordinator import publishing
from trainer.serving.export import Export


def export(trained, folder, precision=None, ram=2**30):
    folder.mkdir()
    write_export(trained.saved, folder, precision, {}, ram)
    return folder


def scores(folder, rows):
    return torch.from_numpy(Export.open(folder).score(rows))


@pytest.fixture(scope="module")
def exported(trained, tmp_path_factory):
    """By way of the disk, and in many chunks."""
    with patch("trainer.export.tables.CHUNK_VALUES", 480):
        return export(trained, tmp_path_factory.mktemp("export") / "model", ram=0)


def spec_of(folder):
    return json.loads((folder / "spec.json").read_text())


WITHOUT_TRAINING = """
import runpy, sys
for name in "ray torchrec fbgemm_gpu wandb".split():
    sys.modules[name] = None
sys.argv = sys.argv[1:]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def test_the_exported_script_scores_without_ray_torchrec_or_fbgemm(trained, exported):
    files = exported / "score.py", exported, trained.saved.config.data.valid[0]
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_TRAINING, *files], text=True)
    assert_scores(torch.from_numpy(np.loadtxt(printed.splitlines())), trained.expected, 1e-5)


def test_an_exported_model_takes_any_batch_size(trained, exported):
    served = Export.open(exported)
    for start, rows in [*((n, 1) for n in range(20)), (0, 2), (3, 7)]:
        found = torch.from_numpy(served.score(trained.rows.slice(start, rows)))
        assert_scores(found, trained.expected[start : start + rows], 1e-5)


def test_a_sparse_table_exports_its_trained_rows_and_a_small_table_all_rows(trained, exported):
    for name, table in spec_of(exported)["tables"].items():
        chunks = [load_file(exported / file) for file in table["files"]]
        weights = torch.cat([chunk["weights"] for chunk in chunks])
        expected = read_table(trained.checkpoint, name)["weights"]
        assert table["whole"] == (name != "user")
        assert len(chunks) == -(-len(weights) // (480 // table["dim"]))
        if name == "user":
            ids = torch.cat([chunk["ids"] for chunk in chunks])
            assert 50 < len(ids) <= 60
            expected = expected[ids]
        torch.testing.assert_close(weights, expected, atol=0, rtol=0)


def test_an_export_holds_what_its_spec_names_and_no_pickle_or_local_path(exported):
    there = {str(path.relative_to(exported)) for path in exported.rglob("*") if path.is_file()}
    assert there == files_of((exported / "spec.json").read_bytes())
    with zipfile.ZipFile(exported / "model.pt2") as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    assert [name for name, data in parts.items() if data.startswith(b"PK")] == []
    assert [name for name, data in parts.items() if b'"use_pickle": true' in data] == []
    assert [name for name, data in parts.items() if bytes(ROOT) in data] == []


@pytest.mark.parametrize(("precision", "dtype"), [("fp16", torch.float16), ("int8", torch.int8)])
def test_fp16_and_int8_exports_are_as_accurate_as_their_type_allows(
    trained, tmp_path, precision, dtype
):
    folder = export(trained, tmp_path / "model", precision)
    assert 0 < (scores(folder, trained.rows) - trained.expected).abs().max() < 1e-3

    (file,) = spec_of(folder)["tables"]["item"]["files"]
    found, expected = load_file(folder / file), read_table(trained.checkpoint, "item")["weights"]
    assert found["weights"].dtype == dtype
    if precision == "fp16":
        assert torch.equal(found["weights"], expected.half())
    else:
        values = found["offset"][:, None] + found["scale"][:, None] * found["weights"]
        half_step = (expected.amax(1) - expected.amin(1))[:, None] / 508
        assert ((values - expected).abs() <= half_step + 1e-7).all()


class Fixed:
    def __init__(self, *rows):
        self._rows = torch.tensor(rows)
        self.shards = [Shard("flag", 0, *map(range, self._rows.shape))]

    def rows(self, ids):
        return self._rows[ids]


def test_int8_keeps_a_constant_row_and_fp16_refuses_to_overflow(tmp_path):
    (listed,) = write_table(Fixed([0.0, 0.0], [3.0, 3.0]), "../a/b", None, {}, "int8", tmp_path)
    file = listed.file
    found = load_file(tmp_path / file)
    assert (file, found["offset"].tolist()) == ("tables/..%2Fa%2Fb-00000.safetensors", [0, 3])
    assert found["weights"].count_nonzero() == 0
    with pytest.raises(UserError, match="'flag' has a value that fp16 cannot hold"):
        write_table(Fixed([1e5, 0.0]), "flag", None, {}, "fp16", tmp_path)


def trained_with(tmp_path, **changes):
    return Trained.alone(click_config(write_clicks(tmp_path / "clicks.parquet", 70), **changes))


def own(name):
    return {"name": f"tests.support.own_models:{name}", "bottom": None, "top": None}


OTHERS = {
    **{name: {"model": {"name": name}, "features": SEQUENCE} for name in {*RANKERS} - {"din"}},
    "batch statistics, no dense columns": {"model": own("Normalised"), "data": {"dense": []}},
    "tied weights, raw dense values": {"model": own("Untidy"), "data": {"dense_transform": "none"}},
}


@pytest.mark.parametrize("name", sorted(OTHERS))
def test_every_model_exports(tmp_path, name):
    trained = trained_with(tmp_path, **OTHERS[name])
    served = Export.open(export(trained, tmp_path / "model"))
    assert_scores(torch.from_numpy(served.score(trained.rows)), trained.expected, 1e-5)
    # Alone, a row's history is padded to no more than its own length.
    alone = np.concatenate([served.score(trained.rows.slice(n, 1)) for n in range(20)])
    assert_scores(torch.from_numpy(alone), trained.expected[:20], 1e-5)


@pytest.mark.parametrize("name", ["Branching", "Sized", "Squeezed"])
def test_a_users_model_that_cannot_be_exported_is_named(tmp_path, name, capfd):
    trained = trained_with(tmp_path, model=own(name))
    with pytest.raises(UserError, match=f"{name} cannot go through torch.export"):
        export(trained, tmp_path / "model")
    assert capfd.readouterr() == ("", "")


@torch.library.custom_op("shardline_tests::doubled", mutates_args=())
def doubled(values: torch.Tensor) -> torch.Tensor:
    return 2 * values


doubled.register_fake(torch.empty_like)


class WithOwnOperator(Linear):
    def __init__(self, shapes):
        super().__init__(shapes, shapes.outputs)

    def forward(self, inputs):
        return self.head(doubled(inputs.pooled))


def test_an_operator_that_no_server_runs_can_be_exported_but_not_published(trained, tmp_path):
    name = f"{__name__}:WithOwnOperator"
    config = trained.saved.config.model_copy(update={"model": OwnModelConfig(name=name)})
    assert "shardline_tests.doubled" in str(DenseProgram(config).refusal)
    config = config.model_copy(update={"publish": PublishConfig(dir=str(tmp_path))})
    with pytest.raises(UserError, match=f"{name} has the operator"), publishing(config):
        pass


def test_an_export_splits_text_as_training_does(tmp_path):
    path = tmp_path / "clicks.parquet"
    columns = {
        "label": [0, 1, 1, 0],
        "a": ["1|x||2", None, "", "y"],
        "w": ["1|2||4", "", None, "0"],
    }
    pq.write_table(pa.table(columns), path)
    feature = {
        "table": "user",
        "separator": "|",
        "weights": "w",
        "pooling": "mean",
        "max_length": 2,
    }
    config = click_config(
        path,
        data={"dense": []},
        tables=dict.fromkeys(["item", "tag", "flag"]),
        features=dict.fromkeys(["history", "user", "tags", "item", "flag"]) | {"a": feature},
    )
    trained = Trained.alone(config)
    assert_scores(scores(export(trained, tmp_path / "model"), trained.rows), trained.expected)


def test_vectors_padding_and_pairs_need_format_2_and_score_alike(notated, exported, tmp_path):
    folder = export(notated, tmp_path / "model")
    assert (spec_of(exported)["format"], spec_of(folder)["format"]) == (1, 2)
    assert_scores(scores(folder, notated.rows), notated.expected, 1e-5)


def test_an_export_reads_lists_and_vectors_that_are_printed(notated, tmp_path):
    served = Export.open(export(notated, tmp_path / "model"))
    for name in ("tags", "taste"):
        printed = [None if cell is None else str(cell) for cell in notated.rows[name].to_pylist()]
        rows = notated.rows.drop_columns(name).append_column(name, [printed])
        assert_scores(torch.from_numpy(served.score(rows)), notated.expected, 1e-5)


def test_a_program_that_is_traced_once_is_written_with_other_weights(tmp_path):
    (tmp_path / "a").mkdir()
    (tmp_path / "b").mkdir()
    first = trained_with(tmp_path / "a", model=own("Normalised"))
    second = trained_with(tmp_path / "b", model=own("Normalised"), optimizer={"dense": {"lr": 0.3}})
    folder = export(second, tmp_path / "model")
    spec = json.loads((folder / "spec.json").read_text())
    del spec["checksum"], spec["files"]  # which would refuse another model.pt2
    (folder / "spec.json").write_text(json.dumps(spec))
    program = DenseProgram(first.saved.config)
    program.write(first.saved, folder / "model.pt2")
    assert (scores(folder, second.rows) - second.expected).abs().max() > 1e-3
    program.write(second.saved, folder / "model.pt2")
    assert_scores(scores(folder, second.rows), second.expected, 1e-5)


def test_a_stored_export_of_format_2_scores_as_its_model_did():
    """The commit that brought format 2 wrote these files. Never write them anew."""
    folder = ROOT / "tests/trainer/export/format2"
    rows = pq.read_table(folder / "rows.parquet")
    assert spec_of(folder / "export")["format"] == 2
    found = Export.open(folder / "export").score(rows)[:, 0]
    np.testing.assert_allclose(found, rows["expected"], atol=1e-5)
