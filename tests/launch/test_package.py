import re
import subprocess
import sys

import pytest

import shardline
from tests.support.command import ROOT, environment, train
from trainer.models import interface


@pytest.mark.slow
def test_an_installed_wheel_runs_the_quick_start_outside_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps"]
    site = tmp_path / "site"
    subprocess.run([*pip, "--no-build-isolation", "--target", site, ROOT], check=True)
    assert (site / "configs" / "quickstart.yaml").exists()
    assert (site / "shardline" / "model.py").exists()
    assert (site / "shardline" / "py.typed").exists()
    env = environment(tmp_path / "home", PYTHONPATH=str(site))
    finished = train(tmp_path, "quickstart", env=env, program=[site / "bin" / "shardline"])

    reached = finished.summary()["test"]["auc"]
    best = float(re.search(r"best possible.* (0\.\d+)", finished.stdout)[1])
    assert best - 0.02 < reached < best
    assert f"AUC {reached:.4f}" in finished.stdout
    assert finished.stderr == ""


@pytest.mark.parametrize("lock", ["requirements.txt", "requirements-serve.txt"])
def test_the_lock_pins_every_package_and_holds_no_url(lock):
    lines = (ROOT / lock).read_text().splitlines()
    assert [x for x in lines if not re.fullmatch(r"#[^/]*|[\w.-]+==[\w.]+", x)] == []


def test_the_public_package_has_the_classes_that_a_model_gets():
    assert (shardline.Shapes, shardline.Inputs) == (interface.Shapes, interface.Inputs)


def test_a_users_trainer_module_that_hides_ours_is_named(tmp_path):
    (tmp_path / "trainer.py").touch()
    command = [sys.executable, "-c", "import shardline"]
    env = environment(tmp_path / "home")
    done = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert f"ImportError: {tmp_path}/trainer.py hides Shardline's own package" in done.stderr
