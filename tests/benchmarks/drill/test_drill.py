import re
import sys
from subprocess import PIPE

import pytest

from tests.support.command import environment, started


@pytest.mark.slow
def test_a_run_killed_in_a_save_a_commit_and_a_restore_equals_an_undisturbed_run(tmp_path):
    command = [sys.executable, "-m", "benchmarks.drill", "--kills", "3"]
    with started(command, cwd=tmp_path, env=environment(tmp_path / "home"), stdout=PIPE) as drill:
        table, _ = drill.communicate()

    assert drill.returncode == 0
    assert dict(re.findall(r"\| (.+) \| ([1-9]\d*) \|", table)) == {
        "Kills of the worker, in a save": "1",
        "Kills of the driver, in a commit: before the manifest has its name": "1",
        "Kills of the worker, in a restore": "1",
        "All kills": "3",
        "Runs": "1",
    }
