"""How each kind of label is configured, and read from files as users save them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from launch.config.loader import load_config
from tests.support.runs import ALONE
from tests.support.samples import found, load_splits
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.data.discovery import label_fitting
from trainer.data.transforms.parsing.labels import as_two_classes

NAN = float("nan")
CLASSES = {"kind": "multiclass", "missing": "skip"}
NUMBERS = {"kind": "regression", "missing": "skip"}


def config_of(path, task, **data):
    return Config.model_validate(
        {
            "data": {"train": str(path), "label": "y", "shuffle": False} | data,
            "tasks": {"y": task},
            "tables": {"id": {"rows": 10, "dim": 4}},
            "features": {"id": {"table": "id"}},
        }
    )


def saved(folder, values, name="rows"):
    """A list of texts becomes CSV with a blank line, and any other column Parquet."""
    if isinstance(values, list):
        lines = [f"{n};{value}" for n, value in enumerate(values)]
        (folder / f"{name}.csv").write_text("\n".join(["id;y", *lines, ";", ""]))
        return folder / f"{name}.csv"
    pq.write_table(pa.table({"id": range(len(values)), "y": values}), folder / f"{name}.parquet")
    return folder / f"{name}.parquet"


def read(config):
    splits = load_splits(config)
    batch = next(splits.loader("train", ALONE).batches())
    return splits.spec.tasks["y"], batch.labels[: batch.real, 0].numpy()


@pytest.mark.parametrize(
    ("values", "classes", "indices"),
    [
        (pa.array([10, 2, None, -1]), ["-1", "2", "10"], [2, 1, NAN, 0]),
        (pa.array([10.0, 2.0, NAN, -1.0]), ["-1", "2", "10"], [2, 1, NAN, 0]),
        (["10.0", " 2", "NA", "-1"], ["-1", "2", "10"], [2, 1, NAN, 0]),
        (["wow", "none", "", "NA"], ["NA", "none", "wow"], [2, 1, NAN, 0]),
        (pa.array(["b", None, "a"]).dictionary_encode(), ["a", "b"], [1, NAN, 0]),
        (pa.array([True, False]), ["false", "true"], [1, 0]),
        (["caf\u00e9", "bar", "cafe\u0301"], ["bar", "caf\u00e9"], [1, 0, 1]),
        (["True", "FALSE"], ["false", "true"], [1, 0]),
    ],
)
def test_classes_are_the_same_however_they_are_stored(tmp_path, values, classes, indices):
    task, labels = read(config_of(saved(tmp_path, values), CLASSES))
    assert task.classes == classes
    np.testing.assert_array_equal(labels, indices)


@pytest.mark.parametrize(
    ("task", "values", "expected"),
    [
        (NUMBERS, ["1.234,5", "NA", "-2"], [1234.5, NAN, -2]),
        (NUMBERS, pa.array([1, None, 0, 0]), [1, NAN, 0, 0]),
        (NUMBERS, pa.array([1, -1]), [1, -1]),
        ({"missing": "skip"}, pa.array([1, None, -1]), [1, NAN, 0]),
        ({"missing": "skip"}, ["yes", "", "no"], [1, NAN, 0]),
        ({"soft": True}, ["0,25", "1", "false"], [0.25, 1, 0]),
        (CLASSES | {"classes": ["z", 7, "a"]}, ["a", "7", "none"], [2, 1, NAN]),
    ],
)
def test_labels_become_numbers_with_nan_for_a_missing_one(tmp_path, task, values, expected):
    _, labels = read(config_of(saved(tmp_path, values), task, decimal="comma"))
    np.testing.assert_array_equal(labels, expected)


@pytest.mark.parametrize(
    ("task", "values", "message"),
    [
        ({}, pa.array([0, 0.5]), "row 2.*0.5 is not a label.*another kind under tasks"),
        ({}, pa.array([0, None]), "row 2.*`missing: skip`"),
        ({"soft": True}, pa.array([0.5, 1.5]), "row 2.*from 0 to 1"),
        ({"kind": "regression"}, ["1", "", "2"], "row 2.*`missing: skip`"),
        (NUMBERS, pa.array([1, float("inf")]), "row 2.*a finite number"),
        (NUMBERS, ["1", "3 min"], "row 2.*'3 min' is not a label"),
        (NUMBERS, pa.array([3, 3]), "3 in all training rows"),
        (NUMBERS | {"loss": "poisson"}, pa.array([1, -2]), "row 2.*from 0 up"),
        (CLASSES, ["like", "wow", "LIKE"], "'LIKE' and 'like' seem to be one class"),
        (CLASSES, ["a", "a", ""], "have only a"),
        (CLASSES, pa.array(range(1001)), "over 1,000 classes"),
        (CLASSES, pa.array([[1], [2]]), "is not a label"),
        (CLASSES | {"classes": ["like", "wow"]}, ["wow", "Like"], "row 2.*Did you mean 'like'"),
    ],
)
def test_a_label_that_does_not_fit_its_task_is_refused(tmp_path, task, values, message):
    with pytest.raises(UserError, match=message):
        found(config_of(saved(tmp_path, values), task))


def test_a_class_that_only_validation_has_is_refused_at_the_start(tmp_path):
    valid = saved(tmp_path, pa.array(["a", "c"]), "valid")
    with pytest.raises(UserError, match=r"valid\.parquet, row 2.*list all classes"):
        found(config_of(saved(tmp_path, ["a", "b"]), CLASSES, valid=str(valid)))


def test_the_scale_of_sorted_files_is_measured_on_a_bounded_sample_of_all(tmp_path, monkeypatch):
    monkeypatch.setattr(label_fitting, "SAMPLE_VALUES", 2000)
    values = np.arange(30_000)
    for n, part in enumerate(np.split(values, [3000, 5000])):
        saved(tmp_path, pa.array(part), f"part{n}")
    task = found(config_of(tmp_path, NUMBERS)).spec.tasks["y"]
    assert task.center != values.mean()
    assert (task.center, task.scale) == pytest.approx((values.mean(), values.std()), rel=0.05)


@pytest.mark.parametrize("labels", [[0, 0, 0, 7.5], [1, 5, 5, 5], [NAN, 2, 3, 3]])
def test_the_tests_of_order_get_two_classes_of_any_label(labels):
    assert set(as_two_classes(np.float32(labels))) == {0, 1}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["tasks.lable.soft=true"], "'lable' is not in data.label. Did you mean 'label'"),
        (["tasks.label.loss=huber"], "tasks.label: loss is for the kind regression"),
        (["tasks.label={kind: regression, delta: 2}"], "delta is for the loss huber"),
        (["tasks.label={kind: multiclass, classes: [1, 1.0]}"], "each once"),
        (["tasks.label.weight=2"], "data.label_weights"),
        (["tasks.label.kind=regression", "checkpoint.best=auc"], "Choose from 'rmse', 'mae'"),
        (["checkpoint.best=liked/auc"], "'liked' is not a label"),
        (["checkpoint.best=ndcg@5"], "Set data.group"),
    ],
)
def test_a_mistake_in_a_task_names_its_key(overrides, message):
    with pytest.raises(UserError, match=message):
        load_config("movietweetings", overrides)
