"""The compiled packing must give the samples, and the refusals, of the plain transforms."""

from dataclasses import replace
from unittest.mock import patch

import cloudpickle
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from tests.support.samples import UNPOOLED, batch_of, click_config, clicks
from trainer.core.errors import UserError
from trainer.core.hashing import text_keys
from trainer.core.schema import FeatureConfig, TableConfig
from trainer.data.records import packing
from trainer.data.transforms.encoder import Encoder
from trainer.data.transforms.parsing.ids import feature_values

INTEGER_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
TRICKY_TEXTS = [
    *("", " ", "7", "-7", "07", "0", "-0", "-", "+7", "7.0", "7.5", "7.", ".5", "1.2.3", "1.5e3"),
    *("1e5", "1e+5", "1E+5", "12e45678", "NULL", "nan", "True", "false", "<NA>", "\\N", "None"),
    *("[1, 2]", "{}", "[Rec]", " a", "a\t", "\u00a0a", "a\u3000", "a\u2028", "é", "あ", "a\0"),
    *("9223372036854775807", "9223372036854775808", "-9223372036854775808", "-9223372036854775809"),
    *("18446744073709551623", "12345678", "abcdefgh", "abcdefghi", "0.1234567890123456789", "inf"),
]
TEXTS = st.sampled_from(TRICKY_TEXTS) | st.text("0123456789-.eE+", max_size=21) | st.text()


def outcome(encoder, raw):
    """Return the samples as text, in which NaN equals itself, or else the refusal."""
    names = encoder.locate(raw.column_names, "data")
    try:
        samples = encoder.encode(raw, names, "data", 0)
    except UserError as error:
        return str(error)
    if encoder.packs:
        samples = encoder.unpack(samples["record"], replace(encoder, packs=False))
    return repr(samples.to_pydict())


def assert_packs_alike(encoder, raw):
    assert outcome(encoder.packing(), raw) == outcome(encoder, raw)


def encoder_of(table=None, **feature):
    table = TableConfig(**{"rows": 1000, "dim": 4} | (table or {}))
    return Encoder((), (), (("x", FeatureConfig(table="t", **feature), table),))


@st.composite
def values_and_type(draw):
    kind = draw(st.sampled_from([*INTEGER_TYPES, "bool", "float32", "float64", *["string"] * 6]))
    if kind in INTEGER_TYPES:
        limits = np.iinfo(kind)
        values = st.integers(0, 9) | st.integers(int(limits.min), int(limits.max))
    elif kind.startswith("float"):
        values = st.integers(-1, 9).map(float) | st.floats(width=int(kind[5:]))
    else:
        values = st.booleans() if kind == "bool" else st.sampled_from("01a") | TEXTS
        kind = draw(st.sampled_from([kind, "large_string"])) if kind == "string" else kind
    return st.none() | values, pa.type_for_alias(kind)


@st.composite
def columns(draw, nested=True):
    values, kind = draw(values_and_type())
    if "string" in str(kind) and draw(st.booleans()):
        kind = pa.dictionary(draw(st.sampled_from([pa.int8(), pa.int32()])), pa.string())
    nesting = draw(st.sampled_from([None, pa.list_, pa.large_list, 2])) if nested else None
    if nesting == 2:
        values, kind = st.none() | st.lists(values, min_size=2, max_size=2), pa.list_(kind, 2)
    elif nesting:
        values, kind = st.none() | st.lists(values, max_size=4), nesting(kind)
    column = pa.array(draw(st.lists(values, max_size=6)), kind)
    return column[draw(st.integers(0, min(len(column), 2))) :]


@settings(max_examples=1500)
@given(
    columns(),
    st.sampled_from(
        [{"ids": "direct"}, *({"rows": n} for n in (None, 1, 1000, 2**31, 2**47 - 115))]
    ),
    st.sampled_from([None, 1, 2]),
    st.sampled_from([None, None, "0", "a"]),
)
def test_ids_of_any_type_pack_as_they_are_converted(column, table, max_length, padding):
    encoder = encoder_of(table, max_length=max_length, padding=padding)
    assert_packs_alike(encoder, pa.record_batch({"x": column}))


@settings(max_examples=500)
@given(columns(), st.sampled_from([None, 1, 2]), st.sampled_from([None, "0", "a"]))
def test_a_keyed_tables_records_have_the_text_of_every_text_id(column, max_length, padding):
    encoder = encoder_of({"rows": None}, max_length=max_length, padding=padding)
    raw = pa.record_batch({"x": column})
    assume(len(raw) and outcome(encoder, raw).startswith("{"))
    samples = encoder.packing().encode(raw, {"x": "x"}, "data", 0)
    batch = batch_of(encoder, samples)
    keys = batch.ids.numpy()
    texts = batch.texts_of(np.arange(len(keys))) if batch.id_texts else pa.array([""] * len(keys))
    written = [text or str(key) for text, key in zip(texts.to_pylist(), keys, strict=True)]
    _, ids, _ = feature_values(column, encoder.features[0][1])
    trimmed = pc.utf8_trim_whitespace(ids.cast(pa.string()).fill_null(""))
    hashed = dict(zip(text_keys(trimmed), trimmed.to_pylist(), strict=True))
    assert written == [hashed.get(key) or str(key) for key in keys]

    # The compiled way and the converted one give the same bytes.
    with patch.object(packing, "_raw_step", return_value=None):
        converted = replace(encoder, packs=True).encode(raw, {"x": "x"}, "data", 0)
    assert converted == samples


@pytest.mark.parametrize("rows", [1, 2, 3, 7, 10**7, 2**31 - 1, 2**32, 2**32 + 1, 2**47 - 115])
def test_the_compiled_hash_gives_the_same_rows_for_a_table_of_any_size(rows):
    keys = np.random.default_rng(0).integers(-(2**63), 2**63, 20_000)
    assert_packs_alike(encoder_of({"rows": rows}), pa.record_batch({"x": keys}))


@pytest.mark.parametrize("text", TRICKY_TEXTS)
def test_a_tricky_text_packs_as_it_is_converted(text):
    raw = pa.record_batch({"x": [text]})
    assert_packs_alike(encoder_of({"rows": 2**40}), raw)
    assert_packs_alike(encoder_of({"ids": "direct"}), raw)
    assert_packs_alike(Encoder((), ("x",), ()), raw)


@settings(max_examples=600)
@given(
    columns(nested=False),
    st.sampled_from(
        [
            Encoder(("x",), (), ()),
            Encoder(("x",), (), (), signed_labels=("x",)),
            Encoder((), ("x",), ()),
            Encoder((), (), (), sample_weight="x"),
            Encoder((), (), (), group="x"),
        ]
    ),
)
def test_numbers_of_any_type_pack_as_they_are_converted(column, encoder):
    assert_packs_alike(encoder, pa.record_batch({"x": column}))


@given(st.lists(st.from_regex(r"-?[0-9]{1,8}(\.[0-9]{0,8})?", fullmatch=True), min_size=1))
def test_decimals_are_rounded_as_arrow_rounds_them(texts):
    assert_packs_alike(Encoder((), ("x",), ()), pa.record_batch({"x": texts}))


def test_many_rows_of_every_kind_of_column_pack_as_they_are_converted():
    data = {"label": ["label", "liked"], "sample_weight": "importance", "group": "user"}
    data |= {"dense": ["price", "vector"], "vectors": {"vector": 3}}
    config = click_config("clicks.parquet", features=UNPOOLED, data=data)
    vectors = [None if row % 7 == 0 else [row, 0.5, None] for row in range(1000)]
    (raw,) = clicks(1000).append_column("vector", pa.array(vectors)).to_batches()
    assert_packs_alike(Encoder.of(config.data_spec), raw[3:])


@settings(max_examples=300)
@given(
    st.lists(st.none() | st.lists(TEXTS, max_size=3), min_size=1, max_size=4),
    st.sampled_from(["|", ",", " ", "::", "["]),
    st.sampled_from([{}, {"rows": None}, {"ids": "direct"}]),
    st.sampled_from([{}, {"max_length": 1}, {"padding": "0"}]),
)
def test_joined_texts_pack_as_they_are_converted(rows, separator, table, feature):
    texts = pa.array([None if x is None else separator.join(x) for x in rows], pa.string())
    raw = pa.record_batch({"x": texts})
    encoder = encoder_of(table, separator=separator, **feature)
    assert_packs_alike(encoder, raw)
    if outcome(encoder, raw).startswith("{"):  # the bytes have a keyed table's texts too
        with patch.object(packing, "_raw_step", return_value=None):
            converted = replace(encoder, packs=True).encode(raw, {"x": "x"}, "data", 0)
        assert converted == encoder.packing().encode(raw, {"x": "x"}, "data", 0)


def test_an_encoder_that_has_split_texts_can_be_sent_to_another_process():
    encoder, raw = encoder_of(separator="|").packing(), pa.record_batch({"x": ["1|2"]})
    expected = outcome(encoder, raw)
    assert outcome(cloudpickle.loads(cloudpickle.dumps(encoder)), raw) == expected


def test_common_columns_need_no_conversion():
    (raw,) = clicks(300).to_batches()
    raw = raw.set_column(3, "item", raw["item"].dictionary_encode())
    converters = ("bags", "label_values", "dense_values")
    with patch.multiple(
        "trainer.data.transforms.columns", **dict.fromkeys(converters, pytest.fail)
    ):
        encoder = Encoder.of(click_config("clicks.parquet").data_spec).packing()
        assert len(encoder.encode(raw, encoder.locate(raw.column_names, ""), "", 0)) == 300


def test_a_bag_over_the_limit_is_refused():
    raw = pa.record_batch({"x": pa.ListArray.from_arrays([0, 1, 10**6 + 2], np.ones(10**6 + 2))})
    assert "row 2, column 'x': it has 1,000,001 ids" in outcome(encoder_of().packing(), raw)


def test_padding_takes_no_memory():
    encoder = encoder_of(padding="0").packing()
    raw = pa.record_batch({"x": [[7] + [0] * 999] * 100})
    assert encoder.encode(raw, {"x": "x"}, "", 0).get_total_buffer_size() < 2000
