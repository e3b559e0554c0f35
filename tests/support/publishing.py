"""A group of ranks that trains, saves and publishes as the driver would have it do."""

from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import mkdtemp

import numpy as np

from tests.support import runs
from tests.support.samples import load_splits
from trainer.checkpoint.manifest import Progress, folder_name
from trainer.checkpoint.reader import CheckpointReader
from trainer.export.export import write_export
from trainer.publishing.coordinator import publishing
from trainer.serving.export import Export


class Live:
    def __init__(self, each, plan, config, versions, start):
        self.config, self.versions = config, versions
        self.step = start.step if start else 0
        self._each = each
        self._splits = load_splits(config)
        self._checkpoints = Path(config.run.dir, "checkpoints")
        self._saves = runs.saves_in(self._checkpoints, config, start)
        self._each(partial(runs._build, config, plan, self._splits, start))

    def train(self, steps):
        self.step += steps
        self._sizes = [sizes for *_, sizes in self._each(partial(runs._train, self.step, False))]
        return self

    def save(self):
        order = self._saves.begin(Progress(step=self.step), self._sizes)
        self._saves.commit(self._each(partial(runs._snapshot, order)))
        return self._checkpoints / folder_name(self.step)

    def tables(self):
        """Return the shards that lie whole on a device, with their tensors."""
        return [shard for shards in self._each(_tables) for shard in shards]

    def publish(self):
        version = self.versions.begin(self.step)
        if version.delta:
            parts = self._each(partial(runs._snapshot, version.delta))
            self.versions.commit_delta(version.entry, parts)
        if version.full:
            parts = self._each(partial(runs._snapshot, version.full))
            rows = [chunk for part in parts for chunk in part.chunks]
            manifest = self._saves.manifest(Progress(step=self.step), parts, [rows])
            saved = CheckpointReader(self.versions.folder, manifest, self.config)
            self.versions.commit_full(version.entry, saved, parts, self._splits.catalogue)
        return version


@contextmanager
def live(ranks, workers, config, start=None, here=False):
    """A lone worker that is `here` has this process's environment."""
    each = (lambda work: [work(runs.ALONE)]) if here else partial(ranks.run, workers)
    with publishing(config) as versions:
        yield Live(each, runs.plan_for(config, workers, ranks.device), config, versions, start)
    each(runs._give_up)


def _tables(comm):
    held = runs._process.trainer.tables.tensors()
    return [(shard, {kind: x.cpu() for kind, x in tensors.items()}) for shard, tensors in held]


def fresh_export(checkpoint, program=None):
    folder = Path(mkdtemp(dir=checkpoint.parents[2]))
    write_export(CheckpointReader.open(str(checkpoint)), folder, None, {}, 2**30, program=program)
    return Export.open(folder)


def scores(export, rows):
    return np.asarray(export.predict(rows)["score"])


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-1] ^= 1
    path.write_bytes(data)
