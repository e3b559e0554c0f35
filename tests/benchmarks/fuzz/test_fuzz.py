"""A seeded slice of each fuzzer, and proof that they notice what they are meant to."""

import os
import signal
import time
from collections import Counter
from contextlib import closing
from unittest.mock import patch

import pytest

from benchmarks.fuzz import checkpoints, exports, requests
from benchmarks.fuzz.cases import FAILED, REFUSED, RIGHT, Case, make_case, run_case
from benchmarks.fuzz.models import EXPORTS, RUNS
from benchmarks.fuzz.supervisor import Limits, supervise

KEYED = RUNS[1:2]


@pytest.fixture(scope="module")
def scratch(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def outcomes(target, cases):
    return (run_case(make_case(target, 0, number), number) for number in range(cases))


def assert_sound(target, cases):
    found = list(outcomes(target, cases))
    assert [f"{x.description}\n{x.details}" for x in found if x.verdict == FAILED] == []
    verdicts = Counter(x.verdict for x in found)
    assert min(verdicts[REFUSED], verdicts[RIGHT]) > cases / 10


def test_a_damaged_checkpoint_is_refused_or_read_right(scratch):
    assert_sound(checkpoints.Target(scratch, KEYED, ["predict", "resume"]), 80)


def test_a_damaged_export_is_refused_or_read_right_thanks_to_its_checksums(scratch):
    target = exports.Target(scratch, KEYED)
    assert_sound(target, 150)
    with patch("trainer.serving.export.verify_files"):
        assert any("gives other results" in x.cause for x in outcomes(target, 150))


def test_a_malformed_request_is_refused_or_answered_right(scratch):
    with closing(requests.Target(scratch, KEYED, EXPORTS)) as target:
        assert_sound(target, 200)


class Unruly:
    """Its cases end in each way that must not end the fuzzer, and the last one well."""

    def __init__(self):
        self._runs = {
            make_case(Drawn(), 0, number).description: run
            for number, run in enumerate(
                [
                    lambda: os.kill(os.getpid(), signal.SIGKILL),
                    lambda: bytes(2**30),
                    lambda: time.sleep(600),
                    lambda: RIGHT,
                ]
            )
        }

    def case(self, random):
        name = Drawn().case(random).description
        return Case(name, self._runs[name])


class Drawn:
    def case(self, random):
        return Case(str(random.random()), None)


def test_a_crash_a_hang_and_a_lack_of_memory_are_reported_with_their_cases():
    def outcomes_of(numbers, seconds):
        return list(supervise(Unruly, 0, iter(numbers), Limits(2**28, seconds, 600)))

    crashed, greedy, fine = outcomes_of([0, 1, 3], 60)
    assert (crashed.number, crashed.cause) == (0, "the process died of SIGKILL")
    assert crashed.description == make_case(Drawn(), 0, 0).description
    assert greedy.cause.startswith("MemoryError")
    assert (fine.number, fine.verdict) == (3, RIGHT)
    (hung,) = outcomes_of([2], 0.05)
    assert (hung.verdict, hung.cause) == (FAILED, "no answer within 0.05 s")
