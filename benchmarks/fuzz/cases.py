"""What a fuzzer's case is, and what may come of it."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Protocol

REFUSED = "refused"  # with the product's own error
RIGHT = "right"  # accepted, with the expected result
OTHER_MODEL = "another model"  # a well-formed file with valid checksums, and so other scores
FAILED = "failed"
VERDICTS = (REFUSED, RIGHT, OTHER_MODEL, FAILED)

ROOT = Path(__file__).parents[2]


class WrongOutcomeError(Exception):
    """The product has accepted what it should refuse, or has refused without saying why."""


@dataclass(frozen=True)
class Case:
    """One bad input. `run` gives it to the product and returns a verdict, or raises."""

    description: str
    run: Callable[[], str]


class Fuzzed(Protocol):
    """One of the product's readers, with some good input to start from."""

    def case(self, random: Random) -> Case: ...


@dataclass(frozen=True)
class Outcome:
    """What came of a case. Failures with the same `cause` are probably one fault."""

    number: int
    description: str
    verdict: str
    cause: str = ""
    details: str = ""
    cpu_seconds: float = 0


def make_case(target: Fuzzed, seed: int, number: int) -> Case:
    return target.case(Random(f"{seed}:{number}"))


def run_case(case: Case, number: int) -> Outcome:
    began = time.process_time()
    cause = ""
    details = ""
    try:
        verdict = case.run()
    except Exception as error:
        verdict = FAILED
        cause = _cause(error)
        details = "".join(traceback.format_exception(error, limit=-6))
    return Outcome(number, case.description, verdict, cause, details, time.process_time() - began)


def _cause(error: Exception) -> str:
    """Return the error's kind, and the last line of this project that it has passed."""
    if isinstance(error, WrongOutcomeError):
        return str(error).partition("\n")[0]
    frames = traceback.extract_tb(error.__traceback__)
    own = [x for x in frames if x.filename.startswith(str(ROOT)) and "-packages/" not in x.filename]
    return f"{type(error).__name__} at {Path(own[-1].filename).relative_to(ROOT)}:{own[-1].lineno}"
