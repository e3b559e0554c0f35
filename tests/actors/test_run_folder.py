import pytest

from actors.run_folder import RunFolder
from tests.support.samples import click_config
from trainer.errors import RunError


def test_a_full_disk_is_named_without_a_traceback(tmp_path):
    folder = RunFolder(click_config("unused", run={"dir": str(tmp_path)}))
    folder.metrics.symlink_to("/dev/full")
    with pytest.raises(RunError, match=r"run\.dir: cannot write .*metrics\.jsonl: No space left"):
        folder.append_metrics({"step": 1})
