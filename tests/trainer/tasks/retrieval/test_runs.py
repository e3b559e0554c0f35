"""Retrieval's metrics in real runs: against brute force, and in all that shows or stores them."""

import shutil
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.command import shardline, write_config
from tests.support.retrieval import (
    ITEMS,
    item_columns,
    retrieval_config,
    retrieval_tree,
    write_sessions,
)
from tests.support.runs import catalog_of, run
from tests.support.without_ray import train_here
from tests.trainer.tasks.retrieval.oracle import full_list, metrics_of
from trainer.checkpoint.whole_tensors import read_dense, read_table
from trainer.core.hashing import text_keys

MARKOV = "tests.support.own_towers:Markov"


def key_of(name):
    return int(text_keys(pa.array([name]))[0])


@pytest.mark.parametrize("workers", [1, 3])
def test_metrics_equal_brute_force_on_the_files_and_the_saved_weights(ranks, tmp_path, workers):
    write_sessions(tmp_path)
    catalogue = item_columns(range(3, ITEMS + 9))
    pq.write_table(pa.table(catalogue), tmp_path / "items.parquet")
    config = retrieval_config(
        tmp_path,
        MARKOV,
        data={"group": "user", "sample_weight": "importance"},
        tasks={"item": {"history": "history", "top": [2, 10]}},
        # Rare items share the unknown row, and so tie.
        tables={"item": {"min_count": 6, "sharding": "row_wise"}},
    )
    outcome = run(ranks, workers, config, 4, scored=True)
    found = outcome.valid.metrics(["item"])

    table, dense = read_table(outcome.checkpoint, "item"), read_dense(outcome.checkpoint)
    row_of = {key: row for row, key in enumerate(table["ids"].tolist(), 1)}
    names = sorted(catalogue["item"], key=key_of)
    assert sum(key_of(name) not in row_of for name in names) > 2

    def vector(name):
        return table["weights"][row_of.get(key_of(name), 0)].double()

    def by_model(history):
        query = dense["model/step.bias"].double()
        if history:
            query = query + dense["model/step.weight"].double() @ vector(history[-1])
        return [float(query @ vector(name)) for name in names]

    trained = pq.read_table(tmp_path / "train.parquet").to_pylist()
    counts = Counter(name for row in trained for name in [*row["history"][-5:], row["item"]])
    rows = pq.read_table(tmp_path / "valid.parquet").to_pydict()

    def expected(scores_of):
        lists = []
        for history in rows["history"]:
            seen = {n for n, name in enumerate(names) if name in history}
            lists.append([names[n] for n in full_list(scores_of(history), seen)])
        arguments = rows["item"], [2, 10], len(names), rows["importance"], rows["user"]
        return pytest.approx(metrics_of(lists, *arguments))

    assert found.pop("popularity") == expected(lambda _: [counts[name] for name in names])
    assert found.pop("rows") == 90
    assert found.pop("target_unknown_share") > found.pop("target_seen_share") == 0
    assert found == expected(by_model)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    """A run that stops early. A tenth of its test rows have their item in their history."""
    folder = write_sessions(tmp_path_factory.mktemp("retrieves"), rows=60)
    rows = pq.read_table(folder / "test.parquet").to_pylist()
    for row in rows[:9]:
        row["history"].append(row["item"])
    pq.write_table(pa.Table.from_pylist(rows), folder / "test.parquet")
    changes = {
        "tasks": {"item": {"top": [3, 10]}},
        "train": {"epochs": 40, "early_stopping": {"patience": 1}},
    }
    write_config(folder, retrieval_tree(folder, "two_tower", **changes))
    return train_here(folder)


def test_summary_log_and_terminal_have_the_metrics_beside_popularitys(finished):
    summary, lines = finished.summary(), finished.metrics()
    validations = {line["step"]: line["valid/ndcg@10"] for line in lines if "valid/rows" in line}
    assert summary["steps"] > summary["best_step"] == max(validations, key=validations.get)
    assert summary["valid"]["ndcg@10"] == max(validations.values())

    test = summary["test"]
    (logged,) = (line for line in lines if "test/rows" in line)
    assert logged["test/mrr"] == test["mrr"]
    assert logged["test/popularity/hr@3"] == test["popularity"]["hr@3"]
    assert test["recall@10"] == test["hr@10"]
    assert not any("calibration" in key or "train/" in key for line in lines for key in line)

    shown = finished.output()
    assert f"test at step {summary['best_step']}:  HR@3 {test['hr@3']:.4f}  NDCG@3" in shown
    assert f"popularity:  HR@3 {test['popularity']['hr@3']:.4f}" in shown
    assert "In 10.0% of the test rows, the item is among those already seen" in shown
    assert "of the valid rows" not in shown


def test_report_judges_the_model_by_popularity_and_has_no_calibration(finished, tmp_path):
    test = finished.summary()["test"]
    own, popular = test["ndcg@10"], test["popularity"]["ndcg@10"]
    shown = shardline("report", finished.folder, "--output", tmp_path / "one.html").output()
    outcome = "beats" if own > popular else "does not beat"
    assert f"{outcome} popularity: its test NDCG@10 is {own:.4f}, against {popular:.4f}" in shown
    assert "`seen: none`" in shown
    page = (tmp_path / "one.html").read_text()
    assert f"<td>{test['mrr']:.4f}</td><td>{test['popularity']['mrr']:.4f}</td>" in page
    assert not any(word in page for word in ("Calibration", "AUC", "of popularity"))

    other = shutil.copytree(finished.folder, tmp_path / "other")
    arguments = "report", finished.folder, other, "--overwrite", "--output", tmp_path / "two.html"
    shown = shardline(*arguments).output()
    assert "Test NDCG@10, popularity" in shown
    assert "comparable" not in shown
    log = other / "metrics.jsonl"
    log.write_text(log.read_text().replace(f'ndcg@10": {popular}', 'ndcg@10": 0.9'))
    assert "Popularity's test metrics differ" in shardline(*arguments).output()


@pytest.mark.slow
def test_finished_run_takes_other_cutoffs_and_refuses_other_items(finished, tmp_path):
    folder = finished.folder.parent
    copy = shutil.copytree(finished.folder, tmp_path / "run")
    pq.write_table(pa.table(item_columns(range(ITEMS + 3))), tmp_path / "more.parquet")
    more = f"tasks.item.items={tmp_path / 'more.parquet'}"
    assert "already finished" in train_here(folder, f"run.dir={copy}").output()
    assert "gained 1 and lost 0" in train_here(folder, f"run.dir={copy}", more).refusal()
    longer = "train.early_stopping.patience=5"
    assert "gained 1 and lost 0" in train_here(folder, f"run.dir={copy}", more, longer).refusal()

    again = train_here(tmp_path, "tasks.item.top=[5, 10]", config=folder / "config.yaml").summary()
    assert again["test"]["ndcg@10"] == finished.summary()["test"]["ndcg@10"]
    assert "hr@5" in again["test"]


@pytest.mark.slow
def test_resume_falls_back_from_an_altered_catalogue(finished, tmp_path):
    checkpoints = shutil.copytree(finished.folder, tmp_path / "run") / "checkpoints"
    *_, fallback, newest = catalog_of(checkpoints).intact
    file = checkpoints / newest.catalogue.file
    file.write_bytes(file.read_bytes()[::-1])
    (tmp_path / "run/summary.json").unlink()
    resumed = train_here(tmp_path, config=finished.folder.parent / "config.yaml")
    assert "catalogue.parquet does not match its checksum" in resumed.output()
    assert resumed.summary()["resumed_from"] == fallback.step
    assert resumed.summary()["test"] == finished.summary()["test"]
