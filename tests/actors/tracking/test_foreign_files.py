"""No command removes or replaces a file that Shardline did not write.

A damaged file of a run's own looks like such a file, and must not stop a resume.
"""

import shutil
import signal
from unittest.mock import patch

import pytest
from pyarrow import csv, feather

from tests.support.command import shardline, write_config
from tests.support.s3 import s3_bucket
from tests.support.samples import click_tree, clicks, copy_of
from tests.support.without_ray import LoneWorker, contents, train_here
from trainer.core.errors import UserError
from trainer.io.folder import Folder

GENERATED = (
    "data.generate={train_rows: 200, valid_rows: 50, columns: {user: {values: 9}}}",
    "data.train=[]",
)
COLLIDING = [
    "config.yaml",
    "plan.json",
    "metrics.jsonl",
    "summary.json",
    "lock",
    "checkpoints",
    "checkpoints/step-000000000002/manifest.json",
    f"cache/{'a' * 32}.arrow",
]
UNRELATED = [
    "slurm-1.out",
    "probe",
    "shardline-probe",
    "report.html",
    "trace.json",
    "generated/train.parquet",
    "cache/train.csv",
    "cache/features.arrow",
    "cache/download.partial",
    "checkpoints/step-1000/model.safetensors",
    "checkpoints/step-1000/manifest.json",
    "checkpoints/step-000000000002/model.safetensors",
    "checkpoints/step-000000000002/upload.partial",
]


@pytest.fixture
def folder(tmp_path):
    """A config of five steps on a text file, which a run converts into its `cache/`."""
    csv.write_csv(clicks(300).select(["label", "price", "user"]), tmp_path / "clicks.csv")
    tree = click_tree(
        tmp_path / "clicks.csv",
        data={"valid": []},
        checkpoint={"every_steps": 1},
        cluster={"device": "cpu"},
        wandb={"mode": "disabled"},
    )
    tree["tables"] = {"user": tree["tables"]["user"]}
    tree["features"] = {"user": {"table": "user"}}
    write_config(tmp_path, tree)
    return tmp_path


@pytest.fixture(scope="module")
def bucket():
    with s3_bucket() as (uri, variables), patch.dict("os.environ", variables):
        yield Folder(uri)


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    if request.param == "disk":
        return Folder(tmp_path / "run")
    return request.getfixturevalue("bucket") / tmp_path.name


def plant(place, names):
    planted = {name: f'{{"mine": "{name}"}}\n'.encode() for name in names}
    for name, data in planted.items():
        place.write(name, data)
    return planted


def files_in(place):
    return {name: bytes(place.read(name)) for name in place.sizes()}


def terminate(step):
    signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize(
    ("name", "overrides"),
    [
        *((name, ()) for name in COLLIDING),
        ("trace.json", ["train.profile=true"]),
        ("wandb_id", ["wandb.mode=offline"]),
        ("generated/valid.parquet", GENERATED),
    ],
)
def test_a_new_run_whose_name_would_collide_is_refused_before_it_touches_anything(
    folder, place, name, overrides
):
    planted = plant(place, [name])
    message = train_here(folder, f"run.dir={place}", *overrides).refusal()
    assert f"not its own: {name}. Choose a new folder" in message
    assert files_in(place) == planted


def test_unrelated_files_outlast_a_new_run(folder, place):
    planted = plant(place, UNRELATED)
    assert "Trained on 300" in train_here(folder, f"run.dir={place}").output()
    assert planted.items() <= files_in(place).items()
    assert (place / "cache").names() == ["download.partial", "features.arrow", "train.csv"]


def test_files_that_appear_in_a_runs_folder_outlast_its_resume(folder, place):
    train_here(folder, f"run.dir={place}", "train.max_steps=2").output()
    planted = plant(place, [*UNRELATED, "checkpoints/step-000000000099/manifest.json"])
    assert "Resumed from step 2" in train_here(folder, f"run.dir={place}").output()
    assert planted.items() <= files_in(place).items()


def test_a_later_file_under_one_of_the_runs_names_is_moved_aside(folder, place):
    train_here(folder, f"run.dir={place}", "train.max_steps=2").output()
    names = ["config.yaml", "plan.json", "metrics.jsonl", "summary.json", "trace.json", "lock"]
    planted = plant(place, names)
    said = train_here(folder, f"run.dir={place}", "train.profile=true").output()
    assert "summary.json is damaged or not this run's. It is now summary.json." in said
    assert set(planted.values()) <= set(files_in(place).values())


@pytest.mark.parametrize("when", ["before a resume", "as it trains"])
def test_a_feather_file_that_is_named_like_converted_data_is_kept(folder, when):
    feather.write_feather(clicks(10), folder / "mine.arrow")
    cache = folder / "run/cache"

    def copy_in(step=None):
        cache.mkdir(exist_ok=True)
        shutil.copy(folder / "mine.arrow", cache / f"{'a' * 32}.arrow")

    if when == "before a resume":
        train_here(folder, "train.max_steps=2").output()
        copy_in()
        assert "is damaged or not this run's" in train_here(folder).output()
    else:
        train_here(folder, after_report=copy_in).output()
    assert [*contents(cache).values()] == [(folder / "mine.arrow").read_bytes()]


def test_a_save_does_not_replace_another_tools_manifest(folder):
    train_here(folder, "train.max_steps=2").output()
    planted = plant(Folder(folder / "run"), ["checkpoints/step-000000000004/manifest.json"])
    failed = train_here(folder)
    assert (failed.code, "another tool's file has that name" in failed.stderr) == (1, True)
    assert planted.items() <= contents(folder / "run").items()


def test_the_working_directory_with_the_users_config_is_refused(folder):
    before = contents(folder)
    assert "not its own: config.yaml." in train_here(folder, "run.dir=.").refusal()
    assert contents(folder) == before


def test_copies_of_a_runs_config_and_plan_do_not_make_a_folder_a_run(folder):
    train_here(folder).output()
    (folder / "notes").mkdir()
    for name in ("config.yaml", "plan.json", "lock"):
        shutil.copy(folder / "run" / name, folder / "notes")
    assert "config.yaml, plan.json." in train_here(folder, "run.dir=notes").refusal()


@pytest.mark.parametrize("overrides", [(), GENERATED], ids=["converted", "generated"])
@pytest.mark.parametrize("stage", ["describe", "train"])
def test_a_run_that_ended_before_its_first_checkpoint_starts_again(folder, place, stage, overrides):
    options = f"run.dir={place}", *overrides
    with patch.object(LoneWorker, stage, side_effect=UserError("planted")):
        assert "planted" in train_here(folder, *options).refusal()
    assert place.sizes()
    said = train_here(folder, *options).output()
    assert "Trained on" in said
    assert "Warning" not in said


def test_a_run_without_a_checkpoint_starts_again_after_its_folder_has_moved(folder):
    assert train_here(folder, "optimizer.dense.lr=1e30").code == 1
    (folder / "run").rename(folder / "moved")
    assert "Trained on" in train_here(folder, "run.dir=moved").output()


def test_cache_dir_and_storage_dir_keep_all_that_they_hold(folder):
    planted = plant(Folder(folder / "run/cache"), ["train.csv", f"{'a' * 32}.arrow"])
    options = "data.cache_dir=run/cache", "storage.dir=run/cache", "tables.user.storage=disk"
    train_here(folder, *options).output()
    left = contents(folder / "run/cache")
    assert planted.items() <= left.items()
    assert len(left) == len(planted) + 1  # the converted file is there for the next run


def test_the_files_of_other_wandb_runs_stay(folder):
    names = ["wandb/latest-run", "wandb/debug.log", "wandb/debug-internal.log"]
    planted = plant(Folder(folder / "run"), [*names, "wandb/wandb-resume.json"])
    assert "wandb-resume.json" in train_here(folder, "wandb.mode=offline").refusal()
    (folder / "run/wandb/wandb-resume.json").unlink()
    assert "W&B: offline" in train_here(folder, "wandb.mode=offline").output()
    assert all((folder / "run" / name).read_bytes() == planted[name] for name in names)


def test_report_replaces_only_its_own_page_unless_told_to(folder, place):
    train_here(folder, f"run.dir={place}").output()
    planted = plant(place, ["report.html"])
    assert "Add --overwrite" in shardline("report", place).refusal()
    assert planted.items() <= files_in(place).items()
    shardline("report", place, "--overwrite").output()
    assert "Wrote" in shardline("report", place).output()


def test_overwrite_does_not_replace_a_runs_own_files(folder, place):
    train_here(folder, f"run.dir={place}").output()
    before = files_in(place)
    for name in before:
        command = "report", place, "--output", place.path(name), "--overwrite"
        assert "belongs to the run" in shardline(*command).refusal()
    assert files_in(place) == before


@pytest.mark.parametrize("data", ["", "/*.csv", "/clicks.csv"])
def test_overwrite_does_not_replace_a_file_of_the_input(folder, data):
    before = contents(folder)
    output = "--output", folder / "clicks.csv", "--overwrite"
    refused = shardline("init", f"{folder}{data}", "--label", "label", *output)
    assert "is among the input" in refused.refusal()
    assert contents(folder) == before


def test_export_does_not_take_a_users_file_for_its_list_of_files_to_replace(folder):
    train_here(folder).output()
    planted = plant(Folder(folder / "out"), ["files.partial"])
    assert (
        "holds files.partial"
        in shardline("export", folder / "run", "--output", folder / "out").refusal()
    )
    assert contents(folder / "out") == planted


@pytest.mark.parametrize("harm", ["removed", "flipped", "unreadable"])
@pytest.mark.parametrize("case", ["stopped", "finished and generated"])
@pytest.mark.slow
def test_a_run_ends_with_the_same_result_whichever_file_of_its_folder_is_damaged(
    folder, case, harm
):
    options = (
        [f"data.valid={copy_of(folder / 'clicks.csv')}"] if case == "stopped" else [*GENERATED]
    )
    options += ["train.max_steps=4", "train.profile=true", "checkpoint.best=none"]
    expected = train_here(folder, *options).summary()["valid"]
    if case == "stopped":
        shutil.rmtree(folder / "run")
        stopped = train_here(folder, *options, after_report=lambda n: n == 3 and terminate(n))
        assert stopped.code == 143
    (folder / "run").rename(folder / "original")
    for name, data in contents(folder / "original").items():
        shutil.copytree(folder / "original", folder / "run")
        if harm == "removed":
            (folder / "run" / name).unlink()
        else:
            at, mask = (len(data) // 2, 1) if harm == "flipped" else (len(data) - 2, 128)
            damaged = bytearray(data or b"\0\0")
            damaged[at] ^= mask
            (folder / "run" / name).write_bytes(damaged)
        done = train_here(folder, *options)
        assert "Resumed from" in done.output() or "already finished" in done.stdout, name
        if name != "summary.json" or harm != "flipped":  # a flipped digit is still a number
            assert done.summary()["valid"] == expected, name
        shutil.rmtree(folder / "run")


def test_a_damaged_wandb_id_starts_a_new_wandb_run(folder):
    train_here(folder, "train.max_steps=2").output()
    (folder / "run/wandb_id").write_text("0123/56789ab\n")
    said = train_here(folder, "wandb.mode=offline").output()
    assert "W&B: offline" in said
    assert "W&B has failed" not in said
