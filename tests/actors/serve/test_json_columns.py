"""`POST /predict` and `POST /recommend`."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pyarrow as pa
import pytest

from tests.actors.serve.support import REQUEST, row_by_row, serving_here
from tests.support.recommending import assert_lists
from tests.support.scoring import as_tensor, assert_scores
from trainer.serving.export import Export


def with_text(column, text):
    """`REQUEST` as bytes, with a column that JSON's writer would not write so."""
    return json.dumps(REQUEST | {column: "?"}).encode().replace(b'"?"', text)


def test_served_scores_are_the_plain_models_for_every_label(server, trained):
    answer = server.predict(trained.rows.to_pydict())  # with columns that the model does not read
    assert list(answer) == ["version", "score", "score_label", "score_liked"]
    assert answer.pop("version") == 1
    assert_scores(as_tensor(pa.table(answer)), trained.expected, 1e-5)


def test_a_number_that_makes_a_score_overflow_is_refused(server):
    dwell = [[0.5, 0.25], [3e38, 3e38], [0.5, 0.25]]
    message = server.post("/predict", REQUEST | {"dwell": dwell}).refusal()
    assert message.startswith("Row 2 has a score that is not finite") and "'dwell'" in message


def test_a_scalar_and_a_list_of_one_list_stand_for_every_row(server, expected):
    assert server.predict(REQUEST)["score"] == expected
    assert server.predict(row_by_row(REQUEST))["score"] == expected


def test_names_may_differ_in_case_and_are_checked_all_the_same(server, expected):
    request = {name.upper(): values for name, values in REQUEST.items()}
    assert server.predict(request)["score"] == expected
    assert "'HISTORY'" in server.post("/predict", request | {"HISTORY": [5, 9, 1]}).refusal()


def test_no_candidates_get_no_scores(server):
    request = REQUEST | {"item": [], "price": [], "tags": [[]], "flag": []}
    assert server.predict(request)["score"] == []


@pytest.mark.parametrize("flat", [[5, 9, 1], ["item-5"], [], [[5], 9, 1]])
def test_a_flat_list_in_a_column_of_lists_is_refused_with_both_right_forms(server, flat):
    message = server.post("/predict", REQUEST | {"seen": flat}).refusal()
    assert all(part in message for part in ("'seen'", "[[5, 9]]", "[[5], [9]]"))


def test_a_column_that_was_trained_as_joined_text_takes_a_text_for_each_row(joining):
    request = {"user": 7, "item": [1, 2, 3], "price": 4, "tags": [[1, 2], [], [3]]}
    assert joining.predict(request | {"tags": ["1|2", None, "3"]}) == joining.predict(request)
    for wrong in ([1, 2, 3], [["1"], "23", ["4"]], ["23", ["1"], ["4"]], ["1;2", "", "3"]):
        assert "'tags'" in joining.post("/predict", request | {"tags": wrong}).refusal()


@pytest.mark.parametrize("first", [2**53, 2**63 - 3, 2**63 - 1, 2**64, -(2**63) - 1, 10**30])
def test_large_integer_ids_keep_every_digit(server, first):
    ids = [first, first + 1, first + 2]
    same = REQUEST | {"item": "item-1", "price": 1, "tags": [[]], "flag": 0}
    scores = server.predict(same | {"user": ids})["score"]
    assert len(set(scores)) == 3
    assert scores == server.predict(same | {"user": list(map(str, ids))})["score"]
    assert server.predict(same | {"user": ids[1]})["score"] == pytest.approx([scores[1]], abs=1e-6)


def test_ids_may_mix_integers_texts_and_nulls(server):
    mixed = server.predict(REQUEST | {"user": [7, "ann", None], "seen": [["4", 2]]})
    assert mixed == server.predict(REQUEST | {"user": ["7", "ann", None]})


@pytest.mark.parametrize(
    ("column", "text"),
    [
        ("price", b"NaN"),
        ("price", b"[1, -Infinity, 2]"),
        ("price", b"1e999"),
        ("price", b'[1, "dear", 2]'),
        ("price", b"[1, 2]"),
        ("price", b"[1, 2, 3,]"),
        ("price", b"1" + b"0" * 400),
        ("user", b'7, "user": 8'),
        ("user", b'7, "us\\u0065r": 8'),
        ("user", b'{"id": 7}'),
        ("user", b"[[7, 8, 9]]"),
        ("user", b"1.2345678901234567e18"),
        ("user", b'[1.2345678901234567e18, "ann", 7]'),
        ("user", b"[1.5, 9007199254740993, 7]"),
        ("user", b"9" * 5000),
        ("user", b'"\xff"'),
        ("user", b'"\\ud800"'),
        ("flag", b"[0, 1, 2]"),
        ("flag", b"-1"),
        ("tags", b"[[[1]]]"),
        ("tags", b"[" * 500 + b"]" * 500),
        ("tags", b"[" * 90_000 + b"]" * 90_000),
        ("tags", b'"1|2"'),
        ("dwell", b"[[0.5]]"),
    ],
    ids=lambda value: str(value[:20]),
)
def test_a_bad_column_is_named_and_harms_no_later_request(server, expected, column, text):
    message = server.post("/predict", with_text(column, text)).refusal()
    assert repr(column) in message
    assert len(message) < 600
    assert server.predict(REQUEST)["score"] == expected


def test_a_missing_column_is_named_with_its_misspelling(server):
    request = {name.replace("price", "prize"): values for name, values in REQUEST.items()}
    message = server.post("/predict", request).refusal()
    assert "'price'" in message
    assert "'prize'" in message


@pytest.mark.parametrize("body", [b"", b"[{}]", b"7", b"user=7", "{}".encode("utf-16")])
def test_a_body_that_is_no_object_gets_an_example(server, body):
    assert '{"user": 7' in server.post("/predict", body).refusal()


def test_a_byte_order_mark_is_skipped(server, expected):
    body = json.dumps(REQUEST).encode("utf-8-sig")
    assert server.post("/predict", body).answer()["score"] == expected


def test_only_plain_json_is_taken(server):
    for wrong in ({"Content-Type": "text/plain"}, {"Content-Encoding": "gzip"}):
        server.post("/predict", REQUEST, wrong).refusal(415)
    server.post("/predict", REQUEST, {"Content-Type": "Application/JSON; charset=utf-8"}).answer()


def test_what_is_over_a_limit_is_refused_before_it_is_scored(server):
    alike = REQUEST | {"price": 1, "tags": [[]], "flag": 0, "item": list(range(300))}
    assert len(server.predict(alike)["score"]) == 300
    with patch.object(Export, "predict", side_effect=AssertionError):
        message = server.post("/predict", alike | {"item": list(range(301))}).refusal(413)
        assert "'item' has 301 rows, and the limit is 300" in message
        for name, long in {"user": "u" * 20_000, "seen": [[1] * 10_000]}.items():
            message = server.post("/predict", alike | {name: long}).refusal(413)
            assert f"{name!r} is too long to stand for 300 rows" in message
        assert "'256'" in server.post("/predict", dict.fromkeys(map(str, range(999)))).refusal()
    server.predict(REQUEST | {"user": "u" * 20_000})  # for few rows, it is not too long


def test_an_export_that_does_not_say_which_columns_have_lists_takes_both_forms(
    ranker, expected, tmp_path
):
    spec = Path(shutil.copytree(ranker, tmp_path / "old"), "spec.json")
    entries = json.loads(spec.read_text())
    del entries["lists"], entries["checksum"]
    spec.write_text(json.dumps(entries))
    with serving_here(spec.parent) as client:
        assert client.predict(REQUEST)["score"] == expected


def test_recommendations_are_the_plain_models(retrieving, retrievers):
    model = retrievers("two_tower")
    queries = model.queries.to_pydict()

    def lists(path, **options):
        answer = retrieving.post(path, queries | options).answer()
        assert answer.pop("version") == 1
        return pa.table(answer)

    assert_lists(lists("/recommend"), model.expected, queries["history"])
    assert_lists(lists("/recommend", top=3), model.expected, queries["history"], top=3)
    assert_lists(lists("/recommend?top=4&include_seen=true"), model.expected, None, top=4)


def test_top_is_checked_and_limited(retrieving):
    query = {"user": 3, "hour": 0.5, "history": [["item-1"]]}
    for top in (0, 2.5, "many", None, True, [3]):
        assert "top" in retrieving.post("/recommend", query | {"top": top}).refusal()
    assert "tpo" in retrieving.post("/recommend?tpo=3", query).refusal()
    assert "limit of 50" in retrieving.post("/recommend?top=51", query).refusal(413)
    many = query | {"user": list(range(21))}
    assert "limit of 1,000" in retrieving.post("/recommend?top=50", many).refusal(413)


def test_the_wrong_endpoint_for_a_model_names_the_right_one(server, retrieving, ranker):
    message = server.post("/recommend", REQUEST).refusal()
    assert "/predict" in message
    assert str(ranker) not in message
    assert "/recommend" in retrieving.post("/predict", {}).refusal()
