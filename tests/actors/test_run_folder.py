import shutil

import pytest

from actors.run_folder import RunFolder
from tests.support.samples import click_config
from trainer.errors import RunError


def test_a_full_disk_is_named_without_a_traceback(tmp_path):
    folder = RunFolder(click_config("unused", run={"dir": str(tmp_path)}))
    (tmp_path / "metrics.jsonl").symlink_to("/dev/full")
    with pytest.raises(RunError, match=r"run\.dir: cannot write .*metrics\.jsonl: No space left"):
        folder.append_metrics({"step": 1})


def test_a_run_whose_folder_was_replaced_may_not_commit(tmp_path):
    old, new = (RunFolder(click_config("unused", run={"dir": f"{tmp_path}/run"})) for _ in "ab")
    with old.locked():
        old.confirm_lock()
        shutil.rmtree(tmp_path / "run")
        with new.locked(), pytest.raises(RunError, match="removed or taken over"):
            old.confirm_lock()


def test_rewinding_takes_back_later_lines_a_torn_one_and_the_summary(tmp_path):
    folder = RunFolder(click_config("unused", run={"dir": str(tmp_path)}))
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n{"step": 3}\n{"step": 1')
    folder.write_summary({"steps": 3})
    folder.rewind(lambda line: line["step"] < 2)
    folder.append_metrics({"step": 2})
    assert (tmp_path / "metrics.jsonl").read_text() == '{"step": 1}\n{"step": 2}\n'
    assert folder.summary() is None
