"""A run that diverges ends and saves none of that. One whose loss only spikes goes on."""

import re
import shutil
import signal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.command import train, write_config
from tests.support.runs import catalog_of, committed
from tests.support.samples import click_tree, clicks, copy_of, merged, write_clicks
from tests.support.without_ray import contents, train_here
from trainer.checkpoint.whole_tensors import read_dense

BATCH = 61
GOOD_STEPS = 40
SETTINGS = {
    "optimizer": {
        "sparse": {"name": "rowwise_adagrad", "lr": 0.05},
        "dense": {"name": "adam", "lr": 0.003},
    },
    "checkpoint": {"every_steps": 20},
    "cluster": {"device": "cpu"},
    "wandb": {"mode": "disabled"},
}
WRECKING = "optimizer.dense.lr=100"


@pytest.fixture(scope="module")
def good_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("good")
    path = write_clicks(folder / "clicks.parquet", BATCH * GOOD_STEPS)
    valid = write_clicks(folder / "valid.parquet", 200, seed=1)
    write_config(folder, click_tree(path, data={"valid": valid}, **SETTINGS))
    assert train_here(folder).summary()["valid"]["auc"] > 0.6
    return folder


@pytest.fixture
def extended(good_run, tmp_path):
    """Extends a copy of the good run, and checks that its checkpoints stay as they are."""
    shutil.copytree(good_run, tmp_path, dirs_exist_ok=True)
    before = contents(tmp_path / "run/checkpoints")

    def extend(*overrides, trains=train_here, **options):
        done = trains(tmp_path, "train.epochs=20", *overrides, **options)
        after = contents(tmp_path / "run/checkpoints")
        assert before.items() <= after.items()
        assert [m.step for m in catalog_of(tmp_path / "run/checkpoints").intact] == [20, 40]
        assert not (tmp_path / "run/summary.json").exists()
        return done

    return extend


@pytest.mark.parametrize(
    "trigger",
    [
        ["checkpoint.every_steps=20"],
        ["checkpoint.every_steps=1", "train.max_steps=60"],
        ["checkpoint.every_steps=null", "checkpoint.every_minutes=1e-9", "train.log_every_steps=1"],
        ["train.max_steps=41"],  # no training loss ever shows what its one update has done
        ["train.max_steps=140"],
        ["train.early_stopping.patience=1", "train.eval_every_steps=5"],
    ],
    ids=" ".join,
)
def test_no_trigger_saves_a_diverged_model(extended, trigger):
    failed = extended(WRECKING, *trigger)
    assert failed.code == 1
    assert "Lower optimizer.dense.lr" in failed.stderr
    assert "resumes from step 40" in failed.stderr


def test_the_first_validation_does_not_save_a_diverged_model_as_the_best(good_run, tmp_path):
    options = "train.eval_every_steps=1", "train.max_steps=9", f"run.dir={tmp_path}"
    failed = train_here(good_run, WRECKING, *options)
    assert (failed.code, "valid at step 1:" in failed.stdout) == (1, True)
    assert not (tmp_path / "checkpoints").exists()


def test_a_signal_does_not_save_a_diverged_model(extended):
    def stop(step):
        signal.raise_signal(signal.SIGTERM)

    stopped = extended(WRECKING, "train.log_every_steps=1", after_report=stop)
    assert stopped.code == 143
    assert "resumes from step 40" in stopped.stdout


def test_a_spike_that_leaves_one_score_for_all_samples_ends_the_run(extended, tmp_path):
    failed = extended("optimizer.dense.lr=2")
    *_, last = (line for line in failed.metrics() if "loss" in line)
    assert last["loss"] < 1  # so the loss alone would say that all is well
    assert failed.code == 1
    assert failed.stderr.startswith("Error: Training has diverged")


def write_simple_run(folder, rows=6000, seed=0, rate=None):
    """Write a config with the default optimizers. `rate` is that of the positives, if rare."""

    def write(name, rows, seed):
        rng = np.random.default_rng(seed)
        users = rng.integers(300, size=rows)
        items = rng.integers(100, size=rows)
        x = rng.normal(size=rows)
        tastes = np.random.default_rng(9).normal(size=300)
        chances = rate * np.exp(x - 0.5) if rate else 1 / (1 + np.exp(1 - tastes[users] - x))
        labels = rng.random(rows) < chances
        pq.write_table(pa.table({"y": labels, "u": users, "i": items, "x": x}), folder / name)
        return name

    files = {"train": write("train.parquet", rows, seed), "valid": write("valid.parquet", 2000, 1)}
    tree = {
        "data": files | {"label": "y", "dense": ["x"]},
        "tables": {"u": {"rows": 2000, "dim": 8}, "i": {"rows": 1000, "dim": 8}},
        "features": {"u": {"table": "u"}, "i": {"table": "i"}},
        "train": {"batch_size": 128},
        "cluster": {"device": "cpu"},
        "wandb": {"mode": "disabled"},
    }
    write_config(folder, tree)


@pytest.mark.parametrize(
    "overrides",
    [
        ["optimizer.dense.lr=1", "train.batch_size=4", "train.max_steps=300"],
        ["optimizer.dense.lr=0.3", "train.epochs=3"],
    ],
    ids=" ".join,
)
def test_a_new_run_that_ends_diverged_saves_nothing(tmp_path, overrides):
    write_simple_run(tmp_path)
    failed = train_here(tmp_path, *overrides)
    assert (failed.code, "Training has diverged" in failed.stderr) == (1, True)
    assert not (failed.folder / "checkpoints").exists()


@pytest.mark.parametrize(
    ("common", "further"),
    [
        ("model.name=dlrm", ["optimizer.sparse.lr=100", "train.epochs=3"]),
        ("data.valid=[]", ["optimizer.dense.lr=0.1", "train.epochs=8"]),
    ],
)
def test_a_loss_that_falls_but_not_to_its_old_level_costs_no_checkpoint(tmp_path, common, further):
    write_simple_run(tmp_path)
    options = common, "checkpoint.every_steps=20"
    train_here(tmp_path, *options).output()
    before = contents(tmp_path / "run/checkpoints")
    failed = train_here(tmp_path, *options, *further)
    assert (failed.code, "resumes from step 47" in failed.stderr) == (1, True)
    assert contents(tmp_path / "run/checkpoints") == before


def test_a_healthy_run_on_rare_labels_is_saved(tmp_path):
    write_simple_run(tmp_path, rows=20_000, seed=3, rate=0.001)
    assert train_here(tmp_path, "train.batch_size=512").summary()["valid"]["logloss"] < 0.05


def test_a_lower_learning_rate_resumes_a_diverged_run_as_if_nothing_had_happened(
    extended, good_run, tmp_path
):
    assert extended(WRECKING).code == 1
    summary = train_here(tmp_path, "train.epochs=2").summary()
    straight = train_here(good_run, "train.epochs=2", f"run.dir={tmp_path}/straight/run")
    straight.folder = tmp_path / "straight/run"
    assert summary["resumed_from"] == 40
    assert summary["valid"] == straight.summary()["valid"]


@pytest.mark.slow
def test_divergence_detection_does_not_depend_on_how_often_the_run_reports(extended):
    errors = {
        extended("optimizer.dense.lr=2", f"train.log_every_steps={every}").stderr
        for every in (1, 7, 1000)
    }
    (error,) = errors
    assert re.search(r"blew up at step 42, and the model has not recovered by step 5\d\d", error)


@pytest.mark.slow
def test_two_workers_detect_divergence_as_one_worker_does(extended):
    def with_ray(folder, *overrides):
        return train(folder, "config.yaml", *overrides)

    alone = extended(WRECKING)
    pair = extended(WRECKING, "cluster.workers=2", trains=with_ray)
    # From then on, the wreck amplifies the difference in their rounding.
    for failed in (alone, pair):
        assert failed.code == 1
        assert "the loss blew up at step 42," in failed.stderr


def write_rows(folder, table, **changes):
    """Write a config that takes the rows in their order, and their prices as they are."""
    pq.write_table(table, folder / "rows.parquet")
    data = {"valid": [], "shuffle": False, "dense_transform": "none"}
    tree = click_tree(folder / "rows.parquet", data=data, **SETTINGS)
    write_config(folder, merged(tree, changes))


def ordinary_rows(steps, **columns):
    table = clicks(BATCH * steps)
    columns = {"price": np.random.default_rng(0).random(len(table))} | columns
    for name, values in columns.items():
        table = table.set_column(table.column_names.index(name), name, pa.array(values))
    return table


def prices_with_bad_batches(steps, bad_steps, price=1e3):
    prices = np.random.default_rng(0).random((steps, BATCH))
    prices[[step - 1 for step in bad_steps]] = price
    return prices.ravel()


def test_an_optimizer_state_that_overflows_under_finite_logits_is_not_saved(tmp_path):
    weights = np.ones((60, BATCH))
    weights[45] = 1e30
    rows = ordinary_rows(60, importance=weights.ravel())
    write_rows(tmp_path, rows, data={"sample_weight": "importance"})
    failed = train_here(tmp_path)
    assert failed.code == 1
    assert "has values that are not finite" in failed.stderr
    *_, newest = committed(failed.folder / "checkpoints")
    assert newest.name.endswith("040")
    assert all(tensor.isfinite().all() for tensor in read_dense(newest).values())


@pytest.mark.parametrize(
    "bad_steps", [[1, 2, 3, 4, 5], [40], [260], range(5, 261, 5)], ids=lambda steps: str(steps)
)
def test_batches_of_bad_rows_neither_end_the_run_nor_cost_a_checkpoint(tmp_path, bad_steps):
    rows = ordinary_rows(260, price=prices_with_bad_batches(260, bad_steps))
    write_rows(tmp_path, rows, train={"log_every_steps": 1})
    done = train_here(tmp_path)
    assert done.summary()["steps"] == 260
    assert max(line.get("loss", 0) for line in done.metrics()) > 100
    saved = [line["checkpoint/step"] for line in done.metrics() if "checkpoint/step" in line]
    assert saved == [*range(20, 261, 20)]


def test_the_save_after_one_skipped_for_a_spike_has_every_row(tmp_path):
    rows = ordinary_rows(80, price=prices_with_bad_batches(80, range(55, 61)))
    write_rows(tmp_path, rows, tables={"user": {"rows": 5000}})
    done = train_here(tmp_path)
    assert "Step 60 is not saved" in done.stdout
    train_here(tmp_path, "run.dir=whole", "checkpoint.every_steps=null").output()
    scores = (
        train_here(
            tmp_path, f"run.dir={name}", f"data.test={copy_of(tmp_path / 'rows.parquet')}"
        ).output()
        for name in ("run", "whole")
    )
    first, second = (re.search("test at step 80.*", text)[0] for text in scores)
    assert first == second


def test_a_signal_in_a_spike_saves_nothing_and_the_resumed_run_gets_past_it(tmp_path):
    def stop(step):
        if step == 40:  # a pause, by which the last four batches are good again
            signal.raise_signal(signal.SIGTERM)

    rows = ordinary_rows(60, price=prices_with_bad_batches(60, range(21, 37), 1e4))
    write_rows(tmp_path, rows, train={"log_every_steps": 1})
    stopped = train_here(tmp_path, after_report=stop)
    assert (stopped.code, "resumes from step 20" in stopped.stdout) == (143, True)
    assert train_here(tmp_path).summary()["steps"] == 60


ROWS = BATCH * 260
UNUSUAL = {
    "rare labels": ({"label": np.arange(ROWS) % 2000 == 7}, {}),
    "no positive": ({"label": np.zeros(ROWS, bool)}, {}),
    "sorted by label": ({"label": np.arange(ROWS) >= ROWS // 2}, {}),
    "big weights": ({"importance": np.full(ROWS, 1e9)}, {"sample_weight": "importance"}),
    "several labels": ({"liked": np.zeros(ROWS, bool)}, {"label": ["label", "liked"]}),
}


@pytest.mark.parametrize("case", UNUSUAL)
def test_unusual_labels_and_weights_are_not_taken_for_divergence(tmp_path, case):
    columns, data = UNUSUAL[case]
    write_rows(tmp_path, ordinary_rows(260, **columns), data=data)
    assert train_here(tmp_path).summary()["steps"] == 260


@pytest.mark.slow
def test_a_warm_start_on_opposite_labels_is_not_taken_for_divergence(tmp_path):
    flags = clicks(ROWS)["flag"].to_numpy()
    write_rows(tmp_path, ordinary_rows(260, label=flags), optimizer={"dense": {"lr": 0.02}})
    train_here(tmp_path, "run.dir=before").output()
    pq.write_table(ordinary_rows(260, label=1 - flags), tmp_path / "rows.parquet")
    done = train_here(tmp_path, "run.init_from=before", "train.log_every_steps=1")
    losses = [line["loss"] for line in done.metrics() if "loss" in line]
    assert done.summary()["steps"] == 260
    assert losses[0] > 20 and losses[-1] < 0.1
