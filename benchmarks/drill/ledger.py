"""The record of a drill's runs, by which it is stopped, continued, shared and replayed."""

import fcntl
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from pydantic import BaseModel

from benchmarks.drill.scenarios import Scenario
from benchmarks.harness.report import print_table


class Order(BaseModel):
    """All that decides a run's faults."""

    number: int
    seed: int
    scenario: Scenario
    faults: int
    kinds: list[str]  # if any, the faults in their order
    overrides: list[str]


class Record(BaseModel):
    """A finished run."""

    order: Order
    commit: str
    struck: list[str] = []  # the kind of each proven fault
    missed: list[str] = []
    failure: str | None = None
    versions: int = 0  # full exports and deltas that were checked
    requests: int = 0
    seconds: float = 0
    cpu_seconds: float = 0


class Ledger:
    """A folder with a line for each finished run. Several drills may use it at once."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self.folder = folder
        self._lines = folder / "runs.jsonl"
        self._lines.touch()

    def add(self, record: Record) -> None:
        with self._lines.open("a") as file:
            file.write(record.model_dump_json() + "\n")

    def records(self) -> list[Record]:
        return [Record.model_validate_json(x) for x in self._lines.read_text().splitlines()]

    def runs(self) -> dict[int, Record]:
        """Return each run's last record, by its number."""
        return {record.order.number: record for record in self.records()}

    def faults(self) -> Counter[str]:
        """Count the proven faults of the runs that have passed, by kind."""
        return Counter(kind for x in self.runs().values() if not x.failure for kind in x.struck)

    @contextmanager
    def next_number(self) -> Iterator[int]:
        """Yield the first number of a run that is neither finished nor under way."""
        for number in count(1):
            claim = self.folder / f"run-{number}.lock"
            with claim.open("w") as file:
                try:
                    fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    continue
                is_free = number not in self.runs()
                if is_free:
                    yield number
                claim.unlink(missing_ok=True)
                if is_free:
                    return

    def print(self) -> None:
        runs = self.runs()
        passed = [x for x in runs.values() if not x.failure]
        faults = self.faults()
        rows = [{"Fault": kind, "Count": str(faults[kind])} for kind in sorted(faults)]
        scenarios = Counter(x.order.scenario for x in passed)
        mended = {x.order.number for x in self.records() if x.failure} & {
            x.order.number for x in passed
        }
        print_table(
            [*rows, {"Fault": "all", "Count": str(faults.total())}],
            [
                f"Runs that passed: {', '.join(f'{n} {x}' for x, n in scenarios.items()) or 0}",
                f"Of those, runs that had failed before: {len(mended)}",
                f"Versions checked: {sum(x.versions for x in passed):,}",
                f"Requests checked: {sum(x.requests for x in passed):,}",
                f"Faults that missed, and are not counted: {sum(len(x.missed) for x in passed)}",
                f"Minutes: {sum(x.seconds for x in passed) / 60:.0f}, and of one core: "
                f"{sum(x.cpu_seconds for x in passed) / 60:.0f}",
                f"Commits: {', '.join(dict.fromkeys(x.commit for x in passed))}",
                *(f"Run {n} FAILED with {x.failure}" for n, x in runs.items() if x.failure),
            ],
        )
