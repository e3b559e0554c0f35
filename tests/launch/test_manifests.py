"""What can be checked of the deployment files without Docker, Kubernetes or a cloud."""

import json
import re
import shlex
import tomllib
from importlib.resources import files
from pathlib import PurePosixPath

import jsonschema
import pytest
import typer
import yaml
from ray.scripts import scripts

from launch import cli
from launch.config.loader import load_config
from tests.support.command import ROOT
from tests.support.kuberay import rayjob_schema

DOCKERFILE = (ROOT / "launch/Dockerfile").read_text()
LAUNCHER = yaml.safe_load((ROOT / "launch/cluster.yaml").read_text())
MANIFEST = yaml.safe_load((ROOT / "launch/rayjob.yaml").read_text())
JOB = MANIFEST["spec"]
HEAD, (GPUS,) = JOB["rayClusterSpec"]["headGroupSpec"], JOB["rayClusterSpec"]["workerGroupSpecs"]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())


def ray_start(words):
    """Parse a command line as `ray start` does, and start nothing."""
    assert words[:2] == ["ray", "start"]
    return scripts.start.make_context("start", words[2:]).params


def train(words):
    assert words[:4] == ["python", "-m", "launch", "train"]
    command = typer.main.get_command(cli.app).commands["train"]
    return command.make_context("train", words[4:]).params


def container(group):
    (only,) = group["template"]["spec"]["containers"]
    return only


def mounts(group):
    volumes = {volume["name"]: volume for volume in group["template"]["spec"]["volumes"]}
    return {
        mount["mountPath"]: volumes[mount["name"]] for mount in container(group)["volumeMounts"]
    }


def test_the_manifests_versions_agree_with_the_lock_and_the_package():
    assert (
        f"\nray=={JOB['rayClusterSpec']['rayVersion']}\n" in (ROOT / "requirements.txt").read_text()
    )
    python = re.search(r"^FROM python:([\d.]+)-", DOCKERFILE, re.MULTILINE)[1]
    assert f"--python-version {python} " in (ROOT / "Makefile").read_text()
    image = re.search(r"--tag (\S+)", DOCKERFILE)[1]
    assert image.endswith(f":{PROJECT['project']['version']}")
    assert {container(HEAD)["image"], container(GPUS)["image"], LAUNCHER["docker"]["image"]} == {
        image
    }


def test_the_build_context_holds_all_that_the_package_is_built_from():
    lines = (ROOT / ".dockerignore").read_text().splitlines()
    context = {path for line in lines if line.startswith("!") for path in ROOT.glob(line[1:])}
    needed = {
        ROOT / "pyproject.toml",
        ROOT / "requirements.txt",
        ROOT / PROJECT["project"]["readme"],
    }
    for package in PROJECT["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        needed |= {
            path for path in (ROOT / package).rglob("*.*") if path.parent.name != "__pycache__"
        }
    deployments = ("cluster.yaml", "rayjob.yaml", "serve.yaml", "slurm.sh")
    for_clusters = {ROOT / "launch" / name for name in deployments}
    assert context == needed - for_clusters


def test_the_image_has_a_user_that_kubernetes_can_tell_is_not_root():
    assert re.search(r"^USER [1-9]\d*(:\d+)?$", DOCKERFILE, re.MULTILINE)


def test_the_rayjob_fits_kuberays_schema():
    jsonschema.validate(MANIFEST, rayjob_schema())


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("backoffLimit:", "backOffLimit:"),
        ("mountPath: /scratch", "mountpath: /scratch"),
        ("mode: token", "mode: tokens"),
        ('num-cpus: "0"', "num-cpus: 0"),
        ("memory: 16Gi", "memory: 16GB"),
        ("- groupName: gpu\n       ", "-"),
    ],
)
def test_kuberays_schema_refuses_a_mistake_in_the_rayjob(right, wrong):
    text = (ROOT / "launch/rayjob.yaml").read_text().replace(right, wrong)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(yaml.safe_load(text), rayjob_schema())


def test_the_rayjob_is_retried_when_its_head_is_lost():
    """The schema takes any text for the mode, and the operator checks the rest."""
    assert JOB["submissionMode"] == "SidecarMode"
    assert JOB["backoffLimit"] > 0
    assert JOB["shutdownAfterJobFinishes"]  # which ttlSecondsAfterFinished needs
    assert not {"submitterConfig", "submitterPodTemplate", "clusterSelector"} & set(JOB)
    assert HEAD["template"]["spec"].get("restartPolicy", "Never") == "Never"


def test_the_rayjob_trains_a_mounted_config_on_all_its_gpus_into_s3():
    given = train(shlex.split(JOB["entrypoint"]))
    assert "configMap" in mounts(HEAD)[str(PurePosixPath(given["config"]).parent)]
    config = load_config("quickstart", given["overrides"])
    assert config.run.dir.startswith("s3://")
    assert config.storage.dir in mounts(GPUS)
    each = int(container(GPUS)["resources"]["limits"]["nvidia.com/gpu"])
    assert config.cluster.workers == GPUS["replicas"] * each
    assert "nvidia.com/gpu" not in container(HEAD)["resources"]["limits"]


@pytest.mark.parametrize("group", [HEAD, GPUS], ids=["head", "gpus"])
def test_a_pod_starts_ray_with_enough_shared_memory_and_no_inline_credential(group):
    flags = [f"--{name}={value}" for name, value in group["rayStartParams"].items()]
    store = ray_start(["ray", "start", *flags])["object_store_memory"]
    shm = mounts(group)["/dev/shm"]["emptyDir"]
    assert shm["medium"] == "Memory"
    assert int(shm["sizeLimit"].removesuffix("Gi")) * 2**30 >= 2 * store
    assert group["template"]["spec"]["serviceAccountName"] == "shardline"
    assert container(group)["envFrom"][0]["secretRef"]["optional"]  # a role may be all it needs
    inline = [entry["name"] for entry in container(group).get("env", []) if "value" in entry]
    assert [name for name in inline if re.search("KEY|TOKEN|SECRET|PASSWORD", name)] == []


def test_the_launcher_file_fits_rays_schema():
    schema = json.loads((files("ray") / "autoscaler/ray-schema.json").read_text())
    jsonschema.validate(LAUNCHER, schema)
    assert LAUNCHER["head_node_type"] in LAUNCHER["available_node_types"]


def test_the_launchers_nodes_join_its_head():
    head = ray_start(shlex.split(LAUNCHER["head_start_ray_commands"][-1]))
    node = ray_start(shlex.split(LAUNCHER["worker_start_ray_commands"][-1]))
    assert head["head"] and head["autoscaling_config"]
    assert node["address"] == f"$RAY_HEAD_IP:{head['port']}"
