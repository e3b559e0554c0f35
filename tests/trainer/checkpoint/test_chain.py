"""Deltas, their compaction, and which checkpoints and files are kept."""

import shutil
from dataclasses import dataclass
from itertools import groupby

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tests.support.runs import (
    ALONE,
    catalog_of,
    committed,
    plan_for,
    pruner_of,
    save,
    saves_in,
    start_at,
    state_of,
)
from tests.support.samples import click_config, load_splits, tiered
from trainer.checkpoint.catalog import Catalog
from trainer.checkpoint.chain import choose, kept_layers
from trainer.checkpoint.manifest import CorruptCheckpointError, Progress
from trainer.checkpoint.whole_tensors import read_manifest, read_table
from trainer.core.errors import UserError
from trainer.embeddings.tables.dirty import DirtyLevel
from trainer.io.folder import Folder
from trainer.training.trainer import Trainer


@given(st.lists(st.sets(st.integers(0, 60), max_size=25), max_size=40), st.integers(0, 5))
def test_a_chain_stays_short_and_within_twice_a_full_save(intervals, max_deltas):
    layers, ever = [], set()
    for rows in intervals:
        ever |= rows
        taken = dict(zip(DirtyLevel, (set(ever), rows.union(*layers[1:]), rows), strict=True))
        sizes = {level: len(part) for level, part in taken.items()}
        since = choose(list(map(len, layers)), sizes, max_deltas)
        layers = [*layers[kept_layers(since)], taken[since]]
        assert len(layers) <= 1 + max_deltas
        assert sum(map(len, layers)) <= 2 * len(ever)


@dataclass
class Saving:
    config: object
    root: object

    def __post_init__(self):
        self.parts = self.config, plan_for(self.config, 1), load_splits(self.config), ALONE
        self.trainer, self.saves = Trainer(*self.parts), saves_in(self.root, self.config)

    def at(self, *steps):
        for step in steps:
            list(self.trainer.train(step))
            folder = save(self.trainer, self.saves)
        return folder

    def validated(self, **metrics):
        self.saves.validated(Progress(step=self.trainer.step, valid=metrics))
        self.saves.amend()

    def steps(self):
        return [manifest.step for manifest in catalog_of(self.root).intact]

    def files(self):
        return set(Folder(self.root).sizes())


@pytest.fixture
def saving(tmp_path, spread_file):
    def make(tier="device", **checkpoint):
        changes = tiered(tier, train={"batch_size": 3}, checkpoint=checkpoint)
        return Saving(click_config(spread_file, **changes), tmp_path)

    return make


@pytest.mark.parametrize("tier", ["device", "host", "disk"])
def test_every_checkpoint_is_right_through_compactions_and_restarts(saving, tier):
    run, reference, lengths = saving(tier, max_deltas=2, keep=1), saving("device").trainer, []
    for step in range(30, 60, 2):
        folder = run.at(step)
        list(reference.train(step))
        for shard, tensors in reference.tables.tensors():
            assert torch.equal(read_table(folder, shard.table)["weights"], tensors["weights"])
        manifest = read_manifest(folder)
        assert run.files() == {manifest.name} | {file.file for file in manifest.files}
        lengths.append(len(manifest.layers))
        if step % 3 == 0:
            run.trainer = Trainer(*run.parts, start=start_at(folder))
            run.saves = saves_in(run.root, run.config, start_at(folder))
    assert lengths[:4] == [1, 2, 3, 2]  # the fourth merges the deltas
    assert 1 in lengths[4:]
    assert max(len(list(same)) for _, same in groupby(lengths)) == 1


def test_the_last_few_and_the_best_are_kept_with_all_that_they_need(saving):
    run, states = saving(keep=2, max_deltas=1), {}
    for step, auc in [(20, 0.6), (21, 0.8), (22, 0.8), (40, None), (41, 0.7), (60, 0.5)]:
        run.at(step)
        assert run.saves.would_be_best({"auc": auc}) == (step <= 21)
        run.validated(auc=auc)
        states[step] = state_of(run.trainer)
    assert run.steps() == [21, 41, 60]
    for step, folder in zip(run.steps(), committed(run.root), strict=True):
        assert torch.equal(state_of(Trainer(*run.parts, start=start_at(folder))), states[step])


@pytest.mark.parametrize(("best", "kept"), [("logloss", [2, 3]), ("none", [3])])
def test_the_best_may_go_by_log_loss_or_not_be_kept(saving, best, kept):
    run = saving(keep=1, best=best)
    for step, loss in [(1, 0.5), (2, 0.4), (3, 0.6)]:
        run.at(step)
        run.validated(auc=loss, logloss=loss)
    assert run.steps() == kept


def test_a_commit_clears_unfinished_saves_but_no_pending_one_and_nothing_of_the_users(saving):
    run = saving(keep=1)
    left = run.root / "step-000000000005" / "0000dead-0-rows0.safetensors"
    notes = run.root / "step-000000000006" / "notes.txt"
    for path in (left, notes):
        path.parent.mkdir()
        path.touch()
    written = []
    for step in (20, 21):
        list(run.trainer.train(step))
        order = run.saves.begin(Progress(step=step), [run.trainer.save_sizes()])
        written.append(run.trainer.snapshot(order).written())
    assert run.steps() == []
    for parts in written:
        run.saves.commit([parts])
    assert (left.parent.exists(), notes.exists(), run.steps()) == (False, True, [21])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("layer", "harm", "fault", "left"),
    [
        (2, lambda path: path.unlink(), "is missing, so step-000000000022 cannot", [19, 20, 21]),
        (1, lambda path: path.write_bytes(b"cut"), "has 3 of", [19, 20]),
        (0, lambda path: path.unlink(), "is missing", [19]),
    ],
)
def test_a_lost_chunk_is_named_and_costs_only_the_checkpoints_that_need_it(
    saving, layer, harm, fault, left
):
    run, warnings = saving(keep=3), []
    harm(path := run.root / read_manifest(run.at(19, 20, 21, 22)).layers[layer][0].file)
    catalog = Catalog(Folder(run.root), warnings.append)
    assert [manifest.step for manifest in catalog.intact] == left
    (warning,) = warnings
    assert warning.startswith(f"{path} {fault}")


def test_a_damaged_checkpoint_can_be_mended_until_the_run_has_passed_it(saving):
    run = saving(keep=3)
    lost = run.root / read_manifest(run.at(18, 20, 21, 23)).layers[1][0].file
    aside = lost.rename(run.root / "aside")
    catalog = Catalog(Folder(run.root), print)
    catalog.commit(catalog.intact[-1].model_copy(update={"step": 19}))
    pruner_of(catalog, run.config).prune(is_saving=False)
    aside.rename(lost)
    assert run.steps()[-2:] == [21, 23]
    catalog.commit(catalog.intact[-1].model_copy(update={"step": 23}))
    pruner_of(catalog, run.config).prune(is_saving=False)
    assert not lost.exists()


def test_no_delta_is_committed_over_files_that_have_gone(saving):
    run, warnings = saving(), []
    run.saves = saves_in(run.root, run.config, warn=warnings.append)
    run.at(19, 20, 21, 22)
    shutil.rmtree(run.root / "step-000000000020")  # with no manifest, it looks like litter
    assert not (run.at(23) / "manifest.json").exists()
    assert "step-000000000021, step-000000000022 cannot be used" in warnings[0]
    restored = Trainer(*run.parts, start=start_at(run.at(23)))
    assert torch.equal(state_of(restored), state_of(run.trainer))
    assert run.steps() == [19, 23]


def test_a_restore_notices_one_wrong_bit_in_any_file(saving):
    run = saving()
    start = start_at(run.at(19, 20, 21))
    for file in start.manifest.files:
        flip_a_bit(run.root / file.file)
        with pytest.raises(
            CorruptCheckpointError, match=f"{file.file}.*does not match its checksum"
        ):
            Trainer(*run.parts, start=start)
        flip_a_bit(run.root / file.file)


@pytest.mark.parametrize(
    "harm",
    [lambda text: text.replace('"step": 21', '"step": 23'), lambda text: text[:99], lambda _: "7"],
)
def test_a_damaged_manifest_is_passed_over(saving, harm):
    run, warnings = saving(), []
    path = run.at(20, 21) / "manifest.json"
    path.write_text(harm(path.read_text()))
    assert [manifest.step for manifest in Catalog(Folder(run.root), warnings.append).intact] == [20]
    assert str(path) in warnings[0]


def test_a_later_format_is_refused_and_not_taken_for_damage(saving):
    run = saving()
    path = run.at(1) / "manifest.json"
    path.write_text(path.read_text().replace('"format": 1', '"format": 4'))
    with pytest.raises(UserError, match=r"has format 4.*Upgrade"):
        catalog_of(run.root)
