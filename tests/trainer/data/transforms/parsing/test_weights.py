"""Columns that go with others: weights of ids and of samples, further labels, and groups."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.samples import merged, read_all
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.core.hashing import NO_GROUP

COLUMNS = {
    "y": [1, 0, 1, 0],
    "z": [True, True, False, False],
    "w": [2, 0, 0.5, 1],
    "g": [7, None, 7, 8],
    "ids": [[1, None, 2, 3], None, [], [4]],
    "dwell": [[9.0, None, 1, 3], [], None, [0]],
}
CSV = "y,z,w,g,ids,dwell\n1,true,2,7,1||2|3,9||1|3\n0,TRUE,0,,,\n,,,,,\n1,0,.5,7.0,,\n0,0,1,8,4,0\n"


def read(folder, content, **feature):
    if isinstance(content, str):
        (path := folder / "data.csv").write_text(content)
    else:
        pq.write_table(pa.table(COLUMNS | content), path := folder / "data.parquet")
    tree = {
        "data": {"train": str(path), "label": ["y", "z"], "sample_weight": "w", "group": "g"},
        "tables": {"t": {"rows": 9, "dim": 4, "ids": "direct"}},
        "features": {"ids": {"table": "t", "weights": "dwell", "separator": "|"}},
    }
    return read_all(Config.model_validate(merged(tree, {"features": {"ids": feature}}))).to_pydict()


@pytest.mark.parametrize("content", [{}, CSV], ids=["parquet", "csv"])
def test_weights_stay_with_their_ids(tmp_path, content):
    assert read(tmp_path, content) == {
        "label0": [1, 0, 1, 0],
        "label1": [1, 1, 0, 0],
        "bags0": [[1, 2, 3], [], [], [4]],
        "weights0": [[9, 1, 3], [], [], [0]],
        "sample_weight": [2, 0, 0.5, 1],
        "group": [7, NO_GROUP, 7, 8],
    }
    mean = read(tmp_path, content, pooling="mean", max_length=2)
    assert (mean["bags0"][0], mean["weights0"]) == ([2, 3], [[0.25, 0.75], [], [], [0]])


def test_a_single_id_takes_a_single_weight(tmp_path):
    samples = read(tmp_path, {"ids": [1, None, 2, None], "dwell": [-2, 5, 3, None]})
    assert samples["weights0"] == [[-2], [], [3], []]


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("dwell", [1, 2], "has length 2, but features.ids has length 1"),
        ("dwell", None, "has length 0, but features.ids has length 1"),
        ("dwell", [None], "an empty value is not a weight for an id of features.ids"),
        ("dwell", [1e39], "1e\\+39 is not a weight"),
        ("dwell", [-1], "is negative"),
        ("ids", [], "column 'dwell': .* has length 1, but features.ids has length 0"),
        ("w", -1, "-1.0 is not a sample's weight"),
        ("w", None, "an empty value is not a sample's weight"),
        ("z", None, "an empty value is not a label"),
    ],
)
def test_a_bad_value_is_named_with_its_row(tmp_path, column, value, message):
    with pytest.raises(UserError, match=f"row 4, .*{message}"):
        read(tmp_path, {column: [*COLUMNS[column][:3], value]}, pooling="mean")


def test_a_group_column_of_lists_is_refused(tmp_path):
    with pytest.raises(UserError, match=r"column 'g': .* is not a group"):
        read(tmp_path, {"g": COLUMNS["ids"]})
