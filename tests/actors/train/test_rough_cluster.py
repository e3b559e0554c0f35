"""Two nodes, an object store and W&B, of which each fails in turn."""

import json
import time
from unittest.mock import patch

import pytest
import torch

from tests.support.command import wait_until, write_config
from tests.support.nodes import ray_cluster
from tests.support.s3 import proxied_bucket
from tests.support.samples import click_tree, write_clicks
from tests.support.wandb_server import wandb_server
from trainer.checkpoint.manifest import folder_name
from trainer.checkpoint.whole_tensors import read_dense, read_manifest, read_table
from trainer.io.folder import Folder

STEPS, EVERY = 450, 25
KILLS = 2
OUTAGE_SECONDS = 20


def model_in(run):
    checkpoint = run.path(f"checkpoints/{folder_name(STEPS)}")
    tables = {name: read_table(checkpoint, name) for name in read_manifest(checkpoint).tables}
    return tables, read_dense(checkpoint)


@pytest.mark.slow
def test_a_run_through_outages_and_kills_ends_with_the_undisturbed_model(tmp_path):
    with (
        ray_cluster() as cluster,
        proxied_bucket(listener=cluster.head.listen()) as (uri, variables, store),
        wandb_server(listener=cluster.head.listen()) as wandb,
        patch.dict("os.environ", store.direct),
    ):
        nodes = [cluster.add_node(), cluster.add_node()]
        bucket = Folder(uri)
        write_clicks(clicks := tmp_path / "clicks.parquet", 1500)  # read anew between any two saves
        for name in ("train", "valid"):
            bucket.write(f"{name}.parquet", clicks.read_bytes())
        tree = click_tree(clicks, cluster={"workers": 2}, checkpoint={"every_steps": EVERY})
        tree["data"] |= {name: [bucket.path(f"{name}.parquet")] for name in ("train", "valid")}
        tree["train"] |= {"epochs": 1000, "max_steps": STEPS}
        config = write_config(tmp_path, tree)
        calm, rough = bucket / "calm", bucket / "rough"

        def submit(run, *overrides):
            given = variables | wandb.variables
            return cluster.submit(tmp_path, config, f"run.dir={run}", *overrides, variables=given)

        with submit(calm, "wandb.mode=disabled") as job:
            job.finish().output()

        def wait_for(text, times=1):
            def is_said():
                assert job.process.poll() is None, job.log.read_text()
                return job.log.exists() and job.log.read_text().count(text) >= times

            wait_until(is_said)

        with submit(rough) as job:
            for kill in range(KILLS):
                wait_for(f"Saved step {(kill + 1) * 5 * EVERY} ")
                nodes[kill % 2].running("ray::Worker")[0].kill()
                wait_for("Resumed from step", kill + 1)
                if kill == 0:
                    wait_for(f"Saved step {7 * EVERY} ")
                    store.status = 503
                    time.sleep(OUTAGE_SECONDS)
                    store.status = None
                wandb.status = 503 if kill == 0 else 200
            said = job.finish().output()

        refused = {request.path for request in store.requests if request.status == 503}
        assert any(path.endswith("/train.parquet") for path in refused)
        summary = json.loads(bytes(rough.read("summary.json")))
        assert (summary["steps"], summary["restarts"]) == (STEPS, KILLS), said
        assert summary["valid"] == json.loads(bytes(calm.read("summary.json")))["valid"]
        torch.testing.assert_close(model_in(rough), model_in(calm), atol=0, rtol=0)
        lines = [json.loads(line) for line in bytes(rough.read("metrics.jsonl")).splitlines()]
        steps = [line["step"] for line in lines if "loss" in line]
        assert steps == sorted(set(steps))
        assert set(range(EVERY, STEPS + 1, EVERY)) <= set(steps) <= set(wandb.steps)
