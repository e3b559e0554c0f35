"""Slices and importance, against scikit-learn and against evaluating edited tables."""

import json
import operator
from functools import reduce
from unittest.mock import patch

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from sklearn.metrics import accuracy_score, mean_absolute_error, roc_auc_score

import shardline
from actors.score.tables import breakdown
from tests.support import command
from tests.support.samples import click_config, clicks
from tests.support.samples import found as found_data
from tests.support.scoring import Trained
from trainer.core.formatting import table_lines
from trainer.inference import feed, importance, slices
from trainer.inference.inputs.frames import Frame
from trainer.inference.inputs.reading import for_evaluation


def with_more(rows):
    numbers = np.arange(len(rows))
    more = {"kind": np.array(["a", "b", "c"])[numbers % 3], "size": numbers % 11 / 2}
    more["country"] = pa.array(numbers % 12, mask=numbers % 7 == 0)
    return pa.table(dict(zip(rows.column_names, rows.columns, strict=True)) | more)


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    """A task of each kind after one epoch, with a keyed table and hashed ones."""
    folder = tmp_path_factory.mktemp("mixed")
    pq.write_table(with_more(clicks(1200)), folder / "train.parquet")
    pq.write_table(with_more(clicks(600, seed=1, spread=2)), folder / "valid.parquet")
    data = {"label": ["label", "size", "kind"], "sample_weight": "importance", "group": "user"}
    data["derive"] = {"is_cheap": "price < 50"}
    config = click_config(
        folder / "train.parquet",
        data=data | {"valid": str(folder / "valid.parquet")},
        tasks={
            "size": {"kind": "regression", "center": 2, "scale": 2},
            "kind": {"kind": "multiclass", "classes": ["a", "b", "c"]},
        },
        tables={
            "user": {"rows": None},
            "item": {"rows": 10**6},
            "tag": {"rows": 60},
            "band": {"dim": 4},
        },
        features={
            "band": {"table": "band", "column": "country", "boundaries": [2.5, 10]},
            "history": {"max_length": 2},
        },
        train={"batch_size": 60},
        optimizer={"sparse": {"lr": 5}},
    )
    return Trained.alone(config.model_copy(update={"data": found_data(config).spec.data}), steps=20)


@pytest.fixture(scope="module")
def model(mixed):
    return shardline.load(mixed.checkpoint, device="cpu", batch_size=128)


def flat(metrics):
    return pd.json_normalize(metrics).iloc[0].to_dict()


def assert_as_scikit_learn(found, rows):
    weights = {"sample_weight": rows["importance"]}
    expected = {
        "label": {"auc": roc_auc_score(rows["label"], rows["score"], **weights)},
        "size": {"mae": mean_absolute_error(rows["size"], rows["score_size"], **weights)},
        "kind": {"accuracy": accuracy_score(rows["kind"], rows["score_kind"], **weights)},
    }
    assert found["rows"] == len(rows)
    for label, metrics in expected.items():
        assert {key: found["labels"][label][key] for key in metrics} == pytest.approx(metrics)


def test_each_value_and_known_and_unknown_ids_have_the_metrics_of_their_rows(mixed, model):
    found = model.evaluate(mixed.rows, by=["country", "tags", "is_cheap"])
    rows = model.predict(mixed.rows.to_pandas(), keep=mixed.rows.column_names)
    assert list(found["slices"]) == ["country", "tags", "is_cheap"]
    assert_as_scikit_learn(found["slices"]["tags"]["7"], rows[[7 in x for x in rows.tags]])
    assert_as_scikit_learn(found["slices"]["tags"][""], rows[rows.tags.map(len) == 0])
    assert_as_scikit_learn(found["slices"]["is_cheap"]["true"], rows[rows.price < 50])
    assert list(found["slices"]["country"]) == [*map(str, range(12)), ""]
    for value, metrics in found["slices"]["country"].items():
        assert_as_scikit_learn(metrics, rows[rows.country.fillna(-1) == int(value or -1)])

    trained_on = pq.read_table(mixed.saved.config.data.train[0]).to_pandas()
    for feature in ("user", "tags"):  # one of a keyed table, and a bag of a hashed one
        seen = set(trained_on[feature].explode().dropna())
        ids = rows[feature].explode()
        is_unknown = (ids.notna() & ~ids.isin(seen)).groupby(level=0).any()
        is_missing = ids.isna().groupby(level=0).all()
        masks = {"known": ~is_unknown & ~is_missing, "unknown": is_unknown, "missing": is_missing}
        assert list(found["ids"][feature]) == list(masks)
        for name, mask in masks.items():
            assert_as_scikit_learn(found["ids"][feature][name], rows[mask])
    assert list(found["ids"]["flag"]) == ["known"]
    whole = model.evaluate(mixed.rows)
    assert {key: found[key] for key in whole} == whole


def test_slices_stay_within_their_bins_and_come_out_the_same_from_any_shares(mixed, model):
    data, encoder = for_evaluation(mixed.saved)
    slicing, encoder = slices.slicing_by(["country"], "by", mixed.saved, encoder)

    def evaluation(*cuts):
        shares = (Frame(mixed.rows[cut]).samples(encoder) for cut in cuts)
        parts = (feed.evaluate(model._scorer, data, encoder, share, slicing) for share in shares)
        return reduce(operator.add, parts).slices

    with patch.object(slices, "SHARED_BINS", 13 * 16):
        whole = evaluation(np.s_[:])
        with patch.object(slices, "MAX_PENDING_VALUES", 1):
            shared = evaluation(np.s_[:3], np.s_[300:], np.s_[3:300])
    assert 8 < max(len(x.totals.auc.scores) for x in shared.columns["country"].values()) <= 16
    assert flat(shared.metrics(data.label)) == pytest.approx(flat(whole.metrics(data.label)), 1e-5)


def test_a_column_that_cannot_be_sliced_is_named_and_one_of_many_ids_is_not_listed(mixed, model):
    with pytest.raises(shardline.UserError, match="'countyr', which by names"):
        model.evaluate(mixed.rows, by="countyr")
    with pytest.raises(shardline.UserError, match=r"column 'pair': .* does not fit string"):
        model.evaluate(mixed.rows.append_column("pair", [[{"a": 1}] * 600]), by="pair")
    with patch.object(slices, "MAX_SLICES", 12):
        with pytest.raises(shardline.UserError, match="by: 'country' has more than 12 values"):
            model.evaluate(mixed.rows, by="country")
        found = model.evaluate(mixed.rows, by="user")
    assert (found["slices"], len(found["ids"]["user"])) == ({"user": None}, 3)


def test_a_value_has_one_spelling_and_its_control_codes_do_not_reach_the_terminal(mixed, model):
    texts = ["caf\u00e9", " cafe\u0301", "0", "-0.0", "a\x1b[2J", ""]
    found = model.evaluate(mixed.rows.append_column("shop", [texts * 100]), by="shop")
    (_, rows), *_ = breakdown(found)
    expected = {"0": "200", r"'a\x1b[2J'": "100", "caf\u00e9": "200", "(none)": "100"}
    assert dict(line.split()[:2] for line in table_lines(rows)[1:]) == expected


def test_a_feature_with_buckets_is_sliced_by_their_intervals(mixed, model):
    found = model.evaluate(mixed.rows, by="band")["slices"]["band"]
    rows = model.predict(mixed.rows.to_pandas(), keep=mixed.rows.column_names)
    bands = pd.cut(rows.country, [-np.inf, 2.5, 10, np.inf]).cat.codes
    assert list(found) == ["(-inf, 2.5]", "(2.5, 10]", "(10, inf]", ""]
    for code, metrics in zip([0, 1, 2, -1], found.values(), strict=True):
        assert_as_scikit_learn(metrics, rows[bands == code])


def test_a_row_counts_under_the_values_that_max_length_cuts_off(mixed, model):
    found = model.evaluate(mixed.rows, by="history")["slices"]["history"]
    lists = mixed.rows["history"].to_pandas().dropna()
    assert lists.map(len).max() > mixed.saved.config.features["history"].max_length
    counts = lists.map(set).explode().value_counts()
    assert {value: x["rows"] for value, x in found.items() if value} == counts.to_dict()


def test_the_ranking_counts_all_rows_and_names_the_label_of_its_metrics(mixed, model):
    found = model.evaluate(mixed.rows, importance=100)
    found["importance"]["baseline"]["rows"] = 7  # as if the others lacked the first label
    ((title, _),) = breakdown(found)
    assert title.endswith("over 100 rows. The loss is of all labels, and the rest for label:")


def drawn(rows, count, piece_rows):
    pieces = pa.table({"n": np.arange(rows)}).to_batches(piece_rows)
    return importance.draw(pieces, count)["n"].to_numpy()


def test_the_sample_is_uniform_in_random_order_and_independent_of_the_pieces():
    sample = drawn(100_000, 2000, 100_000)
    assert drawn(100_000, 2000, 777).tolist() == sample.tolist()
    assert len(set(sample)) == 2000
    assert np.abs(np.bincount(sample // 10_000) - 200).max() < 50
    assert abs(np.corrcoef(sample[1:], sample[:-1])[0, 1]) < 0.07


@pytest.mark.parametrize(
    "options",
    [{"device": "cpu"}, pytest.param({"device": "cuda", "compile": True}, marks=pytest.mark.gpu)],
    ids=["cpu", "gpu"],
)
def test_an_inputs_cost_is_that_of_shuffling_its_columns_in_the_table(trained, options):
    model = shardline.load(trained.checkpoint, batch_size=64, **options)
    found = model.evaluate(trained.rows, importance=150)["importance"]
    order = drawn(200, 150, 200)
    sample, donors = trained.rows.take(order), trained.rows.take(np.roll(order, -1))
    weights = {"history": ["dwell"], "recent": ["recency"]}

    def loss(*columns):
        table = {
            name: (donors if name in columns else sample)[name] for name in sample.schema.names
        }
        return sum(x["logloss"] for x in model.evaluate(table)["labels"].values())

    baseline = loss()
    assert (found["baseline"]["loss"], found["baseline"]["rows"]) == (pytest.approx(baseline), 150)
    costs = {entry["name"]: entry["cost"] for entry in found["ranking"]}
    inputs = [*trained.saved.config.features, "price"]
    expected = {name: loss(name, *weights.get(name, [])) - baseline for name in inputs}
    assert costs == pytest.approx(expected, abs=1e-7)
    assert min(map(abs, costs.values())) > 1e-6  # or an input that is left in place would pass
    assert list(costs.values()) == sorted(costs.values(), reverse=True)


def test_the_command_prints_both_as_tables_or_json_from_text_as_from_parquet(
    mixed, model, tmp_path
):
    expected = model.evaluate(mixed.rows, by="country", importance=True)
    top = expected["importance"]["ranking"][0]
    path = tmp_path / "valid.jsonl"
    mixed.rows.to_pandas().to_json(path, orient="records", lines=True, double_precision=15)
    flags = "evaluate", mixed.checkpoint, "--device", "cpu", "--by", "country", "--importance"
    printed = json.loads(command.shardline(*flags, "--json", "--data", path).output())
    assert flat(printed["slices"]) == pytest.approx(flat(expected["slices"]), 1e-5)
    assert flat(printed["ids"]) == pytest.approx(flat(expected["ids"]), 1e-5)
    pairs = zip(printed["importance"]["ranking"], expected["importance"]["ranking"], strict=True)
    for ours, theirs in pairs:
        assert flat(ours) == pytest.approx(flat(theirs), abs=1e-6)

    text = command.shardline(*flags, "--data", mixed.saved.config.data.valid[0]).output()
    lines = [" ".join(line.split()) for line in text.splitlines()]
    none = expected["slices"]["country"][""]["labels"]["size"]
    unknown = expected["ids"]["user"]["unknown"]
    assert f"(none) {none['rows']} {none['rmse']:.4f} {none['mae']:.4f}" in lines
    for start in (
        f"user unknown {unknown['rows']} {unknown['auc']:.4f}",
        f"{top['name']} {top['kind']} {top['cost']:+.4f}",
    ):
        assert any(line.startswith(start) for line in lines), text
