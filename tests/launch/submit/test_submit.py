"""What a job is sent. test_head.py sends one to a real cluster."""

import os
import socket
import sys
from datetime import UTC, datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from ray.job_submission import JobStatus

from launch.config.loader import load_config
from launch.submit import bundle, submit
from launch.submit.environment import job_environment
from tests.support.command import shardline
from trainer.core import network
from trainer.core.errors import UserError
from trainer.io.masking import mask_secrets


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("os.environ", {"HOME": str(tmp_path)})


def write(files):
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)


def bundled(*overrides, included=()):
    (folder := Path("job")).mkdir()
    bundle.bundle(load_config("movietweetings", overrides), included, folder)
    names = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    return {str(name) for name in names if name.parts[0] not in bundle.SHARDLINE_PACKAGES}


def test_the_models_package_goes_with_what_it_imports_and_nothing_hidden():
    write(
        {
            "mine/net.py": "import json, torch\nfrom . import parts\nraise SystemExit",
            "mine/parts.py": "def later():\n    from common.layers import x",
            "mine/words.json": "[]",
            "mine/.env": "KEY=1",
            "common/layers.py": "import mine, sizes",
            "sizes.py": "",
            "json/part-0.txt": "data, in a folder with a module's name",
            "unrelated.py": "",
            "extra/vocabulary.txt": "",
        }
    )
    sent = bundled("model={name: mine.net:Net}", "cluster.address=x:1", included=["extra"])
    code = {"mine/net.py", "mine/parts.py", "mine/words.json", "common/layers.py", "sizes.py"}
    assert sent == code | {"extra/vocabulary.txt", bundle.CONFIG}
    config = load_config(f"job/{bundle.CONFIG}")
    assert config.data.train == [str(Path("data/movietweetings/train.parquet").absolute())]
    assert (config.model.name, config.cluster.address) == ("mine.net:Net", None)


def test_a_run_that_follows_and_publishes_keeps_those_keys_and_needs_keys_for_s3():
    keys = ["data.follow=true", "data.valid=null", "data.test=null", "data.train=days/*.parquet"]
    keys += ["train.epochs=null", "train.early_stopping=false", "train.eval_every_steps=null"]
    keys += ["publish.dir=s3://bucket/model", "publish.every_seconds=5"]
    given = load_config("movietweetings", keys)
    bundled(*keys)
    sent = load_config(f"job/{bundle.CONFIG}")
    assert sent.data.train == [f"{Path.cwd()}/days/*.parquet"]
    assert (sent.data.follow, sent.publish) == (given.data.follow, given.publish)
    assert "keys for S3" in job_environment(sent, URL, with_secrets=False).notes[-1]


@pytest.mark.parametrize(
    ("included", "message"),
    [("../x", "within the working directory"), ("configs", "is taken"), ("huge", "over 100 MiB")],
)
def test_what_cannot_be_included_is_refused(included, message):
    Path("configs").mkdir()
    with Path("huge").open("wb") as file:
        file.truncate(2**27)
    with pytest.raises(UserError, match=message):
        bundled(included=[included])


URL = "http://127.0.0.1:1"
IN_S3 = ("run.dir=s3://bucket/run", "wandb.mode=offline")
KEYS = {"AWS_ACCESS_KEY_ID": "key-id", "AWS_SECRET_ACCESS_KEY": "s%cret"}
SESSION = KEYS | {"AWS_SESSION_TOKEN": "t0ken"}


def environment_for(*overrides, with_secrets=True):
    return job_environment(load_config("quickstart", overrides), URL, with_secrets)


def save_profile(variables):
    lines = [f"{name.lower()} = {value}" for name, value in variables.items()]
    write({".aws/credentials": "\n".join(["[default]", *lines, "[other]"])})


def export(variables):
    os.environ.update(variables)


class Recorder:
    """Takes a job that ends at once, and keeps what had been said by the time that it came."""

    def submit_job(self, runtime_env, **_):
        self.variables = runtime_env["env_vars"]
        self.said = sys.stderr.getvalue()
        self.files = [path.read_bytes() for path in Path(runtime_env["working_dir"]).glob("*.*")]
        return "job"

    def get_job_info(self, _):
        return SimpleNamespace(status=JobStatus.SUCCEEDED, driver_exit_code=0)

    def get_job_logs(self, _):
        return ""


@pytest.fixture
def cluster(monkeypatch):
    recorder = Recorder()
    monkeypatch.setattr(submit, "_client", lambda _: recorder)
    return recorder


def submitted(*arguments):
    return shardline("submit", "quickstart", "--address", URL, *arguments)


def test_no_secret_goes_by_default_and_a_line_says_what_the_cluster_needs(cluster):
    export(SESSION | {"WANDB_API_KEY": "hunter2", "AWS_REGION": "here", "OTHER_TOKEN": "x"})
    write({".netrc": "not even read"})
    output = submitted("run.dir=s3://bucket/run").output()
    assert cluster.variables == submit._JOB_VARIABLES | {"AWS_REGION": "here"}
    assert not any(b"hunter2" in data or b"s%cret" in data for data in cluster.files)
    assert cluster.said == (
        "No keys are sent, so the cluster needs a role or keys for S3 on every node, and "
        "WANDB_API_KEY on the head, or else W&B logs offline.\n"
    )
    assert output == "Job job, with the config, AWS_REGION.\n"


def test_nothing_is_said_of_keys_to_a_run_that_needs_none():
    assert environment_for("wandb.mode=offline", with_secrets=False).notes == []


def test_submit_says_which_keys_go_who_can_read_them_and_when_they_expire(cluster):
    expiry = datetime.now(UTC) + timedelta(hours=1)
    export(SESSION | {"AWS_CREDENTIAL_EXPIRATION": expiry.isoformat()})
    done = submitted(*IN_S3, "--credentials")
    assert cluster.variables == submit._JOB_VARIABLES | SESSION
    assert f"Sending {', '.join(SESSION)}, from the environment." in cluster.said
    assert f"expire at {expiry:%Y-%m-%d %H:%M} UTC" in cluster.said
    for fact in ("override the nodes' own role", "Whoever may use this cluster's", "unencrypted"):
        assert fact in cluster.said
    assert not any(value in done.output() + done.stderr for value in SESSION.values())


@pytest.mark.parametrize(
    ("keep", "name", "time"),
    [
        (export, "AWS_CREDENTIAL_EXPIRATION", "2020-01-02T03:04:05+00:00"),
        (export, "AWS_SESSION_EXPIRATION", "2020-01-02T03:04:05Z"),
        (save_profile, "x_security_token_expires", "2020-01-01T21:04:05-06:00"),
        (save_profile, "aws_expiration", "2020-01-02T03:04:05.000Z"),
        (save_profile, "expiration", "2020-01-02 03:04:05+00:00"),
    ],
)
def test_expired_keys_are_refused_and_nothing_is_sent(cluster, keep, name, time):
    keep(SESSION | {name: time})
    assert "expired at 2020-01-02 03:04 UTC" in submitted(*IN_S3, "--credentials").refusal()
    assert not hasattr(cluster, "variables")


@pytest.mark.parametrize("time", ["", "soon", "2020-01-02 03:04:05"])
def test_an_expiry_that_is_missing_garbled_or_in_no_zone_is_called_unknown(time):
    export(SESSION | {"AWS_CREDENTIAL_EXPIRATION": time})
    assert "expiry is unknown" in environment_for(*IN_S3).notes[0]


@pytest.mark.parametrize(("keep", "keys"), [(export, KEYS), (save_profile, SESSION)])
def test_an_expiry_left_over_from_other_keys_does_not_count(keep, keys):
    export({"AWS_CREDENTIAL_EXPIRATION": "2020-01-02T03:04:05Z"})
    keep(keys)
    assert environment_for(*IN_S3).secrets == keys


def test_saved_or_exported_keys_go_only_to_a_run_that_needs_them():
    save_profile(KEYS)
    write({".netrc": "machine api.wandb.ai login user password key"})
    assert environment_for().secrets == {"WANDB_API_KEY": "key"}
    assert environment_for(*IN_S3).secrets == KEYS
    export({"WANDB_API_KEY": "exported"})
    assert environment_for().secrets == {"WANDB_API_KEY": "exported"}


def test_keys_that_are_asked_for_and_not_found_are_named():
    (note,) = environment_for(*IN_S3).notes
    assert note.startswith("Not all keys were found here, so the cluster needs a role or keys")


def test_half_a_key_pair_is_refused():
    export({"AWS_ACCESS_KEY_ID": "key-id"})
    with pytest.raises(UserError, match="Add AWS_SECRET_ACCESS_KEY"):
        environment_for(*IN_S3)


@pytest.mark.parametrize(
    ("name", "url"),
    [
        ("AWS_ENDPOINT_URL", "http://user:hunter2@127.0.0.1:1"),
        ("AWS_ENDPOINT_URL_S3", "hunter2@127.0.0.1:1"),
        ("WANDB_BASE_URL", "http://127.0.0.1:1/?token=hunter2"),
    ],
)
def test_a_url_with_a_password_counts_as_a_secret(name, url):
    export({name: url})
    with pytest.raises(UserError, match=f"{name} may hold a password") as error:
        environment_for(IN_S3[0], with_secrets=False)
    job = environment_for(IN_S3[0])
    assert job.secrets == {name: url}
    assert "hunter2" not in f"{error.value} {job}"


def test_the_settings_of_nccl_and_gloo_go_along_and_are_named(cluster):
    settings = {
        "GLOO_SOCKET_IFNAME": "wlp3s0",
        "NCCL_DEBUG": "INFO",
        "TORCH_NCCL_BLOCKING_WAIT": "1",
    }
    export(settings | {"MY_NCCL_NOTE": "x"})
    assert submitted().output() == f"Job job, with the config, {', '.join(settings)}.\n"
    assert network.settings(cluster.variables) == settings
    assert "GLOO_SOCKET_IFNAME" not in cluster.variables  # or it would replace the nodes' own
    assert "GLOO_SOCKET_IFNAME=wlp3s0 is sent, for the nodes that have no" in cluster.said


@pytest.mark.parametrize(
    ("name", "value"),
    [("GLOO_SOCKET_IFNAME", "lo0"), ("NCCL_SOCKET_IFNAME", "=lo"), ("NCCL_HOSTID", "laptop")],
)
def test_a_setting_that_suits_only_one_machine_stays_behind(name, value):
    export({name: value})
    job = environment_for("wandb.mode=offline")
    assert job.settings == {}
    assert job.notes == [f"{name}={value} is not sent, as it suits only a single machine."]


def test_a_chosen_profile_without_keys_is_refused(monkeypatch):
    monkeypatch.setenv("AWS_PROFILE", "sso")
    with pytest.raises(UserError, match="no keys for 'sso'"):
        environment_for("run.dir=s3://bucket/run")


def test_a_secret_that_begins_with_another_is_hidden_whole():
    keys = {"AWS_ACCESS_KEY_ID": "minio", "AWS_SECRET_ACCESS_KEY": "minio123"}
    assert mask_secrets("minio minio123", keys) == "<AWS_ACCESS_KEY_ID> <AWS_SECRET_ACCESS_KEY>"


def test_a_broken_file_of_credentials_is_not_quoted():
    write({".netrc": "machine api.wandb.ai hunter2"})
    with pytest.raises(UserError, match=r"\.netrc cannot be read") as error:
        environment_for()
    assert "hunter2" not in str(error.value)


def test_an_address_that_is_no_url_or_where_nothing_listens_is_refused():
    assert "give the URL" in shardline("submit", "quickstart", "--address", "head:6379").refusal()
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
        assert "cannot submit to" in shardline("submit", "quickstart", "--address", url).refusal()


class Flaky:
    """A job whose log breaks off once, and comes in chunks that cut a secret in two."""

    LOG = "one\nkey: hunter2\nthree\nlast"

    def __init__(self, status, code):
        self._tails, self._end = (
            0,
            SimpleNamespace(status=status, driver_exit_code=code, message=""),
        )

    def submit_job(self, **_):
        return "job"

    def get_job_info(self, _):
        return self._end if self._tails == 2 else SimpleNamespace(status=JobStatus.RUNNING)

    def get_job_logs(self, _):
        return self.LOG

    async def tail_job_logs(self, _):
        self._tails += 1
        yield self.LOG[:12]
        if self._tails == 1:
            raise RuntimeError("closed unexpectedly")
        yield self.LOG[12:20]


@pytest.mark.parametrize(
    ("status", "code", "expected"),
    [
        ("SUCCEEDED", 0, 0),
        ("FAILED", 2, 2),
        ("FAILED", -9, 137),
        ("FAILED", None, 1),
        ("STOPPED", None, 143),
    ],
)
def test_the_log_comes_once_without_secrets_and_then_the_exit_code(
    monkeypatch, status, code, expected
):
    monkeypatch.setenv("WANDB_API_KEY", "hunter2")
    monkeypatch.setattr(submit, "_client", lambda _: Flaky(JobStatus(status), code))
    monkeypatch.setattr(submit.time, "sleep", lambda _: None)
    done = submitted("--credentials")
    assert done.stdout.partition("\n")[2] == "one\nkey: <WANDB_API_KEY>\nthree\nlast"
    assert done.code == expected
