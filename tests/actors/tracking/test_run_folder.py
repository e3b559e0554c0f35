import os
import shutil

import pytest

from actors.tracking.run_folder import RunFolder
from tests.support.samples import click_config
from trainer.core.errors import RunError


def folder_at(path, **cluster):
    return RunFolder(click_config("unused", run={"dir": str(path)}, cluster=cluster))


def test_a_full_disk_is_named_without_a_traceback(tmp_path):
    with (folder := folder_at(tmp_path)).locked():
        folder.rewind(lambda line: True)
        (tmp_path / "metrics.jsonl").unlink()
        (tmp_path / "metrics.jsonl").symlink_to("/dev/full")
        folder.append_metrics({"step": 1})
        with pytest.raises(RunError, match=r"run\.dir: cannot write .*metrics\.jsonl: No space"):
            folder.finish_writing()


def test_the_files_that_a_killed_driver_was_writing_are_removed(tmp_path):
    own = ["plan.json.0123abcd.partial", "following/state.json.0123abcd.partial"]
    own.append(f".shardline-probe-{'a' * 32}")
    foreign = {"notes.0123abcd.partial", "following/notes.partial"}
    (tmp_path / "following").mkdir()
    for name in [*own, *foreign]:
        (tmp_path / name).touch()
    with (folder := folder_at(tmp_path)).locked():
        assert folder.root.sizes().keys() == foreign | {"lock"}


def test_a_dead_mount_blocks_no_caller_and_ends_the_run_at_the_timeout(tmp_path):
    with (folder := folder_at(tmp_path, timeout_seconds=0.3)).locked():
        folder.rewind(lambda line: True)
        (path := tmp_path / "metrics.jsonl").unlink()
        os.mkfifo(path)  # opening it waits for a reader
        folder.append_metrics({"step": 1})
        folder.background.poll()
        with pytest.raises(RunError, match=r"has not answered for 0\.3 s"):
            folder.finish_writing()
    assert path.read_text() == '{"step": 1}\n'


def test_a_run_whose_folder_was_replaced_may_not_commit(tmp_path):
    old, new = folder_at(tmp_path / "run"), folder_at(tmp_path / "run")
    with old.locked():
        old.confirm_lock()
        shutil.rmtree(tmp_path / "run")
        with new.locked(), pytest.raises(RunError, match="removed or taken over"):
            old.write_manifest("step-000000000001/manifest.json", b"")
    assert not (tmp_path / "run/checkpoints").exists()


def test_the_metrics_of_a_regression_that_has_not_yet_saved_are_its_own(tmp_path):
    line = '{"step": 1, "train/rmse": 2.5, "lr/sparse": 0.1}\n'
    with (folder := folder_at(tmp_path)).locked():
        (tmp_path / "metrics.jsonl").write_text(line)
        folder.rewind(lambda _: False)
    assert not list(tmp_path.glob("*.kept"))


def test_rewind_removes_later_and_torn_metrics_lines_and_the_summary(tmp_path):
    with (folder := folder_at(tmp_path)).locked():
        (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 3}\n{"step": 1')
        folder.write_summary({"steps": 3})
        folder.rewind(lambda line: line["step"] < 2)
        folder.append_metrics({"step": 2})
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n{"step": 2}\n'
    assert folder.summary() is None
