import subprocess
import sys
import tempfile
from unittest.mock import patch

from trainer.io.scratch import scratch_folder

KILLED = """
import os
from trainer.io.scratch import scratch_folder
with scratch_folder() as folder:
    (folder / "export").touch()
    os.kill(os.getpid(), 9)
"""


def test_the_next_scratch_folder_removes_a_killed_process_s_and_no_other(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (foreign := tmp_path / "shardline-other").mkdir()
    with scratch_folder() as live:
        subprocess.run([sys.executable, "-c", KILLED], check=False)
        with patch("socket.gethostname", return_value="another"), scratch_folder():
            assert len([*tmp_path.glob("*/export")]) == 1
        with scratch_folder() as new:
            assert set(tmp_path.iterdir()) == {foreign, live, new}
    assert list(tmp_path.iterdir()) == [foreign]


def test_a_file_system_needs_no_locks_for_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with (
        patch("fcntl.flock", side_effect=OSError),
        scratch_folder() as one,
        scratch_folder() as two,
    ):
        assert set(tmp_path.iterdir()) == {one, two}
    assert not list(tmp_path.iterdir())
