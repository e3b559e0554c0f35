import re
import sys
from random import Random
from subprocess import PIPE

import numpy as np
import pytest

from benchmarks.drill.checks import DrillError, check_equal, check_nothing_left
from benchmarks.drill.kinds import KINDS, plan
from benchmarks.drill.ledger import Ledger, Order, Record
from benchmarks.drill.scenarios import Scenario
from benchmarks.drill.soak import trends
from tests.support.command import environment, started
from trainer.io.folder import Folder

SLICE = [
    "damage-input",
    "damage-delta",
    "full-disk-publishing",
    "kill-worker-save",
    "kill-driver-before-index",
]


@pytest.mark.slow
def test_a_live_run_with_five_faults_equals_an_undisturbed_run(tmp_path):
    command = [sys.executable, "-m", "benchmarks.drill", *(f"--kind={kind}" for kind in SLICE)]
    with started(command, cwd=tmp_path, env=environment(tmp_path / "home"), stdout=PIPE) as drill:
        table, _ = drill.communicate()

    assert drill.returncode == 0, table
    counts = dict(re.findall(r"\| (.+) \| (\d+) \|", table))
    assert counts == dict.fromkeys(SLICE, "1") | {"all": "5"}


def test_plans_have_every_kind_and_a_restart_before_each_that_needs_one():
    plans = [plan(scenario, 200, Random(0)) for scenario in Scenario]
    assert {kind.name for kinds in plans for kind in kinds} == KINDS.keys()
    for kinds in plans:
        assert all(n and kinds[n - 1].restarts for n, x in enumerate(kinds) if x.needs_restart)


def test_a_ledger_gives_out_each_number_once_and_counts_only_runs_that_passed(tmp_path):
    def record(number, **outcome):
        order = Order(number=number, seed=0, scenario="live", faults=1, kinds=[], overrides=[])
        return Record(order=order, commit="a", struck=["kill-worker"], **outcome)

    with Ledger(tmp_path).next_number() as stopped, Ledger(tmp_path).next_number() as beside:
        Ledger(tmp_path).add(record(beside, failure="a wrong result"))
    ledger = Ledger(tmp_path)
    with ledger.next_number() as again, ledger.next_number() as new:
        assert (stopped, beside, again, new) == (1, 2, 1, 3)
    assert not ledger.faults()
    ledger.add(record(beside))
    assert ledger.faults() == {"kill-worker": 1}


def test_the_checks_notice_one_bit_and_one_file(tmp_path):
    ones = np.ones(3, np.float32)
    with pytest.raises(DrillError, match=r"table \(by 1.2e-07\)"):
        check_equal({"table": np.nextafter(ones, 2)}, {"table": ones})
    folders = [tmp_path / name for name in ("run", "model", "temporary")]
    for folder in folders:
        folder.mkdir()
    for folder in folders:
        (left := folder / "plan.json.0123abcd.partial").touch()
        with pytest.raises(DrillError, match=str(left)):
            check_nothing_left(Folder(folders[0]), Folder(folders[1]), folders[2])
        left.unlink()


def test_the_soak_tells_a_leak_from_a_warm_up():
    samples = [{"a: handles": 20 + n // 8, "b: RSS, MB": 100 * min(n, 20)} for n in range(100)]
    assert [row["Flat"] for row in trends(samples)] == ["no", "yes"]
