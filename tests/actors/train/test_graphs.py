"""Two NCCL workers that replay graphs, and are killed, frozen and told to stop as they do."""

import json
import signal

import pytest

from tests.support.command import training, wait_until, write_config
from tests.support.runs import Outcome, assert_matches_plain, committed, plan_for
from tests.support.samples import MIXED, SMOOTH, click_tree, sharded, write_clicks
from trainer.checkpoint.whole_tensors import read_manifest
from trainer.config import Config

EVERY = 100  # steps between saves; the graphs are replayed from about the 30th of each
STEPS = 3 * EVERY


@pytest.mark.gpu
@pytest.mark.timeout(600)
def test_graphs_give_way_to_a_kill_a_freeze_and_a_signal_and_end_as_the_plain_model(tmp_path):
    tables = sharded(*MIXED)
    tables["user"]["exchange"] = "rows"
    tree = click_tree(
        write_clicks(tmp_path / "clicks.parquet", 61 * EVERY),
        tables=tables,
        data={"valid": None},
        model=SMOOTH,
        train={"compile": True, "epochs": STEPS // EVERY, "log_every_steps": 5},
        checkpoint={"every_steps": EVERY},
        cluster={"workers": 2, "gpus_per_worker": 0.5, "heartbeat_seconds": 10},
        wandb={"mode": "disabled"},
    )
    config = write_config(tmp_path, tree)
    with training(tmp_path, config) as running:
        running.wait_for_training()

        def at(step):
            def is_reached():
                assert running.process.poll() is None, running.process.stderr.read()
                lines = (running.folder / "metrics.jsonl").read_text().split("\n")[:-1]
                return any(json.loads(line)["step"] >= step for line in lines[-1:])

            wait_until(is_reached)
            return [x for x in running.descendants() if x.name().startswith("ray::Worker")]

        at(EVERY + 40)[0].kill()
        at(2 * EVERY + 40)[-1].suspend()
        at(2 * EVERY + 70)
        running.process.send_signal(signal.SIGTERM)
        stopped = running.finish()
    assert stopped.stdout.count("Restarting the workers") == 2, stopped.stderr
    last = committed(stopped.folder / "checkpoints")[-1]
    saved_at = read_manifest(last).step
    assert 2 * EVERY + 70 <= saved_at < STEPS
    config = Config.model_validate(tree)
    assert_matches_plain(Outcome(plan_for(config, 1), last, [], None, []), config, saved_at)
