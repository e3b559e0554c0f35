"""Trains on a group of ranks as the driver would, and compares the outcome with the oracle."""

import operator
from dataclasses import dataclass, replace
from functools import reduce
from pathlib import Path
from tempfile import mkdtemp
from unittest.mock import patch

import torch

from tests.support.plain import Plain
from tests.support.samples import load_splits
from trainer.checkpoint.commit import save_checkpoint
from trainer.checkpoint.read import read_dense, read_table
from trainer.embeddings.plan import Machine, Plan
from trainer.embeddings.planner import make_plan
from trainer.meter import Report
from trainer.peers import Peers
from trainer.trainer import Trainer

ALONE = Peers(torch.device("cpu"))


@dataclass
class Outcome:
    plan: Plan
    checkpoint: Path
    training: list[Report]
    valid: Report
    held: list[dict]  # for each worker, the tensors of each shard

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
    return make_plan(config, machines, dict.fromkeys(config.features, bag_length))


def small_segments():
    """With segments of one page, even a few rows reach the disk, and are packed there."""
    return patch("trainer.embeddings.tiers.log.SEGMENT_BYTES", 4096)


def with_host_rows(plan, rows):
    return replace(plan, caches=tuple(replace(cache, host_rows=rows) for cache in plan.caches))


def run(ranks, workers, config, *stops, plan=None):
    """Train up to each of `stops` in turn, evaluating after each, and save."""
    splits = load_splits(config)
    plan = plan or plan_for(config, workers, ranks.device)
    outcomes = []

    def work(peers, folder):
        with small_segments():
            trainer, reports = Trainer(config, plan, splits, peers), []
        for stop in stops:
            reports += trainer.train(stop)
            valid = trainer.evaluate("valid")
        held = {s: {k: t.cpu() for k, t in kinds.items()} for s, kinds in trainer.tables.tensors()}
        return trainer.save(folder), reports, valid, held

    def write(folder):
        outcomes.extend(ranks.run(workers, lambda peers: work(peers, folder)))
        return [chunk for chunks, *_ in outcomes for chunk in chunks]

    root = Path(mkdtemp(dir=Path(config.data.train[0]).parent))
    folder = save_checkpoint(root, config, splits.scaling, stops[-1], 0, write)
    _, reports, valid, held = zip(*outcomes, strict=True)
    training = [reduce(operator.add, same_step) for same_step in zip(*reports, strict=True)]
    return Outcome(plan, folder, training, reduce(operator.add, valid), list(held))


def learn(trainer, *stops):
    """Return one worker's losses and all its weights and optimizer state, as one flat tensor."""
    losses = [report.tally.loss for stop in stops for report in trainer.train(stop)]
    return torch.cat([torch.tensor(losses), state_of(trainer)])


def state_of(trainer):
    tables = [tensor for _, kinds in trainer.tables.tensors() for tensor in kinds.values()]
    for cache in trainer.tables.caches:  # these go by their first weight, wherever they lie
        rows = torch.cat([torch.column_stack([*kinds.values()]) for *_, kinds in cache.rows(2**20)])
        tables.append(rows[rows[:, 0].argsort()])
    return torch.cat([t.flatten().cpu() for t in [*tables, *trainer.dense.tensors().values()]])


def assert_matches_plain(outcome, config, *stops, tolerance=1e-5):
    plain = Plain(config, load_splits(config)).train(*stops)
    actual = outcome.tensors()
    for name, weights in plain.model.state_dict().items():
        torch.testing.assert_close(actual[f"model/{name}"], weights, atol=tolerance, rtol=0)
    for name, weights in plain.tables.items():
        torch.testing.assert_close(actual[f"{name}/weights"], weights, atol=tolerance, rtol=0)
        for kind, state in plain.states[name].items():
            limit = 1e-4 * float(state.abs().max())
            torch.testing.assert_close(actual[f"{name}/{kind}"], state, atol=limit, rtol=1e-3)
    return plain


def assert_identical(first, second):
    torch.testing.assert_close(first.tensors(), second.tensors(), atol=0, rtol=0)
