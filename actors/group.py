"""All workers as the driver sees them: a call goes to each, and their answers come back as one."""

import operator
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce
from itertools import cycle
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from actors import cluster, placement
from actors.worker import Worker
from trainer.checkpoint.manifest import Chunk
from trainer.config import ClusterConfig, Config
from trainer.data.dataset import Dataset, File
from trainer.data.encoder import Encoder
from trainer.data.splits import Splits
from trainer.data.text import TextFile
from trainer.embeddings.plan import Machine, Plan
from trainer.errors import RunError, UserError
from trainer.meter import Report


@contextmanager
def start_workers(config: ClusterConfig) -> Iterator["Workers"]:
    """Start one actor for each seat of a placement group. Giving the group up ends them."""
    config = placement.resolve(config, int(ray.cluster_resources().get("GPU", 0)))
    # The embedded cluster has a home of its own, but its workers need the user's credentials.
    home = None if cluster.address(config) else str(Path.home())
    needs = placement.bundle(config)
    with placement.reserve(config) as (group, seats):
        actor = ray.remote(num_cpus=needs["CPU"], num_gpus=needs.get("GPU", 0))(Worker)
        actors = [
            actor.options(
                scheduling_strategy=PlacementGroupSchedulingStrategy(group, seat.bundle)
            ).remote(config, rank, seat, home)
            for rank, seat in enumerate(seats)
        ]
        yield Workers(config, actors)


class Workers:
    def __init__(self, config: ClusterConfig, actors: list[Any]) -> None:
        self.config, self._actors = config, actors

    def describe(self) -> list[Machine]:
        return self._each("describe")

    def check_shared(self, path: Path) -> None:
        self._each("check_shared", path)

    def convert(
        self, files: dict[str, list[File]], encoder: Encoder, cache: Path
    ) -> dict[str, Dataset]:
        """Deal the text files out for conversion, and return each split's data set."""
        texts = {f.path: f for split in files.values() for f in split if isinstance(f, TextFile)}
        calls = {
            actor.convert.remote(file, encoder, cache): rank
            for file, (rank, actor) in zip(texts.values(), cycle(enumerate(self._actors)))
        }
        converted = dict(zip(texts, _gather(calls), strict=True))
        return {
            split: Dataset(converted[f.path] if isinstance(f, TextFile) else f for f in listed)
            for split, listed in files.items()
        }

    def build(self, config: Config, plan: Plan, splits: Splits) -> None:
        rendezvous = None
        if len(self._actors) > 1:
            rendezvous = _get(self._actors[0].open_rendezvous.remote(), 0)
        self._each("build", config, plan, splits, rendezvous)

    def train(self, until: int) -> Iterator[Report]:
        """Yield reports as they come. The workers never wait for the driver to take them."""
        streams = {actor.train.remote(until): rank for rank, actor in enumerate(self._actors)}
        arrived: list[deque[Report]] = [deque() for _ in self._actors]
        while streams:
            stream: Any = ray.wait(list(streams))[0][0]
            if (report := next(stream, None)) is None:
                del streams[stream]
                continue
            arrived[streams[stream]].append(_get(report, streams[stream]))
            if all(arrived):
                yield reduce(operator.add, [reports.popleft() for reports in arrived])

    def evaluate(self, split: str) -> Report:
        return reduce(operator.add, self._each("evaluate", split))

    def save(self, folder: Path) -> list[Chunk]:
        return [chunk for chunks in self._each("save", folder) for chunk in chunks]

    def _each(self, method: str, *arguments: Any) -> list[Any]:
        calls = (getattr(actor, method).remote(*arguments) for actor in self._actors)
        return _gather({call: rank for rank, call in enumerate(calls)})


def _gather(ranks: dict[Any, int]) -> list[Any]:
    """Get the results in order, but fail at the first error, for the rest may be stuck on it."""
    results, waiting = {}, list(ranks)
    while waiting:
        (call,), waiting = ray.wait(waiting)
        results[call] = _get(call, ranks[call])
    return [results[call] for call in ranks]


def _get(call: Any, rank: int) -> Any:
    try:
        return ray.get(call)
    except RayTaskError as error:
        if isinstance(error.cause, UserError):
            raise UserError(*error.cause.args) from None
        raise RunError(f"Worker {rank} failed:\n{error.traceback_str.strip()}") from None
    except RayError as error:
        raise RunError(f"Worker {rank} was lost: {error}") from None
