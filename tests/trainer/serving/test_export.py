"""`Export` against the checkpoint's `Model`: the same scores, and the same refusals."""

import gc
import json
import pickle
import re
import shutil
import subprocess
import sys
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import shardline
from tests.support.command import ROOT
from tests.support.publishing import flip_a_bit
from tests.support.scoring import as_tensor, assert_scores
from tests.trainer.export.test_export import export
from trainer.checkpoint.whole_tensors import read_table
from trainer.core.errors import UserError
from trainer.core.schema import FeatureConfig
from trainer.data.discovery.survey import FileHead, check_separator
from trainer.data.transforms.parsing.notation import suspect_signs
from trainer.serving import lookup_kernels
from trainer.serving.export import Export, TableUpdate
from trainer.serving.requests import _lacks

STORED = ROOT / "tests/trainer/checkpoint"
USERS = ("user", "price", "history", "dwell", "seen")


@pytest.fixture(scope="module")
def folder(trained, tmp_path_factory):
    return export(trained, tmp_path_factory.mktemp("serving") / "model")


@pytest.fixture(scope="module")
def served(folder):
    return shardline.load(folder, device="cpu")


@pytest.fixture(scope="module")
def model(trained):
    return shardline.load(trained.checkpoint, device="cpu")


def request_of(rows, once, count=30):
    """Return rows with some columns of one user given once, and the same with those repeated."""
    columns = rows[:count].to_pydict()
    user = max(rows.to_pylist(), key=lambda row: sum(len(str(row[name])) for name in once))
    single = {name: [user[name]] if isinstance(user[name], list) else user[name] for name in once}
    return columns | single, columns | {name: [user[name]] * count for name in once}


def test_loading_and_scoring_import_no_training_package():
    code = (
        "import sys, shardline\n"
        "shardline.load(sys.argv[1]).predict({'user': 1, 'item': [2], 'tags': '3', 'price': 4})\n"
        "print({'ray', 'torchrec', 'fbgemm_gpu', 'wandb', 'torch._dynamo'} & {*sys.modules})"
    )
    command = [sys.executable, "-c", code, STORED / "format1/export"]
    assert subprocess.check_output(command, text=True) == "set()\n"


@pytest.mark.parametrize("once", [USERS, ("history",), ("user", "tags", "flag")], ids="+".join)
def test_what_is_given_once_stands_for_every_row(trained, served, model, once):
    once = (*once, "dwell") if "history" in once else once
    short, full = request_of(trained.rows, once)
    expected = as_tensor(model.predict(full))
    assert_scores(as_tensor(model.predict(short)), expected)
    assert_scores(as_tensor(served.predict(short)), expected, 1e-5)


def test_an_empty_history_may_be_a_list_an_array_or_none(trained, served):
    short, _ = request_of(trained.rows, USERS)
    first, *others = (served.predict(short | {"seen": x}) for x in ([[]], np.zeros((1, 0)), None))
    assert others == [first, first]
    assert first != served.predict(short)


def test_a_vector_is_given_once_too(notated, tmp_path):
    served = Export.open(export(notated, tmp_path / "model"))
    model = shardline.load(notated.checkpoint, device="cpu")
    short, full = request_of(notated.rows, ["taste"])
    for request in (short, short | {"taste": np.array(short["taste"], "f4")}):
        assert_scores(as_tensor(served.predict(request)), as_tensor(model.predict(full)), 1e-5)


def test_the_users_side_is_looked_up_once_however_many_pieces_there_are(trained, folder, model):
    short, full = request_of(trained.rows, USERS)
    with patch("trainer.serving.cpu.MAX_ROWS", 12):
        served = Export.open(folder)
    with patch("trainer.serving.cpu.look_up", wraps=lookup_kernels.look_up) as look_up:
        assert_scores(as_tensor(served.predict(short)), as_tensor(model.predict(full)), 1e-5)
    # As [features, samples]: three are the user's, and four the candidates'.
    shapes = [call.args[3].shape for call in look_up.call_args_list]
    assert shapes == [(3, 1), (4, 12), (3, 1), (4, 12), (3, 1), (4, 6)]


def test_kept_columns_pandas_and_no_rows_are_as_for_a_checkpoint(trained, served, model):
    short, _ = request_of(trained.rows, USERS)
    empty = short | {name: [] for name in short if name not in USERS}
    for data in (short, empty, trained.rows, trained.rows.to_pandas()[::-3]):
        found, expected = (x.predict(data, keep=["ITEM", "history"]) for x in (served, model))
        assert type(found) is type(expected)
        found, expected = pa.table(found), pa.table(expected)
        assert found.schema.equals(expected.schema)
        assert found.select([0, 1]).equals(expected.select([0, 1]))
        assert_scores(as_tensor(found), as_tensor(expected), 1e-5)
    assert served.outputs == tuple(model.predict(short).schema)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"history": "item-1|item-2"}, "'history': .* is text, and the model was trained on lists"),
        ({"history": ["item-1", "item-2"]}, r"'history' has 2.* into another list: \[\[5, 9\]\]"),
        ({"dwell": [[1.0]]}, "'dwell': the list of weights has length 1"),
        ({"user": 1.5}, "'user': 1.5 is not a whole number"),
        ({"user": 2**70}, "'user': its values are not of one type"),
        ({"user": {"id": 1}}, "'user': a dict is no column"),
        ({"item": "\ud800"}, "'item': its values are not of one type"),
        ({"item": [1, "a"] * 15}, "'item': its values are not of one type"),
        ({"tags": [[[1]]]}, "'tags': a value of type list"),
        ({"flag": [0] * 29 + [2]}, "row 30, column 'flag': 2 is out of range"),
        ({"price": "cheap"}, "'price': 'cheap' is not a number"),
        ({"price": [[1, 2]]}, "'price': .* is a list"),
        ({"price": ...}, "no column 'price'"),
    ],
    ids=ascii,
)
def test_bad_input_is_refused_in_the_checkpoints_words(trained, served, model, change, message):
    request = request_of(trained.rows, USERS)[0] | change
    request = {name: values for name, values in request.items() if values is not ...}
    with pytest.raises(UserError, match=message) as refusal:
        served.predict(request)
    with pytest.raises(UserError) as expected:
        model.predict(request)
    assert str(refusal.value) == str(expected.value)


def test_tables_of_one_schema_are_scored_and_checked_however_they_are_cut(trained, served):
    rows = trained.rows.combine_chunks()
    for start, stop in [(0, 200), (7, 90), (5, 6), (0, 0)]:
        assert_scores(
            as_tensor(served.predict(rows[start:stop])), trained.expected[start:stop], 1e-5
        )
    assert_scores(
        as_tensor(served.predict(pa.concat_tables([rows[:9], rows[9:]]))), trained.expected, 1e-5
    )
    wrong = rows.set_column(rows.column_names.index("flag"), "flag", [[0] * 199 + [2]])
    with pytest.raises(UserError, match="row 200, column 'flag'"):
        served.predict(wrong)


def test_bf16_rounds_the_weights_of_updates_too(trained, folder):
    narrow = Export.open(folder, precision="bf16")
    found = narrow.score(trained.rows)
    assert 1e-5 < (torch.from_numpy(found) - trained.expected).abs().max() < 1e-2
    again = narrow.updated(9, trained.saved.model().state_dict(), {})
    np.testing.assert_array_equal(again.score(trained.rows), found)


def test_a_separator_splits_joined_lists(trained, served):
    short, _ = request_of(trained.rows, USERS)
    joined = {name: ";".join(map(str, short[name][0])) for name in ("history", "dwell")}
    found = served.predict(short | joined, separator=";")
    assert_scores(as_tensor(found), as_tensor(served.predict(short)))


def test_a_wrong_separator_is_refused_by_an_export_of_format_1():
    request = {"user": 1, "item": [1, 2], "price": 3}
    served = Export.open(STORED / "format1/export")
    with pytest.raises(UserError, match="'tags': its lists seem to be joined by ';'"):
        served.predict(request | {"tags": "1;2"})
    found = served.predict(request | {"tags": "1;2"}, separator=";")
    assert found.equals(served.predict(request | {"tags": "1|2"}))


@pytest.mark.parametrize("text", ["5|9", "a;b", "5,9", "5, 9,", "item-5 item-9", "5^9", "5\t9"])
def test_an_export_of_format_1_takes_no_joined_text_for_one_id(text):
    served = Export.open(STORED / "format1/export")
    request = {"user": 1, "item": ["1", text], "tags": "1", "price": 3}
    coded = pa.array(request["item"]).dictionary_encode()
    table = pa.table({"user": [1, 1], "item": coded, "tags": [[1], [1]], "price": [3, 3]})
    for data in (request, request | {"item": text}, table):
        with pytest.raises(UserError, match=f"'item': {re.escape(repr(text))} looks like a list"):
            served.predict(data)
    assert len(served.predict(request | {"item": [["1"], [text]]})) == 2


def test_an_export_of_format_1_takes_names_and_printed_lists():
    served = Export.open(STORED / "format1/export")
    request = {"user": 1, "tags": "1", "price": 3}
    found = served.predict(request | {"item": ["Paris, Texas", "2024-01-05", "[5, 9]"]})
    lists = [["Paris, Texas"], ["2024-01-05"], ["5", "9"]]
    assert found.equals(served.predict(request | {"item": lists}))


def test_an_export_of_format_1_knows_that_a_mean_is_of_lists(tmp_path):
    stored = STORED / "format1/export"
    changed = rewritten(stored, tmp_path, lambda spec: spec["features"][2].update(separator=None))
    served = Export.open(changed)
    request = {"user": 1, "item": [1, 2], "price": 3}
    with pytest.raises(UserError, match="'tags': '5/9' is text, and the model was trained on li"):
        served.predict(request | {"tags": "5/9"})
    found = served.predict(request | {"tags": "5/9"}, separator="/")
    assert found.equals(Export.open(stored).predict(request | {"tags": "5|9"}))


def test_a_dropped_export_is_unmapped_without_the_garbage_collector(trained, folder, tmp_path):
    """A server freezes its first version, so a cycle would keep that one's files forever."""
    copy = shutil.copytree(folder, tmp_path / "copy")
    maps = Path("/proc/self/maps")
    gc.disable()
    try:
        first = Export.open(copy)
        first.warm_up()
        first = first.updated(8, trained.saved.model().state_dict(), {})
        first.predict(trained.rows)
        later = Export.open(folder, like=first)
        assert str(copy) in maps.read_text()
        del first
        assert str(copy) not in maps.read_text()
    finally:
        gc.enable()
    assert_scores(as_tensor(later.predict(trained.rows)), trained.expected, 1e-5)


def test_an_optional_column_may_be_left_out(trained, folder, served, tmp_path):
    changed = rewritten(folder, tmp_path, lambda spec: spec.update(optional=["price"]))
    short, _ = request_of(trained.rows, USERS)
    found = Export.open(changed).predict({k: v for k, v in short.items() if k != "price"})
    assert found.equals(served.predict(short | {"price": None}))
    assert [x.name for x in Export.open(changed).columns if x.is_optional] == ["price"]


def test_columns_say_what_a_request_has(served):
    found = {x.name: (x.role, x.is_list) for x in served.columns}
    assert (found["price"], found["user"]) == (("number", False), ("id", False))
    assert (found["history"], found["dwell"]) == (("id", True), ("weight", True))
    older = {x.name: x.is_list for x in Export.open(STORED / "format1/export").columns}
    assert older == {"price": False, "user": None, "item": None, "tags": True}
    derived = {x.name: x.role for x in Export.open(STORED / "format2_tasks/export").columns}
    assert derived == {"price": "number"} | dict.fromkeys(
        ["timestamp", "user_id", "year"], "expression"
    )
    assert ("when", "time") in [
        x[:2] for x in Export.open(STORED / "format2_retrieval/export").columns
    ]


@pytest.mark.parametrize("name", ["format1", "format2", "format2_tasks", "format2_retrieval"])
def test_any_export_warms_up(name):
    with patch("trainer.serving.cpu.look_up", wraps=lookup_kernels.look_up) as look_up:
        Export.open(STORED / name / "export").warm_up()
    assert look_up.called


def test_an_update_gives_a_new_export_while_threads_score_with_the_old(trained, served):
    state = trained.saved.model().state_dict()
    rows = read_table(trained.checkpoint, "item")["weights"].numpy()
    ids = np.arange(len(rows))
    halved = {name: x / 2 for name, x in state.items()}
    with ThreadPoolExecutor(3) as threads:
        running = [threads.submit(served.score, trained.rows) for _ in range(12)]
        other_rows = served.updated(8, state, {"item": TableUpdate(ids, -rows)})
        other_dense = served.updated(8, halved, {})
    for found in running:
        assert_scores(torch.from_numpy(found.result()), trained.expected, 1e-5)
    for changed in (other_rows, other_dense):
        assert (torch.from_numpy(changed.score(trained.rows)) - trained.expected).abs().max() > 1e-3
        restored = changed.updated(9, state, {"item": TableUpdate(ids, rows)})
        assert_scores(torch.from_numpy(restored.score(trained.rows)), trained.expected, 1e-5)
    assert (served.step, other_rows.step) == (trained.saved.manifest.step, 8)
    with pytest.raises(UserError, match=r"The update does not fit the export. For .*, it has none"):
        served.updated(8, {}, {})


def test_the_same_model_is_prepared_once_and_another_is_not_mistaken_for_it(
    trained, folder, served
):
    with patch("trainer.serving.program.ExportedGraph") as parsed:
        again = Export.open(folder, like=served)
    assert not parsed.called
    assert again.predict(trained.rows).equals(served.predict(trained.rows))
    other = Export.open(folder, like=Export.open(STORED / "format1/export"))
    assert other.predict(trained.rows).equals(served.predict(trained.rows))


def rewritten(folder, tmp_path, change):
    shutil.copytree(folder, copy := tmp_path / "copy")
    change(spec := json.loads((copy / "spec.json").read_text()))
    spec.pop("checksum", None)
    (copy / "spec.json").write_text(json.dumps(spec))
    return copy


@pytest.mark.parametrize("name", ["spec.json", "model.pt2", "tables/user-00000.safetensors"])
def test_a_file_that_is_cut_short_or_missing_is_named(folder, tmp_path, name):
    copy = shutil.copytree(folder, tmp_path / "copy")
    data = (copy / name).read_bytes()
    for size in (len(data) - 30, 100, 5, 0):
        (copy / name).write_bytes(data[:size])
        with pytest.raises(UserError, match=f"{name} is damaged"):
            Export.open(copy)
    (copy / name).unlink()
    with pytest.raises(UserError, match=f"{name} is missing"):
        Export.open(copy)


def test_an_edited_spec_is_refused(folder, tmp_path):
    spec = shutil.copytree(folder, tmp_path / "copy") / "spec.json"
    spec.write_text(spec.read_text().replace('"mean"', '"sum"', 1))
    with pytest.raises(UserError, match=r"spec\.json is damaged: it does not match its checksum"):
        Export.open(spec.parent)


def test_the_smallest_tables_are_verified_and_the_others_on_request(folder, tmp_path):
    copy = shutil.copytree(folder, tmp_path / "copy")
    smallest, *_, largest = sorted(copy.glob("tables/*"), key=lambda path: path.stat().st_size)
    flip_a_bit(largest)
    with patch("trainer.serving.files.VERIFIED_BYTES", smallest.stat().st_size):
        shardline.load(copy, device="cpu")
        with pytest.raises(UserError, match=f"{largest.name} is damaged: it does not match"):
            shardline.load(copy, device="cpu", verify=True)
        flip_a_bit(smallest)
        with pytest.raises(UserError, match=f"{smallest.name} is damaged: it does not match"):
            shardline.load(copy, device="cpu")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda spec: spec.update(format=3), "has format 3.* Upgrade"),
        (lambda spec: spec.pop("dense"), "damaged: dense: Field required"),
        (lambda spec: spec["features"].pop(), "inputs do not fit its features"),
        (lambda spec: spec["features"][0].update(buckets=4), "buckets and no boundaries"),
        (lambda spec: spec.update(labels=["\ud800"]), "damaged: .* surrogates not allowed"),
        (lambda spec: spec["tables"].pop("tag"), "damaged: 'tag'"),
        (lambda spec: spec["tables"]["item"].update(rows=51), "has 51 rows, and its files 50"),
        (lambda spec: spec["tables"]["item"].update(precision="fp16"), "no tensor 'weights'"),
        (lambda spec: spec["model"].update(file="../model.pt2"), "lies outside the folder"),
    ],
)
def test_a_spec_that_does_not_fit_its_files_is_refused(folder, tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        Export.open(rewritten(folder, tmp_path, change))


class Touching:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b'"use_pickle": false', b'"use_pickle": true', "has a pickle for"),
        (b"torch.ops.aten.linear.default", b"torch.load", "has the operator 'torch.load'"),
        (b"aten.linear.default", b"aten.from_file.default", "has the operator"),
        (b"", b"", None),
    ],
)
def test_a_foreign_program_is_never_unpickled(folder, tmp_path, old, new, message):
    copy = rewritten(folder, tmp_path, lambda spec: spec.pop("files"))
    trap = pickle.dumps(Touching(tmp_path / "touched"))
    with (
        zipfile.ZipFile(folder / "model.pt2") as ours,
        zipfile.ZipFile(copy / "model.pt2", "w") as to,
    ):
        for name in ours.namelist():
            to.writestr(name, trap if name.endswith(".pt") else ours.read(name).replace(old, new))
    if message:
        with pytest.raises(UserError, match=message):
            Export.open(copy)
    else:
        Export.open(copy)
    assert not (tmp_path / "touched").exists()


def test_load_refuses_options_that_an_export_has_no_use_for(folder):
    with pytest.raises(UserError, match="storage is an option for a checkpoint"):
        shardline.load(folder, storage={"user": "disk"})


@settings(max_examples=200)
@given(
    st.lists(
        st.text("12a|;, :[]()-'", max_size=6) | st.text("12a|-", max_size=6), min_size=1, max_size=3
    ),
    st.sampled_from([None, "", "-"]),
)
def test_texts_that_skip_the_checks_of_separators_would_pass_them(texts, in_ids):
    feature = FeatureConfig(table="t", separator="|")
    column = pa.array(texts * 10)
    if _lacks(column, suspect_signs(feature, in_ids)):
        check_separator(FileHead("data", {"x": column}), "x", feature, in_ids, "{}")
