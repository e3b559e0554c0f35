"""From a run's second save on, no single file is needed by all of its checkpoints."""

import shutil
from collections import deque
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.support.runs import ALONE, catalog_of, plan_for, pruner_of, saves_of
from tests.support.samples import click_config, load_splits, tiered
from trainer.checkpoint.catalog import Catalog, chain_start
from trainer.checkpoint.manifest import CorruptCheckpointError, Progress
from trainer.checkpoint.restore_point import RestorePoint
from trainer.checkpoint.tensor_file import read_file
from trainer.checkpoint.whole_tensors import read_manifest
from trainer.embeddings.tables.dirty import DirtyLevel
from trainer.io.folder import Folder
from trainer.training.trainer import Trainer

FORMAT_1 = Path(__file__).with_name("format1")


@contextmanager
def harmed(path, harm):
    """Remove a file, or flip a bit in its middle, for a while."""
    data = path.read_bytes()
    if harm == "removed":
        path.unlink()
    else:
        middle = len(data) // 2
        path.write_bytes(data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :])
    try:
        yield
    finally:
        path.write_bytes(data)


def resumed_catalog(root):
    """Pass over checkpoints as a resume does, until all files of the newest can be read."""
    catalog = Catalog(Folder(root), lambda _: None)
    while catalog.intact:
        try:
            for file in catalog.intact[-1].files:
                read_file(catalog.folder, file)
            break
        except CorruptCheckpointError as damaged:
            catalog.discard(damaged)
    return catalog


def restorable(root):
    whole = resumed_catalog(root).intact
    return whole[-1] if whole else None


def worst_fallback(root):
    """Harm every file in turn, and return the earliest step that a resume then starts from."""
    steps = []
    for name in Folder(root).sizes():
        for harm in ("removed", "flipped"):
            with harmed(root / name, harm):
                manifest = restorable(root)
            assert manifest, f"nothing is left with {name} {harm}"
            steps.append(manifest.step)
    return min(steps)


class Series:
    """Saves a run at each step, with up to `lag` saves still pending while it trains on."""

    def __init__(self, root, config, lag):
        self.root = root
        self.config = config
        self.lag = lag
        self.kinds = []
        self.resume()

    def resume(self):
        """Begin as a new command would, which forgets the saves that were pending."""
        catalog = resumed_catalog(self.root)
        start = RestorePoint(catalog.folder, catalog.intact[-1]) if catalog.intact else None
        splits = load_splits(self.config)
        self.trainer = Trainer(self.config, plan_for(self.config, 1), splits, ALONE, start=start)
        pruner_of(catalog, self.config).prune(is_saving=False)
        self.saves = saves_of(catalog, self.config, start)
        self.written = deque()

    def save(self, step):
        list(self.trainer.train(step))
        order = self.saves.begin(Progress(step=step), [self.trainer.save_sizes()])
        self.kinds.append(order.since)
        self.written.append(self.trainer.snapshot(order).written())
        while len(self.written) > self.lag:
            self.saves.commit([self.written.popleft()])


def one_table(path, **checkpoint):
    """Few files make the search through all of them quick. Each step touches few of the rows."""
    config = click_config(path, **tiered("device", train={"batch_size": 3}, checkpoint=checkpoint))
    tables = {"user": config.tables["user"]}
    features = {"user": config.features["user"]}
    return config.model_copy(update={"tables": tables, "features": features})


@pytest.mark.parametrize(("lag", "resumes_every"), [(1, 1000), (0, 1), (1, 7)])
@pytest.mark.slow
def test_no_single_file_is_needed_at_any_point_of_a_long_series(
    tmp_path, spread_file, lag, resumes_every
):
    series = Series(tmp_path, one_table(spread_file), lag)
    for number, step in enumerate(range(30, 75), 1):
        series.save(step)
        if number % resumes_every == 0:
            series.resume()
        if number - lag >= 2:
            fallback = worst_fallback(tmp_path)
            chain = chain_start(catalog_of(tmp_path).intact[-1])
            assert fallback in (chain - 1, chain - 2)  # a resume may have lost a pending save
    assert set(series.kinds) == set(DirtyLevel)
    assert series.kinds.count(DirtyLevel.IN_FULL) == 3


def test_merged_deltas_do_not_leave_the_fallback_behind_for_ever(tmp_path, spread_file):
    series = Series(tmp_path, one_table(spread_file, max_deltas=2), lag=0)
    series.save(280)
    for step in range(300, 1500, 20):
        series.trainer.step = step - 1  # so little is trained that merging always pays
        series.save(step)
        assert catalog_of(tmp_path).intact[0].step >= step / 2 - 4 * 20
    assert series.kinds.count(DirtyLevel.IN_FULL) == 4


def test_a_single_chain_as_earlier_releases_kept_gets_a_fallback_with_the_next_save(
    tmp_path, spread_file
):
    series = Series(tmp_path, one_table(spread_file, keep=1), lag=0)
    series.save(30)
    series.save(31)
    series.config = one_table(spread_file)
    series.resume()
    series.save(32)
    assert series.kinds == [DirtyLevel.IN_FULL, DirtyLevel.UNSAVED, DirtyLevel.IN_FULL]
    assert worst_fallback(tmp_path) == 31


def test_both_checkpoints_that_the_last_release_wrote_are_of_one_chain_and_stay(tmp_path):
    shutil.copytree(FORMAT_1 / "checkpoints", tmp_path, dirs_exist_ok=True)
    catalog = catalog_of(tmp_path)
    pruner_of(catalog, click_config("unused")).prune(is_saving=False)
    assert [chain_start(manifest) for manifest in catalog.intact] == [6, 6]
    assert Folder(tmp_path).sizes() == Folder(FORMAT_1 / "checkpoints").sizes()


def test_a_run_that_has_used_its_fallback_makes_a_new_one_with_its_next_save(tmp_path, spread_file):
    series = Series(tmp_path, one_table(spread_file), lag=0)
    for step in range(30, 35):
        series.save(step)
    for path in tmp_path.glob("step-*31/*rows*"):
        path.write_bytes(path.read_bytes()[::-1])
    series.resume()
    assert series.trainer.step == 30
    series.save(40)
    assert series.kinds[-1] == DirtyLevel.IN_FULL
    assert worst_fallback(tmp_path) == 30


@pytest.mark.parametrize("version", [1, 2])
def test_no_flipped_bit_at_the_head_of_a_manifest_stops_a_resume(tmp_path, spread_file, version):
    """That is where its format is, and a later format is refused."""
    series = Series(tmp_path, one_table(spread_file), lag=0)
    series.save(1)
    series.save(2)
    path = tmp_path / "step-000000000002/manifest.json"
    data = read_manifest(path.parent).model_copy(update={"format": version}).encode()
    for bit in range(8 * data.index(b'"samples"')):
        flipped = bytearray(data)
        flipped[bit // 8] ^= 1 << bit % 8
        path.write_bytes(flipped)
        assert restorable(tmp_path).step == 1
