"""`plan`, through the command."""

import json
import subprocess
import sys

import pytest

from benchmarks.workloads import WORKLOADS
from tests.support.command import ROOT, shardline
from tests.support.fake_gpus import T4, fake_gpus
from tests.support.runs import ALONE, plan_for
from tests.support.samples import click_config, load_splits, tiered, write_clicks
from trainer.training.trainer import Trainer


def planned(*arguments):
    return json.loads(shardline("plan", *arguments, "--json").output())


def test_plan_prints_each_table_and_worker_and_leaves_nothing(config, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    before = set(tmp_path.rglob("*"))
    overrides = "cluster.workers=2", "tables.user={rows: 1e9, dim: 24, storage: disk}"
    rows = [line.split() for line in shardline("plan", config, *overrides).output().splitlines()]
    assert [
        "user",
        "1,000,000,000",
        "24",
        "row_wise",
        "pooled",
        "disk",
        "97.0",
        "GB",
        "0-1",
    ] in rows
    assert ["Workers", "RAM", "Disk"] in rows
    assert ["Predicted", "for", "H100s"] not in rows
    assert any(row[:1] == ["All-reduce"] and row[3:] == ["0.0", "MB"] for row in rows)  # one node
    assert sum(w["needs"]["disk"] for w in planned(config, *overrides)["workers"]) == 96 * 10**9
    assert set(tmp_path.rglob("*")) == before


def test_a_step_is_predicted_for_gpus_and_not_for_cpus(config):
    arguments = "quickstart", "train.batch_size=4096", "--gpus", 2
    plan = planned(*arguments)
    assert (plan["step_ms"], plan["bound_by"]) == (pytest.approx(0.8), "host")
    assert plan["samples_per_second"] == pytest.approx(4096 / 0.8e-3)
    rows = [line.split() for line in shardline("plan", *arguments).output().splitlines()]
    assert ["Step", "0.80", "ms"] in rows
    assert ["Samples", "a", "second", "5,120,000"] in rows
    assert planned(config)["step_ms"] is None


def test_ten_terabytes_fit_sixteen_described_nodes_without_any_data(config):
    tables = [f"tables.{name}={{rows: 1e10, dim: 128}}" for name in ("user", "item")]
    arguments = config, *tables, "data.train=absent", "train.batch_size=1e6", "--nodes", 16
    done = shardline("plan", *arguments, "--json")
    assert "Warning: data.train: there is no data" in done.stderr
    plan = json.loads(done.output())
    sizes = {name: table["bytes"] for name, table in plan["tables"].items()}
    assert sum(sizes.values()) == pytest.approx(10.26e12, rel=1e-3)
    assert sorted(plan["tables"][name]["storage"] for name in ("user", "item")) == [
        "device",
        "host",
    ]
    assert (len(plan["workers"]), len({w["node"] for w in plan["workers"]})) == (128, 16)
    needs = [worker["needs"] for worker in plan["workers"]]
    assert 5.12e12 / 128 < max(x["device"] for x in needs) < 0.85 * 85e9
    assert 5.12e12 < sum(x["ram"] for x in needs) < 16 * 2e12


def test_a_model_that_does_not_fit_or_gpus_that_are_not_here_are_refused():
    small = "mlperf_dcn_v2", "tables.C1.storage=device", "--gpus", 1, "--gpu-gb", 4
    assert "The model does not fit" in shardline("plan", *small).refusal()
    absent = "quickstart", "cluster.device=cuda", "cluster.workers=64"
    assert "describe them with --nodes" in shardline("plan", *absent).refusal()


def test_a_gpu_without_kernels_is_passed_over_or_refused(config, tmp_path, monkeypatch):
    monkeypatch.setenv(*fake_gpus(tmp_path / "driver", T4).popitem())
    done = shardline("plan", config, "cluster.device=auto", "--json")
    assert "Warning: Using the CPU. Tesla T4 has compute capability 7.5" in done.stderr
    assert [worker["device"] for worker in json.loads(done.output())["workers"]] == ["cpu"]
    refusal = shardline("plan", config, "cluster.device=cuda").refusal()
    assert "cluster.device: no GPU can be used. Tesla T4" in refusal
    assert "T4" not in shardline("plan", config, "cluster.device=cpu").stderr


@pytest.mark.parametrize(("workload", "measured_gb"), [("dcn", 29.10), ("dcn-host", 7.10)])
def test_the_gpu_estimate_is_near_the_peaks_that_the_benchmarks_page_has(workload, measured_gb):
    settings = WORKLOADS[workload].settings
    (worker,) = planned("mlperf_dcn_v2", *settings, "--gpus", 1, "--ram-gb", 137)["workers"]
    assert worker["needs"]["device"] == pytest.approx(1e9 * measured_gb, rel=0.15)


def test_a_workers_bytes_grow_by_what_its_tables_really_take(tmp_path):
    path, found = write_clicks(tmp_path / "clicks.parquet", 20), []
    for rows in (1000, 9000):
        config = click_config(path, **tiered("device", "host", tables={"user": {"rows": rows}}))
        plan = plan_for(config, 1)
        tables = Trainer(config, plan, load_splits(config), ALONE).tables
        weights = sum(t.nbytes for _, tensors in tables.tensors() for t in tensors.values())
        found.append((plan.needs[0].device, weights + rows))  # a row's dirty level is one byte
    (small_plan, small), (large_plan, large) = found
    assert large_plan - small_plan == large - small


def test_the_driver_imports_neither_torchrec_nor_fbgemm():
    program = "import sys, actors.train.driver; print({'torchrec', 'fbgemm_gpu'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=ROOT) == b"set()\n"
