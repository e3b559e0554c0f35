import datetime
from decimal import Decimal
from unittest.mock import patch

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import batch_of
from trainer.core.schema import FeatureConfig, TableConfig
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.ids import bags
from trainer.data.transforms.parsing.values import BadValueError

ROWS = 2**40 + 3

# Stored tables rest on these: (id, its row of 1,000, its row of 2**40 + 3).
GOLDEN = [
    (0, 767, 123417114075),
    (7, 243, 1040120501531),
    (-1, 968, 805513678824),
    (2**63 - 1, 19, 732673749906),
    ("a", 672, 745714523326),
    ("007", 514, 809847930044),
    ("12e45678", 426, 793089130862),
    ("68fd1e64", 753, 624129800560),
    ("café au lait, s'il vous plaît", 823, 165347767096),
    ("18446744073709551615", 457, 691907542993),
]


def rows_of(values, kind=None, rows=ROWS, ids="hash", **feature):
    column = values if isinstance(values, pa.Array) else pa.array(values, kind)
    table = TableConfig(rows=rows, dim=4, ids=ids)
    return bags(column, FeatureConfig(table="t", **feature), table).to_pylist()


def formula(value):
    """The documented hash, in Python's own integers."""

    def mix(x):
        x %= 2**64
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    golden = 0x9E3779B97F4A7C15
    if isinstance(value, str):
        data = value.encode()
        words = [int.from_bytes(data[i : i + 8], "little") for i in range(0, len(data), 8)]
        value = len(data) + sum(mix(word + j * golden) for j, word in enumerate(words, 1))
    return (mix(value + golden) >> 1) % ROWS


@pytest.mark.parametrize(("value", "small", "large"), GOLDEN)
def test_the_id_hash_never_changes(value, small, large):
    assert rows_of([value], rows=1000) == [[small]]
    assert rows_of([value]) == [[large]]


@given(st.lists(st.integers(-(2**63), 2**63 - 1)), st.integers(1, 5))
def test_integer_ids_follow_the_hash_formula_in_every_block(numbers, block):
    with patch("trainer.core.hashing.BLOCK", block):
        assert rows_of(numbers, pa.int64()) == [[formula(number)] for number in numbers]


@pytest.mark.parametrize("rows", [2**31, 2**31 + 1, 2**40])
def test_a_tables_last_row_reaches_the_batch_beside_a_small_tables(rows):
    tables = {"a": 2, "b": rows}
    features = tuple(
        (name, FeatureConfig(table=name), TableConfig(rows=count, dim=4, ids="direct"))
        for name, count in tables.items()
    )
    raw = pa.record_batch({name: [count - 1] for name, count in tables.items()})
    encoder = Encoder((), (), features).packing()
    samples = encoder.encode(raw, {name: name for name in tables}, "file", 0)
    assert batch_of(encoder, samples, 2).ids.tolist() == [1, rows - 1]


@given(st.lists(st.text(max_size=40).map(lambda text: f"x{text}y"), min_size=1))
def test_text_ids_follow_the_hash_formula_at_any_length_and_offset(texts):
    assert rows_of(pa.array(["skipped", *texts])[1:]) == [[formula(text)] for text in texts]


@given(st.lists(st.integers(-(2**63), 2**63 - 1), min_size=1))
def test_an_integer_and_its_numeral_are_one_id(numbers):
    expected = [[formula(number)] for number in numbers]
    assert rows_of(numbers) == rows_of(list(map(str, numbers))) == expected


@pytest.mark.parametrize(
    "column",
    [
        pa.array([7], pa.int8()),
        pa.array([7], pa.uint64()),
        pa.array([7.0]),
        pa.array([7.0], pa.float32()),
        pa.array(["7"]),
        pa.array(["7.0"]),
        pa.array([" 7.00 "], pa.large_string()),
        pa.array(["7"], pa.string_view()),
        pa.array([b"7"]),
        pa.array(["7"]).dictionary_encode(),
        pa.array([Decimal("7.00")]),
        pa.array([[7]]),
        pa.array([["7.0"]], pa.large_list(pa.string())),
        pa.array([[7.0]], pa.list_(pa.float64(), 1)),
    ],
    ids=lambda column: str(column.type),
)
def test_seven_is_one_id_in_every_type(column):
    assert rows_of(column) == [[formula(7)]]


def test_ids_that_only_look_like_numbers_are_text():
    texts = ["007", "+7", "7.5", "1e3", "12e45678", "NA", "[deleted]", str(2**63), "9" * 40]
    assert rows_of(texts) == [[formula(text)] for text in texts]


def test_other_types_hash_as_a_text_file_would_spell_them():
    assert rows_of([2**64 - 1, 7], pa.uint64()) == rows_of([str(2**64 - 1), "7"])
    assert rows_of([datetime.date(2024, 1, 2)]) == rows_of(["2024-01-02"])
    assert rows_of([Decimal(0)], pa.decimal128(38, 18)) == rows_of([0])
    assert rows_of([True, False]) == rows_of(["True", "false"]) == rows_of([1, 0])


@pytest.mark.parametrize(
    "column",
    [
        pa.array([None, None]),
        pa.array([None, None], pa.int64()),
        pa.array([float("nan"), None]),
        pa.array(["", " "]),
        pa.array(["NULL", "\\N"]),
        pa.array([[], None]),
        pa.array([[None], [""]]),
    ],
    ids=lambda column: str(column.type),
)
def test_a_missing_id_is_an_empty_bag(column):
    assert rows_of(column) == rows_of(column, ids="direct", max_length=1) == [[], []]


def test_max_length_keeps_the_last_ids_that_are_there():
    lists = pa.array([[9], [1, 2, None, 3, None], None, [4]])[1:]
    assert rows_of(lists, ids="direct", max_length=2) == [[2, 3], [], [4]]


def test_a_separator_makes_text_the_same_as_a_list():
    assert rows_of(["a| 7|", None, "b"], separator="|") == rows_of([["a", "7"], [], ["b"]])


@pytest.mark.parametrize(
    ("values", "ids", "message"),
    [
        ([1.0, 2.0**53 + 2], "hash", "lost digits"),
        (pa.array([1, 2**25], pa.int32()).cast(pa.float32(), safe=False), "hash", "lost digits"),
        ([1.0, float("inf")], "hash", "lost digits"),
        (["1", "9007199254740994.0"], "hash", "lost digits"),
        (["1", "1.23457E+15"], "hash", "lost digits"),
        (["1", "1.2345678E7"], "hash", "lost digits"),
        (["[1 2]", "[  1   2   3 ... 998 999]"], "hash", "cut short"),
        (["[not set]", "[[1, 2], [3]]"], "hash", "list of lists"),
        ([1.0, 7.5], "hash", "not a whole number"),
        ([9, 10], "direct", "10 is out of range.*takes 0 to 9"),
        ([[1, 2, 3], [4, -1]], "direct", "-1 is out of range"),
        (["1", str(2**64)], "direct", "out of range"),
        ([["1", "1"], ["x"]], "direct", "'x' is not an integer"),
    ],
)
def test_an_unusable_id_is_refused_with_its_row(values, ids, message):
    with pytest.raises(BadValueError, match=message) as error:
        rows_of(values, rows=10, ids=ids)
    assert error.value.index == 1
