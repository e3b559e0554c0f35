"""Only failures with no progress in between end a run."""

import torch

from tests.support.runs import committed
from tests.support.without_ray import train_here
from trainer.checkpoint.whole_tensors import read_table
from trainer.core.errors import WorkerLostError

OPTIONS = "checkpoint.every_steps=2", "train.log_every_steps=1", "data.valid=null"


def losing_workers_at(*steps):
    waiting = list(steps)

    def after_report(step):
        if waiting and step == waiting[0]:
            waiting.pop(0)
            raise WorkerLostError("Worker 0 was lost.")

    return after_report


def test_a_new_checkpoint_resets_the_count_of_restarts(tmp_path, config):
    failures = losing_workers_at(5, 5, 5, 9, 9, 9, 13)
    done = train_here(tmp_path, *OPTIONS, after_report=failures)
    assert done.summary()["restarts"] == 7
    train_here(tmp_path, *OPTIONS, "run.dir=calm").output()
    ours, calm = (committed(tmp_path / name / "checkpoints")[-1] for name in ("run", "calm"))
    torch.testing.assert_close(read_table(ours, "user"), read_table(calm, "user"), atol=0, rtol=0)


def test_the_fourth_failure_with_no_new_checkpoint_ends_the_run(tmp_path, config):
    failed = train_here(tmp_path, *OPTIONS, after_report=losing_workers_at(5, 9, 9, 9, 9))
    assert failed.code == 1
    assert "allows only 3 with no new checkpoint" in failed.stderr
    assert failed.stdout.count("Restarting the workers") == 4
