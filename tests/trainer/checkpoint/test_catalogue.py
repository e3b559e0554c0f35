"""The catalogue in a retrieval run's checkpoints, and what such a run may resume or start with."""

import shutil

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from tests.support.retrieval import ITEMS, item_columns, retrieval_config, write_sessions
from tests.support.runs import ALONE, catalog_of, committed, plan_for, saves_of, start_at
from tests.support.samples import click_config, load_splits, merged
from tests.trainer.checkpoint.test_compatibility import verdict
from trainer.checkpoint import compatibility
from trainer.checkpoint.coordinator import format_of
from trainer.checkpoint.manifest import Progress
from trainer.checkpoint.reader import CheckpointReader
from trainer.checkpoint.warm_start.report import describe_warm_start
from trainer.checkpoint.whole_tensors import read_table
from trainer.config import Config
from trainer.core.errors import UserError
from trainer.io.folder import Folder
from trainer.training.trainer import Trainer

# Few of these many users come in one step, so most saves are deltas.
DELTAS = {"tables": {"user": {"dim": 512}}, "train": {"batch_size": 5}}


def saved_at(root, config, *steps, start=None):
    """Train and save alone. Return each manifest."""
    trainer = Trainer(config, plan_for(config, 1), load_splits(config), ALONE, start=start)
    saves = saves_of(catalog_of(root), config, start)
    manifests = []
    for step in steps:
        list(trainer.train(step))
        order = saves.begin(Progress(step=step), [trainer.save_sizes()])
        manifests.append(saves.commit([trainer.snapshot(order).written()]))
    return manifests


def catalogues_in(root):
    return sorted(name for name in Folder(root).sizes() if name.endswith("catalogue.parquet"))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_sessions(tmp_path_factory.mktemp("sessions"))


@pytest.fixture(scope="module")
def saved(data):
    """Two full saves, and a delta."""
    saved_at(data / "saved", retrieval_config(data, "two_tower", **DELTAS), 9, 10, 11)
    return data / "saved/step-000000000011"


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved.parent, tmp_path / "copy") / saved.name


def test_deltas_share_their_full_saves_catalogue_and_unneeded_ones_are_pruned(data, copy):
    fallback, full, delta = (x.catalogue.file for x in catalog_of(copy.parent).intact)
    assert fallback != full == delta
    config = retrieval_config(data, "two_tower", **DELTAS, checkpoint={"keep": 1, "max_deltas": 2})
    resumed, renewed = saved_at(copy.parent, config, 12, 60, start=start_at(copy))
    assert resumed.catalogue.file == full
    assert catalogues_in(copy.parent) == [renewed.catalogue.file] != [full]


@pytest.mark.slow
def test_reader_gives_the_catalogue_back_also_from_s3(data, store):
    config = retrieval_config(data)
    root = (store[0] / "checkpoints").location
    saved_at(root, config, 1)
    assert CheckpointReader.open(root).catalogue() == load_splits(config).catalogue


def test_altered_or_missing_catalogue_is_damage_that_the_fallback_survives(copy):
    file = copy.parent / start_at(copy).manifest.catalogue.file
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(UserError, match=r"catalogue.parquet does not match.*step-000000000009"):
        CheckpointReader.open(str(copy)).catalogue()
    file.unlink()
    assert [x.step for x in catalog_of(copy.parent, warn=lambda _: None).intact] == [9]


@pytest.mark.parametrize(
    ("changes", "key", "expected"),
    [
        ({"top": [10, 20]}, "top", "free"),
        ({"items": "elsewhere.parquet"}, "items", "free"),
        ({"seen": "history"}, "seen", "free"),
        ({"item_features": ["price", "genres"]}, "item_features", "free"),
        ({"negatives": 3}, "negatives", "noted"),
        ({"in_batch": False}, "in_batch", "noted"),
        ({"logq": False}, "logq", "noted"),
        ({"seen": "none"}, "seen", "refused"),
        ({"temperature": 0.1}, "temperature", "refused"),
        ({"item_features": ["price"]}, "item_features", "refused"),
    ],
)
def test_each_key_of_the_task_is_refused_noted_or_free(data, saved, changes, key, expected):
    config = retrieval_config(data, "two_tower", **DELTAS, tasks={"item": changes})
    assert verdict(config, start_at(saved), f"tasks.item.{key}") == expected


@pytest.mark.parametrize(
    ("changes", "key", "expected"),
    [
        ({"features": {"history": {"times": "when"}}}, "features.history.times", "refused"),
        ({"data": {"group": "user"}}, "data.group", "free"),
        ({"data": {"group": "user"}, "checkpoint": {"best": "recall@10"}}, "data.group", "refused"),
    ],
)
def test_new_times_are_refused_and_new_groups_only_for_recall(data, saved, changes, key, expected):
    config = retrieval_config(data, "two_tower", **merged(DELTAS, changes))
    assert verdict(config, start_at(saved), key) == expected


@pytest.mark.parametrize(
    ("items", "words"),
    [
        (item_columns(range(ITEMS + 2)[::-1]), None),
        (item_columns(range(1, ITEMS + 5)), "the catalogue has gained 3 and lost 1 "),
        (item_columns(range(ITEMS + 2)) | {"price": [1.0] * (ITEMS + 2)}, "the items' features"),
    ],
)
def test_resume_refuses_other_items_but_not_another_file(data, saved, tmp_path, items, words):
    pq.write_table(pa.table(items), tmp_path / "new.parquet")
    task = {"item": {"items": str(tmp_path / "new.parquet")}}
    config = retrieval_config(data, "two_tower", **DELTAS, tasks=task)
    arguments = config, load_splits(config).catalogue, start_at(saved)
    if words:
        with pytest.raises(UserError, match=f"tasks.item.items: {words}"):
            compatibility.check_catalogue(*arguments)
    else:
        compatibility.check_catalogue(*arguments)


def test_warm_starts_keep_the_tables_through_ranking_and_a_new_catalogue(data, saved, tmp_path):
    rating = {"item": None, "importance": {"kind": "regression", "center": 1, "scale": 1}}
    configs = {
        "ranks": retrieval_config(
            data, "dcn_v2", **DELTAS, data={"label": "importance"}, tasks=rating
        ),
        "back": retrieval_config(data, **DELTAS, tasks={"item": {"items": []}}),
    }
    start = saved
    for name, config in configs.items():
        point = start_at(start, resumes=False)
        lines = describe_warm_start(config, point)
        assert lines[0].startswith("  Tables: kept item, user")
        (manifest,) = saved_at(tmp_path / name, config, 0, start=point)
        assert bool(manifest.catalogue) == (name == "back")
        start = tmp_path / name / "step-000000000000"
        torch.testing.assert_close(read_table(start, "item"), read_table(saved, "item"))
    assert len(CheckpointReader.open(str(start)).catalogue()) == ITEMS


def test_warm_start_with_other_items_keeps_every_layer_and_notes_a_new_temperature(data, saved):
    task = {"item": {"items": [], "temperature": 0.1}}
    config = retrieval_config(data, "two_tower", **DELTAS, tasks=task)
    *parts, note = describe_warm_start(config, start_at(saved, resumes=False))
    assert parts[-1].startswith("  Layers: kept")
    assert not any(word in line for line in parts for word in ("fresh", "dropped", "extended"))
    assert "tasks.item.temperature was unset" in note


def test_sequence_model_scores_as_before_with_its_first_context_times_and_actions(data, tmp_path):
    config = retrieval_config(data, "hstu")
    tree = config.model_dump(exclude={"features": {"user", "rating"}, "tables": {"user", "rating"}})
    history = {"times": None, "actions": None}
    bare = Config.model_validate(
        merged(tree, {"data": {"dense": []}, "features": {"history": history}})
    )
    saved_at(tmp_path, bare, 1)
    start = start_at(committed(tmp_path)[0], resumes=False)
    trainers = (
        Trainer(x, plan_for(x, 1), load_splits(x), ALONE, start=start) for x in (bare, config)
    )
    before, after = (trainer.evaluate("valid").metrics(["item"]) for trainer in trainers)
    assert after["mrr"] == pytest.approx(before["mrr"])


def test_only_times_and_actions_that_are_set_are_stored_and_need_format_2():
    def config(**more):
        history = {"table": "item", "pooling": "sequence", "max_length": 4} | more
        return click_config("x", features={"history": history})

    assert format_of(config()) == 1
    assert not {"times", "actions"} & config().model_dump()["features"]["history"].keys()
    assert format_of(config(times="when")) == 2
    assert config(times="when").model_dump()["features"]["history"]["times"] == "when"
