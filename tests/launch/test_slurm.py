"""launch/slurm.sh: each of its decisions with stand-ins, and a whole run under a real Slurm."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.launch.test_manifests import ray_start, train
from tests.support.command import ROOT, environment, started, wait_until
from tests.support.slurm import slurm_cluster

SCRIPT = ROOT / "launch/slurm.sh"
WARNING = signal.Signals["SIG" + re.search(r"#SBATCH --signal=B:(\w+)@", SCRIPT.read_text())[1]]

# Each records its process id, Ray's settings and its arguments in a file named after its part.
RECORD = r"""#!/usr/bin/env bash
shopt -s nullglob
record() {
    printf '%s\0' $$ "$RAY_AUTH_TOKEN" "$RAY_ADDRESS" "${@:2}" >".$1"
    mv ".$1" "$1.call"
}
"""
STAND_INS = {
    "scontrol": r"""
        [[ "$*" == "requeue 7" ]] && exec touch requeued
        [[ "$*" == "show hostnames m[1-3]" ]] && printf 'm%s\n' 1 2 3
    """,
    "srun": """
        export MACHINE=${1#--nodelist=}
        while [[ $1 == --* ]]; do shift; done
        echo $$ >"$MACHINE.step"
        exec setsid "$@"
    """,
    "scancel": """for step in *.step; do kill -- "-$(<"$step")"; done""",
    "ray": """
        [[ $MACHINE == "$BROKEN" ]] && exit 1
        [[ $MACHINE == "$SILENT" ]] || { /bin/sleep 0.05; record "$MACHINE" ray "$@"; }
        exec /bin/sleep 60
    """,
    "python": """
        [[ $1 == - && $REAL_PYTHON ]] && exec "$REAL_PYTHON" "$@"
        [[ $1 == - ]] && exec echo /shared/run
        nodes=(m*.call)
        [[ $1 == -c ]] && exit $((${#nodes[@]} < $3))
        read -rd '' head <m2.call
        trap '/bin/sleep 0.2; kill -0 "$head" && touch saved; exit "${ON_SIGNAL:-143}"' TERM
        echo ${#nodes[@]} >nodes_at_start
        record driver python "$@"
        [[ $LOST ]] && mv "$LOST.call" "$LOST.lost"
        until [[ $CODE ]]; do /bin/sleep 0.02; done
        exit "$CODE"
    """,
    "sleep": "exec /bin/sleep 0.02",
}


class Call:
    def __init__(self, path):
        pid, self.token, self.address, *self.words = path.read_text().split("\0")[:-1]
        self.pid = int(pid)


class StandInJob:
    def __init__(self, process, folder):
        self.process = process
        self.folder = folder
        self.errors = ""

    def calls(self):
        return {path.stem: Call(path) for path in self.folder.glob("*.call")}

    def wait_for_driver(self):
        wait_until(lambda: "driver" in self.calls() or self.process.poll() is not None)

    def finish(self):
        """Return the exit code and whether it has requeued itself. Nothing may outlive it."""
        code = self.process.wait(60)
        calls = self.calls()
        assert [name for name, call in calls.items() if psutil.pid_exists(call.pid)] == []
        calls.pop("driver", None)
        assert not any(Path(ray_start(call.words)["temp_dir"]).exists() for call in calls.values())
        self.errors = self.process.stderr.read()
        return code, (self.folder / "requeued").exists()


@contextmanager
def slurm_job(folder, *arguments, **settings):
    """Run the script on the second of three machines."""
    (folder / "bin").mkdir(parents=True)
    for name, body in STAND_INS.items():
        (folder / "bin" / name).write_text(RECORD + body)
        (folder / "bin" / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "m[1-3]", "SLURMD_NODENAME": "m2"}
    env = environment(folder / "home", **job | settings)
    env["PATH"] = f"{folder / 'bin'}:{env['PATH']}"
    with started([SCRIPT, *arguments], cwd=folder, env=env, stderr=subprocess.PIPE) as process:
        yield StandInJob(process, folder)


def test_training_starts_once_every_machine_has_joined(tmp_path):
    overrides = ["run.dir=my runs/$(touch run); *", "data.dense=[price, position]"]
    with slurm_job(tmp_path, "quickstart", *overrides, CODE="0", REAL_PYTHON=sys.executable) as job:
        assert job.finish() == (0, False)
    made = job.calls()
    driver = made.pop("driver")
    given = train(driver.words)
    assert (given["config"], list(given["overrides"])) == ("quickstart", overrides)
    assert (tmp_path / "nodes_at_start").read_text() == "3\n"

    nodes = {machine: ray_start(call.words) for machine, call in made.items()}
    assert all(node["block"] for node in nodes.values())
    assert [machine for machine, node in nodes.items() if node["head"]] == ["m2"]
    address = f"m2:{nodes['m2']['port']}"
    assert nodes["m1"]["address"] == nodes["m3"]["address"] == driver.address == address


def test_each_job_has_a_token_of_its_own_that_no_command_line_shows(tmp_path):
    tokens = set()
    for folder in (tmp_path / "first", tmp_path / "second"):
        with slurm_job(folder, "quickstart", CODE="0") as job:
            job.finish()
        (token,) = {call.token for call in job.calls().values()}
        assert re.fullmatch("[0-9a-f]{64}", token)
        assert not any(token in " ".join(call.words) for call in job.calls().values())
        tokens.add(token)
    assert len(tokens) == 2


@pytest.mark.parametrize(
    ("settings", "requeued"),
    [
        ({"CODE": "2"}, False),
        ({"CODE": "1"}, False),
        ({"CODE": "143"}, False),
        ({"CODE": "1", "LOST": "m3"}, True),
        ({"CODE": "137", "SLURM_RESTART_COUNT": "9"}, True),
        ({"CODE": "137", "SLURM_RESTART_COUNT": "10"}, False),
        ({"CODE": "137", "SHARDLINE_MAX_REQUEUES": "0"}, False),
    ],
    ids=["mistake", "diverged", "stopped", "node lost", "killed", "too often", "switched off"],
)
def test_only_a_failure_that_need_not_recur_is_requeued(tmp_path, settings, requeued):
    with slurm_job(tmp_path, "quickstart", **settings) as job:
        assert job.finish() == (int(settings["CODE"]), requeued)


def test_a_driver_that_has_lost_its_head_is_ended_and_requeued(tmp_path):
    with slurm_job(tmp_path, "quickstart") as job:
        job.wait_for_driver()
        os.kill(job.calls()["m2"].pid, signal.SIGKILL)
        assert job.finish() == (137, True)
    assert "Ray has ended on a machine. Requeue 1 of 10." in job.errors


@pytest.mark.parametrize(
    ("number", "code", "requeued"),
    [
        (WARNING, 143, True),
        (WARNING, 0, False),
        (signal.SIGUSR1, 143, False),
        (signal.SIGTERM, 143, False),
    ],
)
def test_a_signal_lets_the_run_save_and_only_the_time_limit_requeues(
    tmp_path, number, code, requeued
):
    with slurm_job(tmp_path, "quickstart", ON_SIGNAL=str(code)) as job:
        job.wait_for_driver()
        job.process.send_signal(number)
        assert job.finish() == (code, requeued)
    assert (tmp_path / "saved").exists()


@pytest.mark.parametrize(
    ("settings", "message", "requeued"),
    [
        ({"BROKEN": "m2"}, "Ray has ended", False),
        ({"BROKEN": "m3", "SLURM_RESTART_COUNT": "1"}, "Ray has ended", True),
        ({"SILENT": "m3", "SHARDLINE_START_SECONDS": "1"}, "not all joined in 1 s", False),
    ],
)
def test_training_does_not_start_without_every_node(tmp_path, settings, message, requeued):
    with slurm_job(tmp_path, "quickstart", CODE="0", **settings) as job:
        assert job.finish() == (1, requeued)
    assert message in job.errors
    assert "driver" not in job.calls()


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ([], {}, "sbatch launch/slurm.sh CONFIG"),
        (["quickstart"], {"SLURM_JOB_ID": ""}, "sbatch launch/slurm.sh CONFIG"),
        (["quickstart"], {"SHARDLINE_MAX_REQUEUES": "many"}, "must be whole numbers"),
        (["quickstart", "train.epoch=2"], {"REAL_PYTHON": sys.executable}, "Error: train.epoch"),
    ],
)
def test_a_mistake_in_the_slurm_job_is_refused_before_ray_starts(
    tmp_path, arguments, settings, message
):
    with slurm_job(tmp_path, *arguments, **settings) as job:
        assert job.finish() == (2, False)
    assert message in job.errors
    assert job.calls() == {}


@pytest.mark.slow
def test_under_slurm_a_run_with_no_folder_given_resumes_after_each_failure(tmp_path):
    overrides = ["cluster.device=cpu", "wandb.mode=disabled", "train.epochs=1000"]
    overrides += ["checkpoint.every_steps=20", "data.generate.train_rows=50000"]
    options = ["--export=ALL,SHARDLINE_MAX_REQUEUES=2"]
    with (
        slurm_cluster() as slurm,
        slurm.job(tmp_path, "quickstart", *overrides, options=options) as job,
    ):
        metrics = tmp_path / f"runs/slurm-{job.id}/metrics.jsonl"

        def resumed():
            return [int(step) for step in re.findall(r"Resumed from step (\d+)", job.output())]

        def has_saved_again(resumes):
            lines = metrics.read_text().split("\n")[:-1] if metrics.exists() else []
            saved = [json.loads(line).get("checkpoint/step", 0) for line in lines]
            return len(resumed()) == resumes and max([0, *saved]) > max([0, *resumed()])

        job.wait_for(lambda: has_saved_again(0))
        slurm.process("launch train").kill()
        job.wait_for(lambda: has_saved_again(1))
        slurm.process("gcs/gcs_server").kill()
        job.wait_for(lambda: has_saved_again(2))
        assert len(list(Path("/tmp").glob(f"ray-{job.id}-*"))) == 2  # this attempt's alone
        slurm.run("scancel", "--batch", f"--signal={WARNING.name}", job.id)
        assert job.finish() == (143, 2)
        assert slurm.processes() == []

    assert list(Path("/tmp").glob(f"ray-{job.id}-*")) == []
    output = job.output()
    assert "The driver has died of signal 9. Requeue 1 of 2." in output
    assert "Ray has ended on a machine. Requeue 2 of 2." in output
    assert "The time limit is near. SHARDLINE_MAX_REQUEUES allows only 2" in output
    stopped = re.search(r"Stopped at step (\d+)", output)[1]
    assert f"the same command resumes from step {stopped}." in output


@pytest.mark.slow
def test_slurm_requeues_a_job_that_has_lost_the_scripts_machine(tmp_path):
    """Only the script's #SBATCH lines have a say in this, so it need not get as far as Ray."""
    (tmp_path / "launch").mkdir()
    (tmp_path / "launch/__init__.py").write_text("import time; time.sleep(600)")
    with slurm_cluster() as slurm, slurm.job(tmp_path, "quickstart") as job:
        job.wait_for(lambda: slurm.processes("python - quickstart"))
        machine = job.field("BatchHost")
        slurm.crash(machine)
        # Slurm would come to this by itself, after five minutes of silence.
        slurm.run("scontrol", "update", f"nodename={machine}", "state=down", "reason=crashed")
        assert job.field("Restarts") == "1"
