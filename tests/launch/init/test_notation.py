"""`init` on lists, vectors and files as people have them gives the config of a clean twin."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from launch.config.loader import load_config
from tests.support.command import shardline
from tests.support.samples import found, read_all

ROWS = 1500
RNG = np.random.default_rng(0)
LOG = pd.DataFrame({"clicked": RNG.integers(2, size=ROWS), "user_id": RNG.integers(90, size=ROWS)})
SEEN = [RNG.integers(1, 40, RNG.integers(2, 9)).tolist() for _ in range(ROWS)]
VECTORS = RNG.normal(size=(ROWS, 6)).round(2)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def run_init(*arguments):
    return shardline("init", *arguments, "--label", "clicked", "--output", "a.yaml", "--overwrite")


def init(*arguments):
    said = run_init(*arguments).output()
    return load_config("a.yaml"), said


def init_with(name, **columns):
    frame = LOG.assign(**columns)
    frame.to_parquet(name) if name.endswith(".parquet") else frame.to_csv(name, index=False)
    return init(name)


def assert_twins(config, twin):
    assert (config.tables, config.data.dense) == (twin.tables, twin.data.dense)
    assert read_all(config) == read_all(twin)


def joined(sign, lists=SEEN):
    return [sign.join(map(str, ids)) for ids in lists]


HISTORIES = {
    **{
        f"{n}.csv": joined(sign)
        for n, sign in enumerate(["^", "\x1d", "\x02", "#", ">", "_", "::", ", "])
    },
    "printed.csv": SEEN,
    "arrays.csv": list(map(np.array, SEEN)),
    "padded.parquet": [ids + [0] * (256 - len(ids)) for ids in SEEN],
    "padded.csv": joined("|", [[-1] * (9 - len(ids)) + ids for ids in SEEN]),
}


@pytest.mark.parametrize("name", HISTORIES)
def test_a_history_however_it_is_written_gives_the_bags_of_plain_lists(name):
    config, _ = init_with(name, history=HISTORIES[name])
    assert config.features["history"].pooling == "mean"
    assert_twins(config, init_with("clean.parquet", history=SEEN)[0])


def test_lists_of_words_that_few_users_share_are_split_into_ids():
    interests = [[f"tag{n}" for n in SEEN[user]] for user in LOG["user_id"]]
    config, _ = init_with("a.csv", history=joined("^", interests))
    assert_twins(config, init_with("clean.parquet", history=interests)[0])


@pytest.mark.parametrize(
    ("sign", "weight", "pooling"), [("|", 0.25, "mean"), (",", 1, "mean"), (" ", -0.5, "sum")]
)
def test_id_weight_pairs_become_a_weighted_feature(sign, weight, pooling):
    pairs = [[f"{x}:{weight * (1 + n % 3)}" for n, x in enumerate(ids)] for ids in SEEN]
    config, _ = init_with("a.csv", history=joined(sign, pairs))
    feature = config.features["history"]
    assert (feature.separator, feature.weight_separator, feature.pooling) == (sign, ":", pooling)
    twin, _ = init_with("clean.parquet", history=SEEN)
    assert read_all(config)["bags1"] == read_all(twin)["bags1"]


@pytest.mark.parametrize(
    "form", ["item_{0}", "{0}-{1}", "{0}/{1}/5", "1{0:02}:{1:02}", "[Rec, part {0}]"]
)
def test_an_id_of_several_parts_stays_whole(form):
    texts = [form.format(n % 40, n % 3) if n % 4 else f"Film{n % 9}" for n in range(ROWS)]
    feature = init_with("a.csv", title=texts)[0].features["title"]
    assert (feature.separator, feature.weight_separator, feature.pooling) == (None, None, "sum")


@pytest.mark.parametrize(
    ("name", "vectors"),
    [
        ("a.parquet", VECTORS.tolist()),
        ("a.csv", VECTORS.tolist()),
        ("a.csv", joined("|", VECTORS)),
        ("a.csv", joined(" ", VECTORS)),
        ("a.parquet", (VECTORS > 0).astype(int).tolist()),
        ("a.parquet", (40 * VECTORS).astype(int).tolist()),
    ],
    ids=["list", "printed", "bars", "spaces", "multi-hot", "quantised"],
)
def test_a_column_of_vectors_is_dense(name, vectors):
    config, _ = init_with(name, taste=vectors)
    assert (config.data.dense, list(config.features)) == (["taste"], ["user_id"])
    assert found(config).spec.data.vectors == {"taste": 6}


def test_bags_of_one_length_stay_ids_and_ragged_fractions_are_left_out():
    minutes = [[n / 8 + 0.01 for n in ids] for ids in SEEN]
    columns = {"slate": RNG.integers(50, size=(ROWS, 4)).tolist(), "minutes": joined("|", minutes)}
    config, said = init_with("a.csv", **columns)
    assert (config.data.dense, list(config.features)) == ([], ["user_id", "slate"])
    assert config.features["slate"].padding is None
    assert "'minutes' is left out: it holds lists of fractions" in said


def test_a_vector_that_only_clicked_rows_have_is_left_out():
    after = [
        x if clicked else None for x, clicked in zip(VECTORS.tolist(), LOG["clicked"], strict=True)
    ]
    assert "'gaze' is left out: it gives the label away" in init_with("a.parquet", gaze=after)[1]


TITLED = LOG.assign(title=[f"Été {n % 30}" for n in range(ROWS)])
CSV = TITLED.to_csv(index=False)
SAVERS = {
    "a.jsonl": lambda name: TITLED.to_json(name, orient="records", lines=True),
    "a.orc": TITLED.to_orc,
    "a.feather": TITLED.to_feather,
    "a.csv.bz2": lambda name: TITLED.to_csv(name, index=False),
    "utf16.csv": lambda name: TITLED.to_csv(name, index=False, sep="\t", encoding="utf-16"),
    "title.csv": lambda name: Path(name).write_text(f"Clicked\nRows that were, or not\n{CSV}"),
    "words.csv": lambda name: TITLED.replace({"clicked": {0: "no", 1: "yes"}}).to_csv(name),
    "signed.csv": lambda name: TITLED.replace({"clicked": {0: -1}}).to_csv(name),
}


@pytest.fixture
def twin():
    Path("twin").mkdir()
    TITLED.to_parquet("twin/clean.parquet")
    return init("twin")[0]


@pytest.mark.parametrize("name", SAVERS)
def test_an_ordinary_file_gives_the_config_of_its_clean_twin(twin, name):
    SAVERS[name](name)
    config, _ = init(name)
    assert config.train == twin.train
    assert_twins(config, twin)


@pytest.mark.parametrize(
    ("content", "advice", "flags"),
    [
        (CSV.encode("latin-1"), "data.encoding or --encoding", ["--encoding", "latin-1"]),
        (CSV.split("\n", 1)[1].encode(), "no header", ["--columns", "clicked,user_id,title"]),
    ],
    ids=["latin-1", "no-header"],
)
def test_an_ambiguous_file_is_refused_with_a_flag_that_works(twin, content, advice, flags):
    Path("a.csv").write_bytes(content)
    refusal = run_init("a.csv").refusal()
    assert advice in refusal
    assert flags[0] in refusal
    assert_twins(init("a.csv", *flags)[0], twin)


def test_tabs_without_quoting_are_noted_with_their_line_and_written_into_the_config():
    titles = [f'"Big {n % 5}' if n % 50 == 35 else f"Film {n % 30}" for n in range(ROWS)]
    rows = [("title", *LOG), *zip(titles, LOG["clicked"], LOG["user_id"], strict=True)]
    Path("a.tsv").write_text("\n".join(joined("\t", rows)))
    config, said = init("a.tsv")
    assert "line 37" in said
    assert config.data.quoting == "none"
    assert len(read_all(config)) + len(read_all(config, "valid")) == ROWS


def test_csv_beside_parquet_and_side_files_give_the_config_of_one_file():
    twin, _ = init_with("clean.parquet", history=SEEN)
    Path("log").mkdir()
    LOG.assign(history=SEEN)[:700].to_parquet("log/a.parquet")
    LOG.assign(history=joined("^"))[700:].to_csv("log/b.csv", index=False)
    Path("log/schema.pbtxt").write_text("feature {}")
    Path("log/train_stats.json").write_text('{"rows": 1500}')
    config, said = init("log")
    assert "schema.pbtxt" in said
    assert_twins(config, twin)


def test_the_working_directory_may_be_the_data_and_hold_the_config():
    TITLED.to_csv("clicks.csv", index=False)
    for _ in ("a new config", "and one over it"):
        config, _ = init(".")
        assert [Path(file.path).name for file in found(config).files["train"]] == ["clicks.csv"]


@pytest.mark.parametrize(("sign", "inner"), [("\x01", "\x02"), (";", ",")])
def test_id_weight_pairs_of_any_notation_are_split(sign, inner):
    pairs = [[f"{x}{inner}0.{1 + n}" for n, x in enumerate(ids)] for ids in SEEN]
    feature = init_with("a.parquet", history=joined(sign, pairs))[0].features["history"]
    assert (feature.separator, feature.weight_separator) == (sign, inner)


def test_an_outcome_that_is_false_wherever_it_is_set_is_left_out():
    returned = [False if clicked and n % 2 else None for n, clicked in enumerate(LOG["clicked"])]
    assert "'x' is left out: it gives the label away" in init_with("a.parquet", x=returned)[1]
