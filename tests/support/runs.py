"""Trains on a group of ranks as the driver would, and compares the outcome with the oracle."""

import operator
import shutil
from dataclasses import dataclass, replace
from functools import partial, reduce
from pathlib import Path
from tempfile import mkdtemp
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch

from tests.support.plain import Plain
from tests.support.samples import load_splits
from trainer.checkpoint.catalog import Catalog
from trainer.checkpoint.coordinator import SaveCoordinator
from trainer.checkpoint.manifest import Progress, folder_name
from trainer.checkpoint.pruner import Pruner
from trainer.checkpoint.restore_point import RestorePoint
from trainer.checkpoint.whole_tensors import read_dense, read_manifest, read_table
from trainer.data.id_statistics import IdStatistics
from trainer.embeddings.plan import Machine, Plan
from trainer.embeddings.tables.dirty import DirtyLevel
from trainer.io.folder import Folder
from trainer.monitoring.meter import Report
from trainer.planner.planner import make_plan
from trainer.runtime.comm import Communicator
from trainer.training.schedules import pipeline_depth
from trainer.training.trainer import Trainer

ALONE = Communicator(torch.device("cpu"))

_process = SimpleNamespace()  # what a rank keeps from one call to the next
_plain_models = {}


@dataclass
class Outcome:
    plan: Plan
    checkpoint: Path
    training: list[Report]
    valid: Report | None
    held: list[dict]  # for each worker, the tensors of each shard

    def start(self, resumes=True):
        return start_at(self.checkpoint, resumes)

    def tensors(self):
        whole = {name: read_table(self.checkpoint, name) for name in self.plan.tables}
        flat = {f"{name}/{kind}": t for name, kinds in whole.items() for kind, t in kinds.items()}
        return flat | read_dense(self.checkpoint)


def plan_for(
    config,
    workers,
    device="cpu",
    nodes=1,
    memory=2**32,
    ram=None,
    disk=(2**40, "ext4"),
    bag_length=2.0,
):
    sizes = memory, ram or memory * workers // nodes, *disk
    machines = [Machine(f"node{w * nodes // workers}", device, *sizes) for w in range(workers)]
    statistics = IdStatistics(dict.fromkeys(config.features, bag_length))
    return make_plan(config, machines, statistics, pipeline_depth(config.train))


def small_segments():
    """With segments of one page, even a few rows reach the disk, and are packed there."""
    return patch("trainer.embeddings.storage.disk.log.SEGMENT_BYTES", 4096)


def with_host_rows(plan, rows, lookahead=3):
    caches = tuple(replace(cache, host_rows=rows) for cache in plan.caches)
    return replace(plan, caches=caches, lookahead=lookahead)


def catalog_of(root, warn=pytest.fail):
    return Catalog(Folder(root), warn)


def committed(root):
    """List the folders of the whole checkpoints under `root`, oldest first."""
    return [Path(root, folder_name(manifest.step)) for manifest in catalog_of(root).intact]


def start_at(checkpoint, resumes=True):
    return RestorePoint(Folder(checkpoint.parent), read_manifest(checkpoint), resumes)


class WaitingPruner(Pruner):
    """When `prune` returns, the files are gone."""

    def prune(self, is_saving=True):
        super().prune(is_saving)
        self.finish()


def pruner_of(catalog, config):
    return WaitingPruner(catalog, config.checkpoint, lambda: None, pytest.fail)


def saves_of(catalog, config, start=None):
    pruner, splits = pruner_of(catalog, config), load_splits(config)
    return SaveCoordinator(catalog, pruner, config, splits, lambda: {"train": []}, start)


def saves_in(root, config, start=None, warn=pytest.fail):
    return saves_of(catalog_of(root, warn), config, start)


def save(trainer, saves):
    """Save a lone worker's step, and return the checkpoint's folder."""
    order = saves.begin(Progress(step=trainer.step), [trainer.save_sizes()])
    saves.commit([trainer.snapshot(order).written()])
    return Path(order.folder.path(folder_name(trainer.step)))


def run(ranks, workers, config, *stops, plan=None, start=None, scored=False):
    """Train up to each of `stops` in turn, evaluate and save. The last evaluates if `scored`."""
    splits = load_splits(config)
    plan = plan or plan_for(config, workers, ranks.device)
    root = Path(mkdtemp(dir=Path(config.data.train[0]).parent))
    if start and start.resumes:  # into a copy, so that others can resume from it too
        shutil.copytree(start.folder.location, root, dirs_exist_ok=True)
    saves, training = saves_in(root, config, start), []

    ranks.run(workers, partial(_build, config, plan, splits, start))
    for stop in stops:
        work = partial(_train, stop, scored or stop < stops[-1])
        parts, valid, sizes = zip(*ranks.run(workers, work), strict=True)
        training += [reduce(operator.add, same_step) for same_step in zip(*parts, strict=True)]
        order = saves.begin(Progress(step=stop), sizes)
        saves.commit(ranks.run(workers, partial(_snapshot, order)))
    held = ranks.run(workers, _give_up)
    valid = reduce(operator.add, valid) if scored else None
    return Outcome(plan, root / folder_name(stop), training, valid, held)


def _build(config, plan, splits, start, comm):
    with small_segments():
        _process.trainer = Trainer(config, plan, splits, comm, start=start)


def _train(stop, evaluates, comm):
    trainer = _process.trainer
    return list(trainer.train(stop)), evaluates and trainer.evaluate("valid"), trainer.save_sizes()


def _snapshot(order, comm):
    return _process.trainer.snapshot(order).written()


def _give_up(comm):
    tensors = vars(_process).pop("trainer").tables.tensors()
    return {shard: {kind: t.cpu() for kind, t in kinds.items()} for shard, kinds in tensors}


def trained_rows(store, since=DirtyLevel.IN_FULL):
    """Yield (shard, ids, tensors) on the host. The rows then count as saved."""
    for shard, ids, tensors, at in store.take_dirty(since):
        yield shard, ids.cpu(), {kind: tensor[at].cpu() for kind, tensor in tensors.items()}


def learn(trainer, *stops):
    """Return one worker's losses and all its weights and optimizer state, as one flat tensor."""
    losses = [report.totals.loss for stop in stops for report in trainer.train(stop)]
    return torch.cat([torch.tensor(losses), state_of(trainer)])


def state_of(trainer):
    tables = [tensor for _, kinds in trainer.tables.tensors() for tensor in kinds.values()]
    for cache in trainer.tables.caches:  # these go by their first weight, wherever they lie
        trained = trained_rows(cache)
        rows = torch.cat([torch.column_stack([*kinds.values()]) for *_, kinds in trained])
        tables.append(rows[rows[:, 0].argsort()])
    return torch.cat([t.flatten().cpu() for t in [*tables, *trainer.dense.tensors().values()]])


def _trained_plain(config, stops):
    """It has no shards, so one serves every sharding and number of workers."""
    key = config.model_dump_json(exclude={"tables": {"__all__": {"sharding", "exchange"}}}), stops
    if key not in _plain_models:
        _plain_models[key] = Plain(config, load_splits(config)).train(*stops)
    return _plain_models[key]


def assert_matches_plain(outcome, config, *stops, tolerance=1e-5, plain=None):
    plain = plain or _trained_plain(config, stops)
    actual = outcome.tensors()
    for name, weights in plain.model.state_dict().items():
        torch.testing.assert_close(actual[f"model/{name}"], weights, atol=tolerance, rtol=0)
    for name, weights in plain.tables.items():
        rows = _assert_same_ids(actual, name, plain) if name in plain.vocabularies else slice(None)
        found = actual[f"{name}/weights"].float()
        torch.testing.assert_close(found, weights[rows], atol=tolerance, rtol=0)
        for kind, state in plain.states[name].items():
            limit = 1e-4 * float(state.abs().max())
            torch.testing.assert_close(actual[f"{name}/{kind}"], state[rows], atol=limit, rtol=1e-3)
    return plain


def _assert_same_ids(actual, name, plain):
    """Return the oracle's rows of a keyed table, in the checkpoint's order."""
    vocabulary = plain.vocabularies[name]
    keys, seen = sorted(vocabulary.rows), vocabulary.last_seen
    assert actual[f"{name}/ids"].tolist() == keys
    assert actual[f"{name}/last_seen"].tolist() == [seen[key] for key in keys]
    counted = [[key, count, seen[key]] for key, count in sorted(vocabulary.counts.items())]
    assert actual[f"{name}/counted"].tolist() == counted
    return [0, *map(vocabulary.rows.get, keys)]


def assert_identical(first, second):
    torch.testing.assert_close(first.tensors(), second.tensors(), atol=0, rtol=0)


def assert_resumes_exactly(ranks, workers, config, middle, end, scored=False):
    """Return the run that was not stopped. A GPU adds up repeated ids in no fixed order."""
    whole = run(ranks, workers, config, middle, end, scored=scored)
    start = start_at(whole.checkpoint.with_name(folder_name(middle)))
    resumed = run(ranks, workers, config, end, start=start)
    tolerance = 0 if ranks.device == "cpu" else 1e-5
    torch.testing.assert_close(resumed.tensors(), whole.tensors(), atol=tolerance, rtol=0)
    return whole
