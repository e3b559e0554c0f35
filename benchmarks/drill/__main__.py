"""Strikes runs with seeded faults, and checks that each ends as if undisturbed."""

import ctypes
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from random import Random

import numpy as np
import torch
import xxhash

from benchmarks.drill.checks import DrillError, Outcome, check_equal
from benchmarks.drill.faults import Missed
from benchmarks.drill.kinds import KINDS, plan
from benchmarks.drill.ledger import Ledger, Order, Record
from benchmarks.drill.run import PROJECT_ROOT, DrillRun
from benchmarks.drill.scenarios import Scenario
from benchmarks.harness import cli
from benchmarks.harness.report import progress

RUN_FAULTS = 40
ROUND = (Scenario.LIVE, Scenario.S3, Scenario.EPOCHS, Scenario.LIVE, Scenario.S3, Scenario.NODES)

_PR_SET_CHILD_SUBREAPER = 36


def main() -> None:
    parser = cli.new_parser(__doc__)
    add = parser.add_argument
    add("--faults", type=int, default=RUN_FAULTS, help="go on until the ledger has so many")
    add("--ledger", type=Path, help="a folder that keeps the runs, so that a drill can go on later")
    add("--seed", type=int, default=0)
    add("--scenario", type=Scenario, choices=list(Scenario), help="by default, each CPU's in turn")
    add("--kind", action="append", default=[], choices=list(KINDS), help="one run of just these")
    add("--replay", type=int, metavar="RUN", help="repeat this run of the ledger, and end")
    options = parser.parse_args()
    scenario = options.scenario or Scenario.LIVE
    if unfit := [name for name in options.kind if scenario not in KINDS[name].scenarios]:
        parser.error(f"a run of the scenario {scenario} cannot have {unfit[0]}")

    # The processes of a killed driver become ours, so none can live on unseen.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        ledger = Ledger(options.ledger or Path(scratch))
        if options.replay:
            if options.replay not in ledger.runs():
                parser.error(f"the ledger has no run {options.replay}")
            ledger.add(drill(ledger.runs()[options.replay].order, ledger))
        while not options.replay and ledger.faults().total() < options.faults:
            with ledger.next_number() as number:
                in_turn = scenario if options.kind else ROUND[(number - 1) % len(ROUND)]
                order = Order(
                    number=number,
                    seed=options.seed,
                    scenario=options.scenario or in_turn,
                    faults=len(options.kind) or min(options.faults, RUN_FAULTS),
                    kinds=options.kind,
                    overrides=options.overrides,
                )
                ledger.add(record := drill(order, ledger))
            if options.kind or record.failure or not record.struck:
                break
        ledger.print()
        sys.exit(any(x.failure or not x.struck for x in ledger.runs().values()))


def drill(order: Order, ledger: Ledger) -> Record:
    """Take one run through its faults. If it fails, the ledger gets a copy of its folder."""
    record = Record(order=order, commit=_commit())
    steps = order.scenario.steps(order.faults)
    expected, scores = _reference(order, steps, record.commit, ledger)
    began = time.monotonic()
    cpu_began = sum(os.times()[:4])
    with _home() as home:
        try:
            with DrillRun(order.scenario, steps, home, order.overrides, scores) as run:
                _disturb(run, record)
                check_equal(run.finish(), expected)
            if order.scenario.is_followed:
                record.versions = len(run.audit.checked)
                record.requests = len(run.client.replies)
        except DrillError as error:
            record.failure = str(error)
            kept = ledger.folder / f"run-{order.number}"
            shutil.rmtree(kept, ignore_errors=True)
            shutil.copytree(home, kept, ignore=shutil.ignore_patterns("t"))
    record.seconds = time.monotonic() - began
    record.cpu_seconds = sum(os.times()[:4]) - cpu_began
    progress(f"run {order.number}: {record.failure or 'passed'}")
    return record


def _disturb(run: DrillRun, record: Record) -> None:
    order = record.order
    rng = Random(f"{order.seed} {order.number}")
    kinds = [KINDS[x] for x in order.kinds] or plan(order.scenario, order.faults, rng)
    run.train(3)  # so that there is a checkpoint to restore
    for kind, seed in [(kind, rng.random()) for kind in kinds]:
        own = Random(seed)
        if not kind.needs_restart:
            if not run.steps_left:
                return
            # A kill in a graph comes before the next save, which the run must first get past.
            run.train(0 if order.scenario is Scenario.GRAPHS else own.randint(1, 2))
        try:
            where = kind.strike(run, own)
            record.struck.append(kind.name)
        except Missed:
            where = "missed"
            record.missed.append(kind.name)
        progress(f"run {order.number}, {order.scenario}, step {run.step}: {kind.name} ({where})")


def _reference(order: Order, steps: int, commit: str, ledger: Ledger) -> tuple[Outcome, Outcome]:
    """Return an undisturbed run's outcome, and its scores at each step. The ledger keeps them."""
    scenario = order.scenario.reference
    digest = xxhash.xxh3_64_hexdigest(
        repr((commit, scenario.recipe(steps), order.overrides)).encode()
    )
    path = ledger.folder / f"reference-{scenario}-{digest}.npz"
    if not path.exists():
        # A fault can make a run publish at any step. None of these may change the model.
        followed = ["publish.every_steps=1", "cluster.readers=0", "checkpoint.every_steps=100"]
        overrides = order.overrides + followed * scenario.is_followed
        with _home() as home, DrillRun(scenario, steps, home, overrides, None) as run:
            try:
                found = run.finish() | (run.audit.scores if scenario.is_followed else {})
            except DrillError as error:
                raise SystemExit(f"The reference failed with {error}") from None
        partial = path.with_suffix(f".{os.getpid()}.npz")
        np.savez(partial, allow_pickle=False, **found)
        partial.replace(path)
    stored = dict(np.load(path))
    scores = {name: stored.pop(name) for name in list(stored) if name.isdigit()}
    return stored, scores


@contextmanager
def _home() -> Iterator[Path]:
    """Yield a folder whose path is short enough for Ray's sockets to lie in it."""
    with tempfile.TemporaryDirectory(prefix="drill-", dir="/tmp") as home:
        yield Path(home)


def _commit() -> str:
    """Return the checkout's commit, with a mark if it has changes."""
    describe = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    with suppress(OSError, subprocess.CalledProcessError):
        found = subprocess.check_output(describe, cwd=PROJECT_ROOT, stderr=subprocess.DEVNULL)
        return found.decode().strip()
    return "unknown"


if __name__ == "__main__":
    main()
