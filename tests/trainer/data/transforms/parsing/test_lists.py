"""Lists that are printed, joined, paired or padded give the bags of plain lists, or a refusal."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.samples import found, read_all
from tests.trainer.data.transforms.parsing.test_ids import rows_of
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.discovery.finding import find_data

RNG = np.random.default_rng(0)
SEEN = [RNG.integers(1, 50, RNG.integers(1, 8)).tolist() for _ in range(300)]
WEIGHTS = [(RNG.integers(1, 9, len(ids)) / 4).tolist() for ids in SEEN]


def config_for(folder, history, ids="hash", **feature):
    columns = {"label": [n % 2 for n in range(len(history))], "history": history}
    pq.write_table(pa.table(columns | {"w": WEIGHTS[: len(history)]}), folder / "train.parquet")
    return Config.model_validate(
        {
            "data": {"train": str(folder / "train.parquet"), "label": "label"},
            "tables": {"t": {"rows": 1000, "dim": 4, "ids": ids}},
            "features": {"history": {"table": "t"} | feature},
        }
    )


def bags(folder, history, **feature):
    return read_all(config_for(folder, history, **feature))


def joined(sign, lists=SEEN):
    return [sign.join(map(str, ids)) for ids in lists]


@given(st.lists(st.lists(st.integers(-(2**63), 2**63 - 1), max_size=30), min_size=1))
def test_integer_lists_are_read_as_python_numpy_json_and_postgres_print_them(lists):
    expected = rows_of(lists, pa.list_(pa.int64()))
    printers = str, np.array, lambda x: list(map(np.int64, x)), json.dumps
    for printer in printers:
        assert rows_of([str(printer(ids)) for ids in lists]) == expected
    assert rows_of(["{" + ",".join(map(str, ids)) + "}" for ids in lists]) == expected


@given(
    st.lists(st.lists(st.none() | st.text("a ,]['\"\\é😀\n|.", max_size=6), max_size=4), min_size=1)
)
def test_printed_lists_of_any_texts_keep_their_ids(lists):
    expected = rows_of(lists, pa.list_(pa.string()))
    for printer in (str, json.dumps):
        assert rows_of([printer(ids) for ids in lists], separator="|") == expected


@pytest.mark.parametrize("title", ["[Rec, the movie]", "[not set]", "{a, b}", "(0, 18]", "[Rec] 2"])
def test_a_title_in_brackets_is_one_id(title):
    assert rows_of(["Up", title, "[7]", None]) == rows_of([["Up"], [title], ["7"], []])


def test_a_column_of_unquoted_lists_is_refused_until_it_is_called_text(tmp_path):
    history = [f"[{text}]" for text in joined(", ", [[f"x{n}" for n in ids] for ids in SEEN])]
    with pytest.raises(UserError, match="lists in brackets"):
        bags(tmp_path, history)
    assert len(bags(tmp_path, history, separator="none")["bags0"].flatten()) == len(SEEN)


@pytest.mark.parametrize("sign", ["|", "^", "\x1d", ",", " ", ";"])
def test_joined_lists_are_refused_until_their_separator_is_named(tmp_path, sign):
    with pytest.raises(UserError) as error:
        bags(tmp_path, joined(sign))
    assert f"features.history.separator to {json.dumps(sign)}" in str(error.value)
    with pytest.raises(UserError, match="seem to be joined by"):
        bags(tmp_path, joined(sign), separator="~")
    assert bags(tmp_path, joined(sign), separator=sign) == bags(tmp_path, SEEN)
    assert len(bags(tmp_path, joined(sign), separator="none")["bags0"].flatten()) == len(SEEN)


@pytest.mark.parametrize("form", ["{0}|{1}", "Smith {0}, John", "{0},{1:03}", "Part {0} of {1}"])
def test_ids_of_several_parts_are_not_taken_for_lists(tmp_path, form):
    texts = [form.format(n % 30 + 1, n % 7) for n in range(300)]
    assert len(bags(tmp_path, texts)["bags0"].flatten()) == 300


def test_validation_lists_must_be_joined_as_those_of_training(tmp_path):
    config = config_for(tmp_path, joined("|"), separator="|")
    pq.write_table(pa.table({"label": [1, 0], "history": ["3", "1,2"]}), tmp_path / "v.parquet")
    data = config.data.model_copy(update={"valid": [str(tmp_path / "v.parquet")]})
    with pytest.raises(UserError, match=r"v\.parquet, column 'history'.*joined by ','"):
        found(config.model_copy(update={"data": data}))


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_pairs_give_the_bags_of_a_column_of_weights(tmp_path, pooling):
    pairs = [
        [f"{x}:{w}" for x, w in zip(*row, strict=True)] for row in zip(SEEN, WEIGHTS, strict=True)
    ]
    common = {"pooling": pooling, "max_length": 5}
    expected = bags(tmp_path, SEEN, weights="w", **common)
    assert (
        bags(tmp_path, joined("|", pairs), separator="|", weight_separator=":", **common)
        == expected
    )
    assert bags(tmp_path, pairs, weight_separator=":", **common) == expected
    with pytest.raises(UserError, match=r'features\.history\.weight_separator to ":"'):
        bags(tmp_path, joined("|", pairs), separator="|")


def test_an_id_without_its_weight_is_refused_and_namespaced_ids_are_no_pairs(tmp_path):
    with pytest.raises(UserError, match=r"row 2, column 'history'.* is not a weight"):
        bags(tmp_path, ["1:2|3:4", "5|6:1"], separator="|", weight_separator=":")
    named = [[f"genre:{n}" for n in ids] for ids in SEEN]
    assert bags(tmp_path, joined("|", named), separator="|") == bags(tmp_path, named)


def padded(value, before=False, lists=SEEN):
    fills = ([value] * (12 - len(ids)) for ids in lists)
    return [fill + ids if before else ids + fill for ids, fill in zip(lists, fills, strict=True)]


@pytest.mark.parametrize("ids", ["hash", "direct"])
@pytest.mark.parametrize(
    ("value", "before"), [(0, False), (-1, True), (999, False), ("<pad>", False)]
)
def test_padded_lists_are_refused_until_the_padding_is_named(tmp_path, value, before, ids):
    expected = bags(tmp_path, SEEN, max_length=4, ids=ids)
    forms = [(joined("|", padded(value, before)), {"separator": "|"})]
    if isinstance(value, int):
        forms += [
            (padded(value, before), {}),
            (np.array(padded(value, before), float).tolist(), {}),
        ]
    for history, keys in forms:
        with pytest.raises(UserError, match=rf'features\.history\.padding to "{value}"'):
            bags(tmp_path, history, **keys)
        assert bags(tmp_path, history, padding=value, max_length=4, ids=ids, **keys) == expected


def test_padding_is_kept_under_none_and_is_no_reason_to_refuse_a_resume(tmp_path):
    assert len(bags(tmp_path, padded(0), padding="none")["bags0"].flatten()) == 12 * len(SEEN)
    assert find_data(
        config_for(tmp_path, padded(0)).data_spec, pytest.fail, checks_lists=False
    ).files


def test_padding_takes_its_weights_with_it(tmp_path):
    expected = bags(tmp_path, SEEN, weights="w", pooling="mean")
    config = config_for(tmp_path, SEEN, weights="w", pooling="mean", padding=0)
    table = pq.read_table(config.data.train[0]).select(["label"])
    table = table.append_column("history", [padded(0)])
    pq.write_table(table.append_column("w", [padded(1.0, lists=WEIGHTS)]), config.data.train[0])
    assert read_all(config) == expected


@pytest.mark.parametrize(
    "lists",
    [
        RNG.integers(0, 50, (300, 10)),
        np.minimum(RNG.zipf(1.2, (300, 10)), 10**6),
        (RNG.random((300, 3)) < 0.05).astype(int),
        np.sort(RNG.integers(0, 30, (300, 10))),
        np.repeat(RNG.integers(0, 50, (300, 5)), 2, axis=1),
        np.column_stack([RNG.integers(1, 50, (300, 4)), RNG.integers(0, 2, 300)]),
    ],
    ids=["even", "skewed", "mostly-zero", "sorted", "doubled", "positional"],
)
def test_bags_of_one_length_are_no_evidence_of_padding(tmp_path, lists):
    assert len(bags(tmp_path, lists.tolist())["bags0"].flatten()) == lists.size


@pytest.mark.parametrize(
    "lists",
    [
        [["view"] * len(ids) + ["cart"] * (ids[0] % 2) for ids in SEEN],
        [sorted((RNG.zipf(1.5, len(ids)) % 200).tolist()) for ids in SEEN],
    ],
    ids=["events", "sorted"],
)
def test_an_id_that_repeats_in_lists_of_any_length_is_no_padding(tmp_path, lists):
    assert len(bags(tmp_path, lists)["bags0"].flatten()) == sum(map(len, lists))


def test_lists_that_were_padded_batch_by_batch_are_refused(tmp_path):
    lists = [ids + [0] * (9 + n // 64 - len(ids)) for n, ids in enumerate(SEEN)]
    with pytest.raises(UserError, match="padded with 0"):
        bags(tmp_path, lists)


@pytest.mark.parametrize(("form", "null"), [("{{{}}}", "\\N"), ("[{}]", "null")])
def test_unquoted_lists_are_refused_among_nulls_and_under_a_separator(tmp_path, form, null):
    texts = joined(",", [[f"a{n}" for n in ids] for ids in SEEN])
    history = [form.format(text) if n % 4 else null for n, text in enumerate(texts)]
    with pytest.raises(UserError, match="lists in brackets"):
        bags(tmp_path, history, separator=",")


def test_under_separator_none_a_printed_list_is_one_id():
    texts = ["[18, 24]", "{}", '[{"a": 1, "b": 2}]']
    assert rows_of(texts, separator="none") == rows_of([[text] for text in texts])


def test_fields_with_their_values_are_no_pairs(tmp_path):
    fields = [
        [f"{x}:{ids[0] % (n + 2)}" for n, x in enumerate(["age", "os", "sex", "city"])]
        for ids in SEEN
    ]
    assert bags(tmp_path, joined("|", fields), separator="|") == bags(tmp_path, fields)


def test_a_vector_as_text_is_refused_as_a_feature(tmp_path):
    vectors = RNG.normal(size=(300, 4)).round(2).tolist()
    for history, keys in (
        (list(map(str, vectors)), {}),
        (joined("|", vectors), {"separator": "|"}),
    ):
        with pytest.raises(UserError, match=r"Move it from features to data\.dense"):
            bags(tmp_path, history, **keys)


@pytest.mark.parametrize("odd", [*(joined(sign) for sign in "#/_:->"), ["1:0.5|2:1.5"] * 20])
def test_one_file_among_many_that_is_joined_otherwise_is_refused(tmp_path, odd):
    config = config_for(tmp_path, joined("|"), separator="|")
    for n in range(20):
        history = odd if n == 1 else joined("|")
        table = pa.table({"label": [0] * len(history), "history": history})
        pq.write_table(table, tmp_path / f"{n}.parquet")
    data = config.data.model_copy(update={"train": [str(tmp_path)]})
    with pytest.raises(UserError, match=r"/1\.parquet, column 'history': its lists seem"):
        found(config.model_copy(update={"data": data}))
