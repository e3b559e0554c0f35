"""Fuzzes the readers of checkpoints, exports or requests: each case is refused, or comes out right.

A case follows from the seed and its number, so `--case` replays it. It exits with 1 if any fails.
"""

import sys
from collections import Counter
from importlib import import_module
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.fuzz.cases import FAILED, VERDICTS, Outcome
from benchmarks.fuzz.supervisor import Limits, supervise
from benchmarks.harness.cli import new_parser
from benchmarks.harness.report import print_table, progress

TARGETS = ("checkpoint", "export", "request")


def main() -> None:
    parser = new_parser(__doc__, takes_overrides=False)
    parser.add_argument("--target", choices=TARGETS, required=True)
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--case", type=int, action="append", help="run only this one; repeatable")
    parser.add_argument("--memory-gb", type=float, default=4, help="beyond the imports'")
    parser.add_argument("--case-seconds", type=float, default=60, help="the limit for one case")
    flags = parser.parse_args()

    target = import_module(f"benchmarks.fuzz.{flags.target}s").Target
    limits = Limits(round(flags.memory_gb * 1e9), flags.case_seconds, 60 * flags.minutes)
    verdicts = Counter[str]()
    causes = Counter[str]()
    cpu_seconds = 0.0
    with TemporaryDirectory(prefix="shardline-fuzz-") as scratch:
        numbers = iter(flags.case or count())
        for outcome in supervise(lambda: target(Path(scratch)), flags.seed, numbers, limits):
            verdicts[outcome.verdict] += 1
            cpu_seconds += outcome.cpu_seconds
            if outcome.verdict == FAILED:
                causes[outcome.cause] += 1
            if flags.case or (outcome.verdict == FAILED and causes[outcome.cause] == 1):
                _show(outcome)
    row = {
        "Target": flags.target,
        "Cases": f"{verdicts.total():,}",
        "CPU seconds": f"{cpu_seconds:.0f}",
        **{verdict.capitalize(): f"{verdicts[verdict]:,}" for verdict in VERDICTS},
    }
    print_table([row], (f"{times} times: {cause}" for cause, times in causes.most_common()))
    sys.exit(bool(causes))


def _show(outcome: Outcome) -> None:
    progress(f"Case {outcome.number}, {outcome.verdict}: {outcome.description}\n{outcome.details}")


if __name__ == "__main__":
    main()
