"""What a run publishes and a server follows, against fresh exports of its checkpoints."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.support.publishing import flip_a_bit, fresh_export, live, scores
from tests.support.runs import start_at
from tests.support.samples import (
    SEQUENCE,
    click_config,
    clicks,
    keyed,
    merged,
    tiered,
    write_clicks,
)
from trainer.checkpoint.whole_tensors import read_manifest, read_table
from trainer.core.errors import UserError
from trainer.publishing import coordinator, subscriber
from trainer.publishing.coordinator import PublishError, publishing
from trainer.publishing.index import Delta
from trainer.publishing.subscriber import ModelSource

ROWS = clicks(300, seed=0, spread=5)
CUTS = ("column_wise", "row_wise", "data_parallel", "table_wise")
FP16 = {"tables": {"item": {"precision": "fp16"}}, "features": SEQUENCE}
ADAGRAD = {"sparse": {"name": "adagrad", "lr": 0.3}}
CASES = {
    "sharded": (2, merged(tiered("device", sharding=CUTS), FP16)),
    "tiers": (1, tiered("host", "disk", optimizer=ADAGRAD)),
    "disk": (1, tiered("disk")),
    "keyed": (2, keyed("device", sharding=("row_wise", "table_wise"))),
    "keyed tiers": (1, keyed("disk", "host")),
}


def config_in(folder, changes=None, **publish):
    write_clicks(folder / "clicks.parquet", 300, spread=5)
    places = {"run": {"dir": str(folder / "run")}, "publish": {"dir": str(folder / "model")}}
    changes = merged(merged(changes or tiered("device"), places), {"publish": publish})
    return click_config(folder / "clicks.parquet", **changes)


def served(source):
    source.refresh()
    return scores(source.current.export, ROWS)


def folders(config):
    found = (path.name for path in Path(config.publish.dir).iterdir() if path.is_dir())
    return sorted(name.replace("-" + "0" * 10, " ") for name in found)


@pytest.fixture(autouse=True)
def prompt_retries(monkeypatch):
    monkeypatch.setattr(subscriber, "RETRY_SECONDS", 0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("case", CASES)
def test_after_any_deltas_the_scores_are_a_fresh_exports(request, tmp_path, case, device):
    ranks = request.getfixturevalue({"cpu": "ranks", "cuda": "gpu_ranks"}[device])
    workers, changes = CASES[case]
    config = config_in(tmp_path, changes)
    source = ModelSource(config.publish.dir)
    seen = []
    with live(ranks, workers, config) as run:
        for number in range(1, 9):
            # Saves of each kind come between the versions, and must take no row from them.
            run.train(2).save()
            run.train(3).publish()
            seen.append(served(source))
            assert (source.current.number, source.problem) == (number, None)
        last = run.train(1).publish()
        checkpoint = run.save()
        held = run.tables()

    assert folders(config) == [*(f"delta {n:02}" for n in range(2, 10)), "full 01"]
    expected = scores(fresh_export(checkpoint), ROWS)
    assert not np.allclose(seen[-1], expected, atol=1e-4)
    np.testing.assert_array_equal(served(source), expected)
    np.testing.assert_array_equal(served(ModelSource(config.publish.dir)), expected)
    assert source.current.export.step == last.entry.step

    # Nor has a version taken a row from the checkpoints.
    for shard, tensors in held:
        if not config.tables[shard.table].is_keyed:
            saved = read_table(checkpoint, shard.table)["weights"]
            part = saved[shard.rows.start : shard.rows.stop, shard.columns.start :]
            assert part[:, : len(shard.columns)].equal(tensors["weights"])
    if "keyed" in case:
        assert read_manifest(checkpoint).tables["item"].horizon[0] > 5  # the export's ids are gone


def test_a_delta_has_only_the_weights_of_the_rows_that_changed(ranks, tmp_path):
    config = config_in(tmp_path, tiered("device", optimizer=ADAGRAD, data={"shuffle": False}))
    with live(ranks, 1, config) as run:
        run.train(20).publish()
        run.train(1).publish()
    root = Path(config.publish.dir)
    delta = Delta.model_validate_json((root / "delta-000000000002/delta.json").read_text())
    (chunk,) = (chunk for chunk in delta.chunks if chunk.table == "tag")
    tags = {tag for bag in ROWS["tags"].to_pylist()[140:147] for tag in bag}
    assert chunk.rows == len(tags)
    assert b"sum" not in (root / chunk.file).read_bytes()[:256]
    assert b"optimizer" not in (root / delta.dense.file).read_bytes()


def test_new_full_exports_let_old_files_go_and_a_server_that_slept_catches_up(ranks, tmp_path):
    config = config_in(tmp_path, max_deltas=2)
    awake, asleep = ModelSource(config.publish.dir), ModelSource(config.publish.dir)
    with live(ranks, 1, config) as run:
        run.train(1).publish()
        asleep.refresh()
        for _ in range(7):
            run.train(1).publish()
            awake.refresh()
        expected = scores(fresh_export(run.save()), ROWS)

    assert folders(config) == [*(f"delta {n:02}" for n in range(5, 9)), "full 05", "full 07"]
    for source in awake, asleep:
        np.testing.assert_array_equal(served(source), expected)
        assert (source.current.number, source.problem) == (8, None)


@pytest.fixture(scope="module")
def history(ranks, tmp_path_factory):
    """A copy of the folder after each of five versions, of which 1 and 4 have full exports."""
    folder = tmp_path_factory.mktemp("history")
    config = config_in(folder, max_deltas=3)
    source = ModelSource(config.publish.dir)
    versions = {}
    with live(ranks, 1, config) as run:
        for number in range(1, 6):
            run.train(2).publish()
            copy = shutil.copytree(config.publish.dir, folder / str(number))
            versions[number] = copy, served(source)
    return versions


class Replay:
    """Brings a folder to each of those versions, and leaves files that are there as they are."""

    def __init__(self, history, folder):
        self.history, self.folder = history, folder
        self.source = ModelSource(str(folder))

    def to(self, number):
        copy, _ = self.history[number]
        for path in copy.iterdir():
            if path.is_file():
                self.folder.mkdir(exist_ok=True)
                shutil.copy(path, self.folder)
            elif not (self.folder / path.name).exists():
                shutil.copytree(path, self.folder / path.name)

    def serves(self, number):
        np.testing.assert_array_equal(served(self.source), self.history[number][1])
        assert self.source.current.number == number
        return self.source.problem


@pytest.fixture
def replay(history, tmp_path):
    return Replay(history, tmp_path / "model")


def truncate(path):
    path.write_bytes(path.read_bytes()[:-9])


@pytest.mark.parametrize("harm", [flip_a_bit, truncate, Path.unlink])
@pytest.mark.parametrize("name", ["*rows0.safetensors", "*dense.safetensors", "delta.json"])
def test_a_damaged_delta_leaves_the_last_good_version_until_the_next_export(replay, harm, name):
    replay.source.refresh()
    assert (replay.source.current, replay.source.problem) == (None, None)
    replay.to(3)
    (file,) = (replay.folder / "delta-000000000003").glob(name)
    harm(file)
    assert str(file) in replay.serves(2)
    assert replay.source.newest == 3
    replay.to(5)
    replay.source.refresh()
    assert replay.serves(5) is None


def test_a_delta_that_is_put_back_is_applied(replay):
    replay.to(3)
    shutil.rmtree(replay.folder / "delta-000000000002")
    assert "is missing" in replay.serves(1)
    replay.to(3)
    assert replay.serves(3) is None


@pytest.mark.parametrize("harm", [flip_a_bit, truncate, Path.unlink])
def test_a_damaged_export_is_passed_over_for_the_one_before_and_its_deltas(replay, harm):
    replay.to(5)
    harm(file := replay.folder / "full-000000000004/tables/user-00000.safetensors")
    assert str(file) in replay.serves(5)


@pytest.mark.parametrize("harm", [truncate, Path.unlink])
def test_a_damaged_index_leaves_the_last_good_version(replay, harm):
    replay.to(2)
    replay.serves(2)
    harm(replay.folder / "versions.json")
    assert "versions.json" in replay.serves(2)
    replay.to(3)
    assert replay.serves(3) is None


def test_a_large_export_is_served_while_it_is_verified_but_only_by_a_new_server(
    replay, monkeypatch
):
    monkeypatch.setattr(subscriber, "VERIFY_SECONDS", 0)  # one file in each refresh
    replay.to(1)
    assert replay.serves(1) is None
    replay.to(5)
    shutil.rmtree(replay.folder / "delta-000000000002")
    replay.serves(1)
    for _ in json.loads((replay.folder / "full-000000000004/files.json").read_text())["files"]:
        replay.source.refresh()
    assert replay.serves(5) is None


def test_a_server_finishes_verifying_an_export_though_a_later_one_comes(
    ranks, tmp_path, monkeypatch
):
    monkeypatch.setattr(subscriber, "VERIFY_SECONDS", 0)
    config = config_in(tmp_path, max_deltas=0)
    source = ModelSource(config.publish.dir)
    with live(ranks, 1, config) as run:
        run.train(1).publish()
        source.refresh()
        listing = Path(config.publish.dir, "full-000000000001/files.json")
        files = len(json.loads(listing.read_text())["files"])
        for _ in range(2):
            run.train(1).publish()
            for _ in range(files - 1):
                source.refresh()
        assert (source.current.number, source.problem) == (2, None)
        for _ in range(2):
            run.train(1).publish()
    source.refresh()
    assert source.problem == "Version 3 was replaced before it was verified."


def test_a_server_leaves_an_export_that_turns_out_damaged_as_it_serves(replay, monkeypatch):
    monkeypatch.setattr(subscriber, "VERIFY_SECONDS", 0)
    monkeypatch.setattr("trainer.serving.files.VERIFIED_BYTES", 0)  # as if its tables were large
    replay.to(5)
    file = replay.folder / "full-000000000004/tables/user-00000.safetensors"
    header = 8 + int.from_bytes(file.read_bytes()[:8], "little")
    file.write_bytes(file.read_bytes()[:header].ljust(file.stat().st_size, b"\0"))
    assert not np.array_equal(served(replay.source), replay.history[5][1])
    for _ in replay.folder.glob("full-*/**/*"):
        replay.source.refresh()
    assert str(file) in replay.serves(5)


def test_deltas_do_not_pile_up_while_every_export_fails(ranks, tmp_path):
    config = config_in(tmp_path)
    with live(ranks, 1, config) as run:
        run.train(1).publish()
        run.versions.start_over()
        for _ in range(3):
            exporting = run.versions.begin(run.step).entry
            run.train(1).publish()
            run.versions.abandon(exporting, "full")
    assert folders(config) == ["delta 07", "full 01"]


def test_servers_follow_a_trainer_that_goes_back_to_an_older_checkpoint(ranks, tmp_path):
    config = config_in(tmp_path, keyed("device"))
    source = ModelSource(config.publish.dir)
    with live(ranks, 1, config) as run:
        older = run.train(5).save()
        run.publish()
        run.train(20).publish()
        source.refresh()
    with live(ranks, 2, config, start_at(older)) as run:
        run.train(1).publish()
        source.refresh()
        assert (source.current.number, source.current.export.step) == (3, 6)
        run.train(1).publish()
        expected = scores(fresh_export(run.save()), ROWS)
    np.testing.assert_array_equal(served(source), expected)


def test_after_a_lost_or_failed_delta_the_next_version_is_a_full_export(ranks, tmp_path):
    config = config_in(tmp_path)
    root = Path(config.publish.dir)
    source = ModelSource(config.publish.dir)
    with live(ranks, 1, config) as run:
        run.train(1).publish()
        (root / "delta-000000000002").write_text("in the way")
        with pytest.raises(PublishError, match="version 2's delta is not published: cannot write"):
            run.train(1).publish()
        assert not run.train(1).publish().delta
        run.train(1).publish()
        shutil.rmtree(root / "delta-000000000004")
        assert not run.train(1).publish().full  # its commit finds the loss
        source.refresh()
        assert source.current.number == 3
        assert not run.train(1).publish().delta
        expected = scores(fresh_export(run.save()), ROWS)
    np.testing.assert_array_equal(served(source), expected)
    assert (root / "delta-000000000002").read_text() == "in the way"


def test_after_an_altered_delta_the_next_version_is_a_full_export(ranks, tmp_path, monkeypatch):
    monkeypatch.setattr(coordinator, "READ_BACK_SECONDS", 60)
    config = config_in(tmp_path)
    with live(ranks, 1, config) as run:
        for _ in range(3):
            run.train(1).publish()
        (file,) = Path(config.publish.dir).glob("delta-000000000002/*dense.safetensors")
        flip_a_bit(file)
        assert not run.train(1).publish().full
        assert f"{file} does not match its checksum" in str(run.versions.loss)
        assert not run.train(1).publish().delta


def test_a_damaged_snapshot_fails_only_its_version(ranks, tmp_path, monkeypatch):
    config = config_in(tmp_path)
    commit_full = coordinator.PublishCoordinator.commit_full

    def damaging(*arguments):
        flip_a_bit(next(Path(config.publish.dir).glob("staging-*/*dense.safetensors")))
        commit_full(*arguments)

    monkeypatch.setattr(coordinator.PublishCoordinator, "commit_full", damaging)
    with live(ranks, 1, config) as run, pytest.raises(PublishError, match="match its checksum"):
        run.train(1).publish()
    assert folders(config) == []


def test_a_server_follows_a_folder_in_s3_through_an_outage(ranks, tmp_path, store, proxy):
    bucket, _ = store
    config = config_in(tmp_path, max_deltas=2, dir=str(bucket / "model"))
    source = ModelSource(config.publish.dir)
    with live(ranks, 1, config, here=True) as run:
        for _ in range(6):
            before = run.train(1).publish() and served(source)
        run.train(1).publish()
        expected = scores(fresh_export(run.save()), ROWS)
    proxy.status = 503
    np.testing.assert_array_equal(served(source), before)
    assert "Cannot read" in source.problem
    proxy.status = None
    np.testing.assert_array_equal(served(source), expected)
    kept = (bucket / "model").sizes()
    assert not any(name.startswith(("staging", "full-000000000003")) for name in kept)


@pytest.mark.parametrize(
    ("name", "message"),
    [("spec.json", "holds an export"), ("config.yaml", "holds a run"), ("versions.json", "not Sh")],
)
def test_a_folder_with_another_use_is_refused(tmp_path, name, message):
    config = config_in(tmp_path)
    (tmp_path / "model").mkdir()
    (tmp_path / "model" / name).write_text("{}")
    with pytest.raises(UserError, match=message), publishing(config):
        pass
    assert (tmp_path / "model" / name).read_text() == "{}"


def test_two_runs_cannot_publish_to_one_folder(tmp_path):
    config = config_in(tmp_path)
    refusal = pytest.raises(UserError, match=r"publish\.dir: another run is using")
    with publishing(config), refusal, publishing(config):
        pass
