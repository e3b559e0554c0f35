"""Files whose checksums are right, and whose content would mislead a kernel or be broadcast."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
import torch

from trainer.checkpoint.contents import checked_chunk, read_catalogue
from trainer.checkpoint.manifest import Chunk, CorruptCheckpointError, File, Manifest
from trainer.core.errors import UserError
from trainer.data.catalogue import Catalogue
from trainer.io.folder import Folder
from trainer.io.stored_json import json_checksum
from trainer.io.tensor_header import read_header

MANIFEST = Path(__file__).parent / "format2/checkpoints/step-000000000010/manifest.json"


def ints(*values):
    return torch.tensor(values, dtype=torch.int32)


@pytest.mark.parametrize(
    ("kind", "change", "fault"),
    [
        ("rows", {"ids": torch.tensor([3, 8])}, "rows outside its range, 3 to 7"),
        ("rows", {"ids": torch.tensor([-1, 7])}, "rows outside its range"),
        ("rows", {"ids": torch.tensor([7, 7])}, "an id twice"),
        ("rows", {"weights": torch.ones(1, 4)}, r"'weights' .* \[2, 4\]"),
        ("rows", {"sum": None}, "no tensor 'sum'"),
        ("counts", {"counts": ints(1, -5)}, "a count below 1"),  # which would be the row 5
        ("texts", {"lengths": ints(-1, 4)}, "not UTF-8 of the lengths"),
        ("texts", {"texts": ints(97, 98, 255).byte()}, "not UTF-8"),
    ],
)
def test_a_malformed_chunk_is_refused(kind, change, fault):
    listed = {"rows": 2, "ids": (3, 8), "columns": (0, 4)}
    chunk = Chunk(file="a", bytes=99, checksum="", table="t", kind=kind, **listed)
    row = {"weights": torch.ones(0, 4), "sum": torch.ones(0)}
    tensors = {"ids": torch.tensor([7, 3]), "weights": torch.ones(2, 4), "sum": torch.ones(2)}
    tensors |= dict.fromkeys(["counts", "last_seen", "lengths"], ints(1, 2))
    tensors["texts"] = ints(97, 98, 99).byte()
    assert checked_chunk(chunk, tensors, row, is_keyed=kind != "rows")["ids"].tolist() == [7, 3]
    with pytest.raises(CorruptCheckpointError, match=fault):
        checked_chunk(chunk, tensors | change, row, is_keyed=kind != "rows")


@pytest.mark.parametrize(
    ("change", "fault"),
    [
        (lambda x: x["config"].update(later=1), "later: Extra inputs"),
        (lambda x: x["tables"]["tag"].update(rows=41), "'tag' is not as its config"),
        (lambda x: x["layers"][0][0].update(columns=[0, 2]), "do not have each column once"),
        (lambda x: x["config"]["features"]["tags"].update(buckets=40), "and no boundaries"),
        (lambda x: x["scaling"]["mean"].pop(), "scaling does not fit"),
        (lambda x: x["dense"].update(file="../dense"), "lies outside the folder"),
    ],
)
def test_a_manifest_that_makes_no_sense_is_refused_and_not_passed_over_as_damaged(change, fault):
    body = json.loads(MANIFEST.read_bytes())
    del body["checksum"]
    change(body)
    data = json.dumps(body | {"checksum": json_checksum(body)}).encode()
    with pytest.raises(UserError, match=f"The checkpoint it cannot be read: .*{fault}"):
        Manifest.decode(data, "it")


@pytest.mark.parametrize(
    ("keys", "names", "fault"),
    [([2, 1], ["item", "year"], "keys do not rise"), ([1, 2], ["item", "item"], "a column twice")],
)
def test_a_malformed_catalogue_is_refused(tmp_path, keys, names, fault):
    data = Catalogue.of(np.array(keys), pa.table([[5, 6], [7, 8]], names=names)).to_bytes()
    (tmp_path / "items").write_bytes(data)
    with pytest.raises(CorruptCheckpointError, match=fault):
        read_catalogue(Folder(tmp_path), File.of("items", data))


@pytest.mark.parametrize("offsets", [[0, 8], [4, 12], [-8, 0], [8, 12]])
def test_a_header_whose_tensors_overlap_or_leave_the_file_is_refused(offsets):
    def file(second):
        spans = {"a": [0, 8], "b": second}
        header = {k: {"dtype": "F32", "shape": [2], "data_offsets": x} for k, x in spans.items()}
        return (248).to_bytes(8, "little") + json.dumps(header).encode().ljust(248) + bytes(16)

    assert read_header(file([8, 16]))["b"].bytes == slice(264, 272)
    with pytest.raises(ValueError, match="its header"):
        read_header(file(offsets))
