"""Kills workers and drivers at random moments, and checks that no run is the worse for it.

python -m benchmarks.drill [--kills 50] [--seed 0]
"""

import argparse
import ctypes
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise, takewhile
from pathlib import Path
from typing import Any

import psutil
import yaml

from benchmarks import command, kills
from benchmarks.kills import Kill, Kind
from trainer.checkpoint.manifest import (
    MANIFEST,
    CorruptCheckpointError,
    Manifest,
    checksum,
    folder_name,
)
from trainer.checkpoint.whole_tensors import read_dense, read_manifest, read_table
from trainer.io.folder import Folder

BATCH = 256
EPOCHS = 2
SAVE_STEPS = 2
WORKERS = 2
STEPS_PER_KILL, LAST_STEPS = 8, 16  # which leave the last kill time to meet a compaction
STUCK_SECONDS = 300
LINGER_SECONDS = 30
WRONG = "Wrong results"
UNREADABLE = "Unreadable runs"
LINGERING = "Runs that left processes"
UNRECOVERED = "Runs that did not recover"
UNPROVEN = "Kills without proof"

_PR_SET_CHILD_SUBREAPER = 36


class Failure(Exception):
    """Its arguments are a row of the table, and what happened."""


def recipe(steps: int) -> dict[str, Any]:
    """A delta has a tenth of the ids, so a few merge into one before a full save is cheaper."""
    values = 10 * SAVE_STEPS * BATCH
    large = {"rows": values, "dim": 16, "ids": "direct"}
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


def plan(count: int, steps: int, rng: random.Random) -> list[Kill]:
    """A restore needs a checkpoint, and the first is committed before the third save begins."""
    while True:
        kinds = rng.sample(list(Kind)[:count], count)
        moments = sorted(rng.randint(1, steps - LAST_STEPS) for _ in kinds)
        planned = [
            Kill(number, kind, step, rng.randrange(WORKERS), rng.getrandbits(32))
            for number, (kind, step) in enumerate(zip(kinds, moments, strict=True))
        ]
        early = takewhile(lambda k: k.kind is Kind.STARTING or k.step <= 3 * SAVE_STEPS, planned)
        if Kind.RESTORE not in kinds[: len(list(early)) + 1]:
            return planned


class Run:
    """One run folder, and the same command again and again until it has finished."""

    def __init__(self, recipe: Path, name: str, planned: list[Kill]) -> None:
        self._recipe = recipe
        self._home = recipe.with_name(name)
        self.folder, self._log = self._home / "run", self._home / "log"
        self._waiting = deque(planned)
        self.proven: list[Kind] = []
        self._home.mkdir()
        # A killed driver cannot remove its temporary files.
        self._environment = os.environ | {"TMPDIR": str(recipe.parent)}
        if planned:
            kills.store(self._home / kills.PLAN, planned)
            hook = f"from benchmarks import kills\nkills.install({str(self._home)!r})\n"
            (self._home / "sitecustomize.py").write_text(hook)
            paths = [str(self._home), str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
            self._environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))

    def finish(self) -> None:
        while True:
            earlier = len(self.proven)
            code = self._command()
            killed = any(kind.of_driver for kind in self.proven[earlier:])
            log = self._log.read_text()
            if damage := [line for line in log.splitlines() if "cannot be used" in line]:
                raise Failure(UNREADABLE, damage[0])
            if code != (-signal.SIGKILL if killed else 0):
                row = UNREADABLE if code == 2 else UNRECOVERED  # 2: it refuses the folder
                raise Failure(row, f"the command ended with {code}:\n{log[-2000:]}")
            check_files(Folder(self.folder / "checkpoints"))
            if not killed:
                break
        lost = sum(not kind.of_driver for kind in self.proven)
        if (restarts := log.count("Restarting the workers")) != lost:
            raise Failure(UNRECOVERED, f"{restarts} restarts for {lost} killed workers")

    def _command(self) -> int:
        with self._log.open("ab") as log:
            options = {"env": self._environment, "stdout": log, "stderr": log}
            driver = command.started(str(self._recipe), self.folder, [], **options)
        try:
            self._watch(driver)
        finally:
            driver.kill()
            driver.wait()
            left = end_orphans()
        if left:
            raise Failure(LINGERING, f"{LINGER_SECONDS} s after the driver: {', '.join(left)}")
        return driver.returncode

    def _watch(self, driver: subprocess.Popen[bytes]) -> None:
        deadline = time.monotonic() + STUCK_SECONDS
        while time.monotonic() < deadline:
            ended = driver.poll() is not None
            if self._waiting and (strike := kills.struck(self._home, self._waiting[0])):
                self._prove(self._waiting.popleft().kind, strike, driver.pid)
                deadline = time.monotonic() + STUCK_SECONDS
            elif ended:
                return
            time.sleep(0.05)
        raise Failure(UNRECOVERED, f"it is stuck after:\n{self._log.read_text()[-2000:]}")

    def _prove(self, kind: Kind, strike: kills.Strike, driver: int) -> None:
        """What a kill leaves stays in the folder for seconds, until new workers are ready."""
        deadline = time.monotonic() + LINGER_SECONDS
        while is_alive(strike.pid) and time.monotonic() < deadline:
            time.sleep(0.01)
        died = not is_alive(strike.pid) and (strike.pid == driver) == kind.of_driver
        present = map(Path.exists, strike.present)
        absent = map(Path.exists, strike.absent)
        if not died or not all(present) or any(absent):
            raise Failure(UNPROVEN, f"{kind.value}: {strike}")
        self.proven.append(kind)
        print(f"{self._home.name}: killed the {kind.value} ({strike.where})", file=sys.stderr)


def is_alive(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def end_orphans() -> list[str]:
    """Wait for all that a driver has started. Kill what lives on, and return its names."""
    me = psutil.Process()
    deadline = time.monotonic() + LINGER_SECONDS
    names = []
    while (left := me.children(recursive=True)) and time.monotonic() < deadline:
        psutil.wait_procs(left, timeout=0.2)
    for process in left:
        with suppress(psutil.NoSuchProcess):
            names.append(process.name())
            process.kill()
    psutil.wait_procs(left, timeout=LINGER_SECONDS)
    return names


def check_files(checkpoints: Folder) -> None:
    try:
        for name in (name for name in checkpoints.sizes() if name.endswith(MANIFEST)):
            for file in Manifest.decode(checkpoints.read(name), name).files:
                if checksum(checkpoints.read(file.file)) != file.checksum:
                    raise CorruptCheckpointError(file.file, "does not match its checksum")
    except (CorruptCheckpointError, OSError) as error:
        raise Failure(UNREADABLE, str(error)) from None


def outcome(folder: Path) -> dict[str, Any]:
    """Return all of a finished run that no kill may change."""
    try:
        lines = command.metrics(folder)
        summary = json.loads((folder / "summary.json").read_text())
    except (ValueError, OSError) as error:
        raise Failure(UNREADABLE, f"the metrics or the summary: {error}") from None
    if any(later["step"] < earlier["step"] for earlier, later in pairwise(lines)):
        raise Failure(WRONG, "the steps in metrics.jsonl go back")
    found = {f"summary's {key}": summary.get(key) for key in ("steps", "samples", "valid")}
    for key in ("loss", "valid/logloss"):
        found[f"history of {key}"] = [(line["step"], line[key]) for line in lines if key in line]
    last = folder / "checkpoints" / folder_name(summary["steps"])
    parts = {name: read_table(last, name) for name in read_manifest(last).tables}
    for part, tensors in (parts | {"dense": read_dense(last)}).items():
        found |= {f"{part} {name}": tensor.numpy().tobytes() for name, tensor in tensors.items()}
    return found


def reference(recipe: Path) -> dict[str, Any]:
    try:
        (run := Run(recipe, "reference", [])).finish()
    except Failure as failure:
        raise SystemExit(f"The reference failed: {failure.args[1]}") from None
    saves = [x["checkpoint/kind"] for x in command.metrics(run.folder) if "checkpoint/kind" in x]
    print(f"reference: saves by kind: {dict(Counter(saves))}", file=sys.stderr)
    if not {("delta", "merged delta"), ("delta", "full")} <= set(pairwise(saves)):
        raise SystemExit(f"The recipe must compact in both ways, but it saves: {', '.join(saves)}")
    return outcome(run.folder)


def drill(wanted: int, rng: random.Random, scratch: Path) -> Iterator[Kind | str]:
    """Yield a row of the table for each kill, run and failure."""
    steps = STEPS_PER_KILL * min(wanted, len(Kind)) + LAST_STEPS
    (path := scratch / "recipe.yaml").write_text(yaml.safe_dump(recipe(steps), sort_keys=False))
    expected = reference(path)
    number = 0
    while wanted > 0:
        number += 1
        run = Run(path, f"run-{number}", plan(min(wanted, len(Kind)), steps, rng))
        try:
            run.finish()
            found = outcome(run.folder)
            if wrong := [key for key in expected | found if found.get(key) != expected.get(key)]:
                raise Failure(WRONG, f"unlike the reference in: {', '.join(wrong)}")
            if not run.proven:
                raise Failure(UNPROVEN, "none has struck")
        except Failure as failure:
            print(f"run-{number} FAILED: {failure.args[1]}", file=sys.stderr)
            yield failure.args[0]
        yield "Runs"
        yield from run.proven
        if not run.proven:
            return
        wanted -= len(run.proven)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.kills < 1:
        parser.error("a drill takes at least 1 kill")

    # The processes of a killed driver become ours, so none can live on unseen.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    began = time.monotonic()
    with tempfile.TemporaryDirectory() as scratch:
        counts = Counter(drill(options.kills, random.Random(options.seed), Path(scratch)))

    failures = (WRONG, UNREADABLE, UNRECOVERED, LINGERING, UNPROVEN)
    print("| | Count |\n|---|---|")
    for kind in sorted(Kind, key=lambda kind: kind.value):
        print(f"| Kills of the {kind.value} | {counts[kind]} |")
    print(f"| All kills | {sum(counts[kind] for kind in Kind)} |")
    for row in ("Runs", *failures):
        print(f"| {row} | {counts[row]} |")
    print(f"\nSeed {options.seed}, {time.monotonic() - began:.0f} s")
    sys.exit(any(counts[row] for row in failures))


if __name__ == "__main__":
    main()
