"""The embedded cluster stays on the machine and ends with the run; a job joins its cluster."""

import os
import re
import socket
import tempfile
from contextlib import suppress
from ipaddress import ip_address
from itertools import takewhile
from pathlib import Path

import psutil
import pytest

from actors.cluster.connection import check_working_directory
from tests.support.command import environment, training, wait_until
from tests.support.in_process import in_this_process
from trainer.core.errors import UserError

ENDLESS = ("cluster.workers=2", "train.epochs=1000000", "data.valid=null")


def is_loopback(address):
    parsed = ip_address(address)
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


@pytest.mark.slow
def test_the_embedded_cluster_keeps_to_loopback_and_ends_on_ctrl_c(tmp_path, config):
    # Any web request, such as for a cloud's metadata, would come to this proxy and go no further.
    with socket.create_server(("127.0.0.1", 0)) as proxy:
        url = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        proxies = {"http_proxy": url, "https_proxy": url, "no_proxy": "127.0.0.1,localhost"}
        proxies |= {name.upper(): value for name, value in proxies.items()}
        # Too long for the paths of Ray's sockets.
        (temp := tmp_path / ("long" * 20)).mkdir()
        env = environment(tmp_path / "home", TMPDIR=str(temp), **proxies)
        with training(tmp_path, config, *ENDLESS, "wandb.mode=null", env=env) as running:
            running.wait_for_training()
            family, sockets, commands = running.descendants(), [], []
            for process in [psutil.Process(running.process.pid), *family]:
                with suppress(psutil.NoSuchProcess):
                    sockets += process.net_connections("inet")
                    commands += process.cmdline()
            of_ray = [p for p in family if p.name().startswith(("ray", "gcs_server"))]
            groups = {os.getpgid(process.pid) for process in of_ray}
            running.interrupt()
            stopped = running.finish()
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()

    assert sum(s.status == psutil.CONN_LISTEN for s in sockets) >= 5
    assert [s for s in sockets if not all(is_loopback(a.ip) for a in (s.laddr, s.raddr) if a)] == []
    assert [x for x in commands if x.endswith(("monitor.py", "dashboard.py"))] == []
    # A killed driver takes that group with it, and so a worker too that is still starting.
    assert len(of_ray) >= 4 and len(groups) == 1
    assert (stopped.code, stopped.stderr) == (130, "")
    assert [process for process in family if process.is_running()] == []
    assert list((tmp_path / "home").glob("*ray*")) == []
    assert not session_among(commands).parent.exists()
    assert not (temp / "ray").exists()


def session_among(arguments):
    return Path(next(x for x in arguments if x.startswith("--session_dir=")).partition("=")[2])


@pytest.mark.slow
@pytest.mark.parametrize("is_kept", [False, True])
def test_a_killed_run_leaves_rays_session_only_in_ray_tmpdir(tmp_path, config, is_kept):
    def raylet():
        with suppress(psutil.NoSuchProcess):
            return next((p.cmdline() for p in running.descendants() if p.name() == "raylet"), None)

    with tempfile.TemporaryDirectory() as short:
        env = environment(tmp_path / "home", **{"RAY_TMPDIR": short} if is_kept else {})
        with training(tmp_path, config, *ENDLESS, env=env) as running:
            wait_until(raylet)
            session, family = session_among(raylet()), running.descendants()
            assert (session / "logs").is_dir()
            running.process.kill()
            wait_until(lambda: not any(map(is_alive, family)))
        assert session.parent.exists() == is_kept
        assert session.is_relative_to(short) == is_kept


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_ctrl_c_while_the_cluster_starts_leaves_no_process(tmp_path, config):
    def has_raylet():
        with suppress(psutil.NoSuchProcess):
            return any(process.name() == "raylet" for process in running.descendants())

    with training(tmp_path, config, *ENDLESS) as running:
        wait_until(has_raylet)
        family = running.descendants()
        running.interrupt()
        assert running.finish().code == 130
    assert [process for process in family if process.is_running()] == []


def worker_among(family):
    return next(process for process in family if "ray::Worker" in "".join(process.cmdline()))


@pytest.mark.slow
def test_sigterm_ends_the_run_quietly_even_if_a_worker_has_frozen(tmp_path, config):
    overrides = "cluster.workers=1", "cluster.address=local", "cluster.heartbeat_seconds=4"
    with training(tmp_path, config, *ENDLESS, *overrides) as running:
        running.wait_for_training()
        family = running.descendants()
        worker_among(family).suspend()
        running.process.terminate()
        stopped = running.finish()
    assert (stopped.code, stopped.stderr) == (143, "")
    assert "Nothing more can be saved" in stopped.stdout
    assert [process for process in family if process.is_running()] == []


@pytest.mark.slow
def test_a_frozen_worker_is_replaced_up_to_the_limit_and_no_process_is_left(tmp_path, config):
    overrides = "cluster.max_restarts=1", "cluster.heartbeat_seconds=5"
    overrides += ("checkpoint.every_steps=400",)  # the second failure comes before the next save
    with training(tmp_path, config, *ENDLESS, *overrides) as running:
        wait_until(lambda: any(running.folder.glob("checkpoints/*/manifest.json")))
        family = running.descendants()
        (frozen := worker_among(family)).suspend()
        said = list(takewhile(lambda line: "Resumed from" not in line, running.process.stdout))
        assert not frozen.is_running()
        worker_among(later := running.descendants()).kill()
        failed = running.finish()
    assert "has not answered for 5 s.\nRestarting the workers (1 of at most 1)" in "".join(said)
    assert failed.code == 1
    assert re.search(
        r"was lost: .*\ncluster\.max_restarts allows only 1 with no new .*\nWith run\.dir=",
        failed.stderr,
    )
    logs = [log.read_text() for log in running.folder.glob("worker_logs/*.log")]
    assert sum("has not answered" in log for log in logs) == 1
    assert any("was lost" in log for log in logs)
    assert [process for process in family + later if process.is_running()] == []


def test_an_address_where_no_cluster_listens_is_refused(tmp_path, config):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        with pytest.raises(UserError, match="cannot join Ray at"):
            in_this_process(tmp_path, f"cluster.address=127.0.0.1:{reserved.getsockname()[1]}")


def test_a_users_module_that_would_shadow_shardline_on_the_workers_is_refused(
    tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "trainer").mkdir()  # a mere folder hides nothing
    check_working_directory()
    (tmp_path / "trainer.py").touch()
    with pytest.raises(UserError, match=r"trainer\.py would hide"):
        check_working_directory()
