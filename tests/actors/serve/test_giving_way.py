import sys
from unittest.mock import Mock

from actors.serve.giving_way import giving_way


def event(is_set, comes_in_time):
    return Mock(is_set=lambda: is_set, wait=Mock(return_value=comes_in_time))


def pauses_in_ten_calls(idle):
    with giving_way(idle):
        for _ in range(10):
            abs(1)
    assert sys.getprofile() is None
    return idle.wait.call_count


def test_work_pauses_at_its_calls_only_while_there_are_requests():
    assert pauses_in_ten_calls(event(is_set=True, comes_in_time=True)) == 0
    assert pauses_in_ten_calls(event(is_set=False, comes_in_time=True)) >= 10


def test_work_stops_pausing_for_a_server_that_is_never_idle():
    assert pauses_in_ten_calls(event(is_set=False, comes_in_time=False)) == 1
