import pyarrow as pa

from benchmarks.quality.retrieval import DAY, most_popular, recall


def test_recent_events_rank_first_and_older_ones_break_ties():
    days = [0, 0, 0, 0, 9, 9, 10, 10]
    events = pa.table({"movie_id": [1, 1, 1, 3, 2, 3, 4, 4], "timestamp": [DAY * x for x in days]})
    assert most_popular(events, 2) == [4, 3, 2, 1]
    assert most_popular(events, 100) == [1, 3, 4, 2]


def test_seen_movies_make_room_and_are_never_hits():
    rows = pa.table({"movie_id": [3, 3, 1, 9], "seen": [[], [1], [1], [1, 2, 3]]})
    assert recall([1, 2, 3, 4], rows, top=2) == 1 / 4
