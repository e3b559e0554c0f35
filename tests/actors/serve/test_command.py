"""`shardline serve` as a process, from the install for serving."""

import importlib.metadata
import json
import re
import shutil
import signal
import socket
import subprocess
import sysconfig
import venv
from contextlib import closing, suppress
from pathlib import Path

import pytest

from actors.serve.settings import TOKEN_VARIABLE, Settings
from tests.actors.serve.support import REQUEST, begin_upload
from tests.support.command import ROOT, environment, shardline, wait_until
from tests.support.publishing import flip_a_bit, fresh_export, live, scores
from tests.support.scoring import rich_config
from tests.support.server import TOKEN, serving


def pins(lock):
    return dict(re.findall(r"^([\w.-]+)==(.+)$", (ROOT / lock).read_text(), re.MULTILINE))


@pytest.fixture(scope="module")
def light_python(tmp_path_factory):
    """The Python of an environment that has only the distributions of requirements-serve.txt."""
    folder = tmp_path_factory.mktemp("light")
    venv.create(folder, symlinks=True)
    site = Path(sysconfig.get_path("purelib", "venv", {"base": folder}))
    for name in pins("requirements-serve.txt"):
        installed = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in installed.files} - {"..", "__pycache__"}:
            with suppress(FileExistsError):  # a folder that several share, as NVIDIA's do
                (site / top).symlink_to(installed.locate_file(top))
    return folder / "bin" / "python"


def refuses_connections(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) != 0


def assert_drains(server, number, scores):
    """A request that has begun before the signal is answered after the port has closed."""
    connection, rest = begin_upload(server)
    with closing(connection):
        server.process.send_signal(number)
        wait_until(lambda: refuses_connections(server.port))
        connection.send(rest)
        assert json.load(connection.getresponse())["score"] == scores
    assert server.process.wait(120) == 128 + number
    assert "Traceback" not in server.log()


def test_the_light_lock_is_a_part_of_the_full_one_without_the_training_stack():
    light = pins("requirements-serve.txt")
    assert light.items() < pins("requirements.txt").items()
    assert not light.keys() & {"ray", "torchrec", "fbgemm-gpu", "wandb"}


@pytest.mark.slow
def test_the_light_install_follows_a_publishing_folder_through_damage_and_ends_gracefully(
    light_python, ranks, tmp_path
):
    folder = tmp_path / "model"
    config = rich_config(
        tmp_path,
        run={"dir": str(tmp_path / "run")},
        publish={"dir": str(tmp_path / "published")},
        data={"derive": {"cost": "price * 2"}, "dense": ["cost"]},
    )
    with (
        serving(
            folder, token=TOKEN, python=[light_python], env={"PYTHONPATH": str(ROOT)}
        ) as server,
        live(ranks, 1, config, here=True) as run,
    ):

        def deliver():
            """Copy the versions to the server's folder, with their index last."""
            index = shutil.ignore_patterns("versions.json")
            for version in (tmp_path / "published").glob("*-0*"):
                if not (folder / version.name).exists():
                    shutil.copytree(version, folder / version.name, ignore=index)
            shutil.copy(tmp_path / "published" / "versions.json", tmp_path / "index")
            (tmp_path / "index").rename(folder / "versions.json")

        assert server.health()["status"] == "waiting"
        server.get("/ready").refusal(503)
        assert "first version" in server.post("/predict", REQUEST).refusal(503)
        run.train(2).publish()
        deliver()
        first = server.wait_for_version(1).predict(REQUEST)
        assert server.get("/ready").answer() == {"ready": True}

        run.train(1).publish()
        delta = next((tmp_path / "published" / "delta-000000000002").glob("*dense*"))
        flip_a_bit(delta)
        deliver()
        server.wait_until(lambda: server.health()["status"] == "behind")
        assert delta.name in server.health()["problem"]
        assert re.search(f"WARNING Still serving version 1: .*{delta.name}", server.log())
        assert server.metric("shardline_model_update_failing") == 1
        assert server.metric("shardline_model_versions_behind") == 1
        assert server.predict(REQUEST) == first

        flip_a_bit(folder / delta.parent.name / delta.name)
        server.wait_until(lambda: server.health()["status"] == "ok")
        assert server.metric("shardline_model_versions_behind") == 0
        fresh = pytest.approx(scores(fresh_export(run.save()), REQUEST).tolist(), abs=1e-6)
        assert server.predict(REQUEST)["version"] == 2
        assert first["score"] != fresh
        assert_drains(server, signal.SIGTERM, fresh)
        assert TOKEN not in server.log()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP])
def test_ctrl_c_and_a_hang_up_end_it_gracefully_too(ranker, expected, number):
    with serving(ranker) as server:
        assert "Listening on http://127.0.0.1:" in server.log()
        assert_drains(server.wait_for_version(), number, expected)


def test_the_light_install_has_help_and_says_what_other_commands_lack(light_python, tmp_path):
    def run(*arguments):
        env = environment(tmp_path / "home", PYTHONPATH=str(ROOT))
        command = [light_python, "-m", "launch", *arguments]
        return subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)

    assert "serve" in run("--help").stdout
    refused = run("train", "quickstart")
    assert refused.returncode == 2
    assert re.fullmatch(r"Error: This command needs ray, .* requirements\.txt\n", refused.stderr)


def test_a_damaged_export_ends_the_command(ranker, tmp_path):
    shutil.copytree(ranker, tmp_path / "export")
    (tmp_path / "export" / "spec.json").write_text("{")
    assert "spec.json" in shardline("serve", tmp_path / "export", "--port=0").refusal()


def test_an_address_beyond_loopback_needs_a_token(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    monkeypatch.delattr(socket, "create_server")  # so that even a broken check opens no port
    assert TOKEN_VARIABLE in shardline("serve", "model", "--host=0.0.0.0").refusal()


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        message = shardline("serve", "model", "--port", port).refusal()
    assert f"Port {port} of 127.0.0.1 is in use" in message


@pytest.mark.parametrize("flag", ["--threads=0", "--device=tpu", "--max-body-mb=-1", "--name=a/b"])
def test_a_bad_flag_is_named(flag):
    assert flag.partition("=")[0] in shardline("serve", "model", flag).refusal()


def test_the_token_comes_from_a_file_before_the_environment_and_is_never_shown(
    tmp_path, monkeypatch
):
    monkeypatch.setenv(TOKEN_VARIABLE, "hunter2")
    file = tmp_path / "token"
    file.write_text(f"{TOKEN}\r\n")
    assert Settings(location="model", token_file=str(file)).read_token() == TOKEN.encode()
    too_short = shardline("serve", "model").refusal()
    assert "at least 16" in too_short
    assert "hunter2" not in too_short
    assert TOKEN not in shardline("serve", "model", "--token-file", TOKEN).refusal()
