import pyarrow.parquet as pq
import pytest

from configs.prepare_movietweetings import prepare
from tests.support.command import real_data
from trainer.core.errors import UserError

MOVIES = "0000001::Tom: A Story (Part 2) (1999)::Drama|Short\r\n0000002::Été (2001)::\r\n\r\n"


def prepared(folder, ratings):
    (folder / "movies.dat").write_text(MOVIES, encoding="utf-8-sig")
    (folder / "ratings.dat").write_text(ratings)
    prepare(folder / "ratings.dat", folder / "movies.dat", folder)
    splits = ("train", "valid", "test")
    return [row for s in splits for row in pq.read_table(folder / f"{s}.parquet").to_pylist()]


def test_a_sample_knows_only_strictly_earlier_ratings(tmp_path):
    rows = prepared(tmp_path, "7::0000001::8::30\n7::0000002::3::10\n7::0000001::10::10\n")
    assert [(r["movie_id"], r["label"], r["year"], r["genres"]) for r in rows] == [
        (1, 1, 1999, ["Drama", "Short"]),
        (2, 0, 2001, []),
        (1, 1, 1999, ["Drama", "Short"]),
    ]
    priors = [(r["history"], r["n_prior"], r["prior_mean_rating"]) for r in rows]
    assert priors == [([], 0, None), ([], 0, None), ([1, 2], 2, 6.5)]


@pytest.mark.parametrize(
    ("ratings", "message"),
    [("7::1::8::30\n7,1,8,30\n", "line 2: expected user::"), ("7::3::8::30\n", "lacks movie 3")],
)
def test_a_bad_line_in_the_ratings_is_named(tmp_path, ratings, message):
    with pytest.raises(UserError, match=message):
        prepared(tmp_path, ratings)


def test_an_existing_output_is_refused_and_no_split_is_written(tmp_path):
    (tmp_path / "test.parquet").write_text("mine")
    with pytest.raises(UserError, match=r"test\.parquet exists\. Add --overwrite"):
        prepared(tmp_path, "7::0000001::8::30\n")
    assert [path.read_text() for path in tmp_path.glob("*.parquet*")] == ["mine"]
    prepare(tmp_path / "ratings.dat", tmp_path / "movies.dat", tmp_path, overwrite=True)
    assert len(pq.read_table(tmp_path / "test.parquet")) == 1


def test_the_raw_files_give_the_reference_splits(tmp_path):
    reference = real_data("movietweetings")
    raw = real_data("movietweetings/raw")
    prepare(raw / "ratings.dat.gz", raw / "movies.dat.gz", tmp_path)
    for name in ("train.parquet", "valid.parquet", "test.parquet"):
        assert pq.read_table(tmp_path / name).equals(pq.read_table(reference / name))
