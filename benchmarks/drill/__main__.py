"""Kills workers and drivers at random moments, and checks that each run ends as if undisturbed."""

import ctypes
import random
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass, field
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import yaml

from benchmarks.drill.checks import DrillError, Fault, outcome
from benchmarks.drill.kills import Kill, KillKind
from benchmarks.drill.run import DrillRun
from benchmarks.harness import cli, command
from benchmarks.harness.report import print_table, progress

BATCH = 256
EPOCHS = 2
SAVE_STEPS = 2  # between two saves
WORKERS = 2
STEPS_PER_KILL = 8
LAST_STEPS = 16  # after the last kill's step, in which it can still meet a compaction

_PR_SET_CHILD_SUBREAPER = 36


@dataclass
class Counts:
    """What a drill has done and found."""

    runs: int = 0
    kills: Counter[KillKind] = field(default_factory=Counter)  # those that are proven
    faults: Counter[Fault] = field(default_factory=Counter)


def main() -> None:
    parser = cli.new_parser(__doc__, takes_overrides=False)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.kills < 1:
        parser.error("a drill takes at least 1 kill")

    # The processes of a killed driver become ours, so none can live on unseen.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        counts = drill(options.kills, random.Random(options.seed), Path(scratch))

    kinds = sorted(KillKind, key=lambda kind: kind.value)
    numbers = {f"Kills of the {kind.value}": counts.kills[kind] for kind in kinds}
    numbers |= {"All kills": counts.kills.total(), "Runs": counts.runs}
    numbers |= {fault.value: counts.faults[fault] for fault in Fault}
    rows = [{"What": name, "Count": str(number)} for name, number in numbers.items()]
    print_table(rows, [f"Seed {options.seed}, {time.monotonic() - began:.0f} s"])
    sys.exit(1 if counts.faults else 0)


def drill(wanted_kills: int, rng: random.Random, scratch: Path) -> Counts:
    """Disturb run after run until so many kills are proven. A run gets one of each kind at most."""
    steps = STEPS_PER_KILL * min(wanted_kills, len(KillKind)) + LAST_STEPS
    recipe = scratch / "recipe.yaml"
    recipe.write_text(yaml.safe_dump(_recipe(steps), sort_keys=False))
    expected = _undisturbed_outcome(recipe)
    counts = Counts()
    while counts.kills.total() < wanted_kills:
        counts.runs += 1
        name = f"run-{counts.runs}"
        kills = min(wanted_kills - counts.kills.total(), len(KillKind))
        run = DrillRun(recipe, name, _plan_kills(kills, steps, rng))
        try:
            run.finish()
            found = outcome(run.folder)
            if wrong := [key for key in expected | found if found.get(key) != expected.get(key)]:
                raise DrillError(Fault.WRONG, f"unlike the reference in: {', '.join(wrong)}")
            if not run.proven:
                raise DrillError(Fault.UNPROVEN, "none has struck")
        except DrillError as error:
            progress(f"{name} FAILED: {error}")
            counts.faults[error.fault] += 1
        if not run.proven:
            break
        counts.kills.update(run.proven)
    return counts


def _recipe(steps: int) -> dict[str, Any]:
    """Return a small model with a table in each tier, which saves and compacts often."""
    # A delta then has a tenth of the rows, so a few merge into one before a full save is cheaper.
    rows = 10 * SAVE_STEPS * BATCH
    large = {"rows": rows, "dim": 16, "ids": "direct"}
    tables = {
        "device": large | {"storage": "device", "sharding": "column_wise"},
        "host": large | {"storage": "host", "sharding": "row_wise", "cache_rows": 1500},
        "disk": large | {"storage": "disk", "sharding": "row_wise", "cache_rows": 1500},
        "replicated": large | {"rows": 100, "sharding": "data_parallel"},
    }
    return {
        "data": {
            "generate": {
                "train_rows": steps * BATCH // EPOCHS,
                "valid_rows": 2 * BATCH,
                "exponent": 1e-6,
                "columns": {name: {"values": table["rows"]} for name, table in tables.items()},
            },
            "label": "label",
            "dense": ["x"],
        },
        "tables": tables,
        "features": {name: {"table": name} for name in tables},
        "storage": {"host_gb": 0.1},
        "model": {"bottom": [16], "cross_rank": 8, "top": [16]},
        # Every other validation falls between two saves.
        "train": {"batch_size": BATCH, "epochs": EPOCHS, "eval_every_steps": 7},
        "optimizer": {"sparse": {"name": "rowwise_adagrad"}, "dense": {"name": "adam"}},
        "cluster": {"address": "local", "workers": WORKERS, "device": "cpu", "max_restarts": 20},
        # A small buffer cuts each shard into several chunks.
        "checkpoint": {"every_steps": SAVE_STEPS, "max_deltas": 2, "buffer_gb": 0.0005},
        "wandb": {"mode": "disabled"},
    }


def _plan_kills(count: int, steps: int, rng: random.Random) -> list[Kill]:
    """Draw kills of the first `count` kinds, in a random order and at random steps.

    A kill in a restore needs a checkpoint, and the first is committed before the third save begins.
    So the draw is repeated until such a kill follows one that comes later than that.
    """

    def may_precede_checkpoint(kill: Kill) -> bool:
        return kill.kind is KillKind.STARTING or kill.step <= 3 * SAVE_STEPS

    while True:
        kinds = rng.sample(list(KillKind)[:count], count)
        moments = sorted(rng.randint(1, steps - LAST_STEPS) for _ in kinds)
        planned = [
            Kill(number, kind, step, rank=rng.randrange(WORKERS), seed=rng.getrandbits(32))
            for number, (kind, step) in enumerate(zip(kinds, moments, strict=True))
        ]
        early = len(list(takewhile(may_precede_checkpoint, planned)))
        if KillKind.RESTORE not in kinds[: early + 1]:
            return planned


def _undisturbed_outcome(recipe: Path) -> dict[str, Any]:
    """Train the reference, and check that it compacts in both ways, as some kills need that."""
    run = DrillRun(recipe, "reference", planned=[])
    try:
        run.finish()
    except DrillError as error:
        raise SystemExit(f"The reference failed: {error}") from None
    saves = [line["checkpoint/kind"] for line in command.metrics(run.folder, "checkpoint/kind")]
    progress(f"reference: saves by kind: {dict(Counter(saves))}")
    if not {("delta", "merged delta"), ("delta", "full")} <= set(pairwise(saves)):
        raise SystemExit(f"The recipe must compact in both ways, but it saves: {', '.join(saves)}")
    return outcome(run.folder)


if __name__ == "__main__":
    main()
