"""All workers as the driver sees them: a call goes to each, and their answers come back as one."""

import operator
import re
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
from trainer.data.dataset import File
from trainer.data.encoder import Encoder
from trainer.data.parquet import Source
from trainer.data.splits import Splits
from trainer.embeddings.plan import Machine, Plan
from trainer.errors import RunError, UserError
from trainer.meter import Report

DEATH_NOTICE_SECONDS = 2


@contextmanager
def start_workers(config: ClusterConfig) -> Iterator["Workers"]:
    """Connect, and start an actor on each seat of a placement group. Giving that up ends them."""
    with cluster.connect(config) as embedded:
        config = placement.resolve(config, int(ray.cluster_resources().get("GPU", 0)))
        needs = placement.bundle(config)
        actor = ray.remote(
            num_cpus=needs["CPU"],
            num_gpus=needs.get("GPU", 0),
            # Threads that spin while they wait make a busy machine twenty times slower.
            runtime_env={"env_vars": {"OMP_WAIT_POLICY": "PASSIVE"}},
        )(Worker)
        with placement.reserve(config) as (group, seats):
            actors = [
                actor.options(
                    scheduling_strategy=PlacementGroupSchedulingStrategy(group, seat.bundle)
                ).remote(config, rank, seat, embedded)
                for rank, seat in enumerate(seats)
            ]
            yield Workers(config, actors)


class Workers:
    def __init__(self, config: ClusterConfig, actors: list[Any]) -> None:
        self.config, self._actors = config, actors

    def describe(self, storage: Path) -> list[Machine]:
        return self._each("describe", storage)

    def check_shared(self, path: Path) -> None:
        self._each("check_shared", path)

    def convert(self, files: list[File], encoder: Encoder, cache: Path) -> dict[str, Source]:
        """Deal the files out for conversion, and return the converted form of each path."""
        calls = {
            actor.convert.remote(file, encoder, cache): rank
            for file, (rank, actor) in zip(files, cycle(enumerate(self._actors)))
        }
        return dict(zip((file.path for file in files), self._gather(calls), strict=True))

    def build(self, config: Config, plan: Plan, splits: Splits) -> None:
        rendezvous = None
        if len(self._actors) > 1:
            rendezvous = self._get(self._actors[0].open_rendezvous.remote(), 0)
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
            arrived[streams[stream]].append(self._get(report, streams[stream]))
            if all(arrived):
                yield reduce(operator.add, [reports.popleft() for reports in arrived])

    def evaluate(self, split: str) -> Report:
        return reduce(operator.add, self._each("evaluate", split))

    def save(self, folder: Path) -> list[Chunk]:
        return [chunk for chunks in self._each("save", folder) for chunk in chunks]

    def _each(self, method: str, *arguments: Any) -> list[Any]:
        calls = (getattr(actor, method).remote(*arguments) for actor in self._actors)
        return self._gather({call: rank for rank, call in enumerate(calls)})

    def _gather(self, ranks: dict[Any, int]) -> list[Any]:
        """Get the results in order, but fail at the first error: the rest may be stuck on it."""
        results, waiting = {}, list(ranks)
        while waiting:
            (call,), waiting = ray.wait(waiting)
            results[call] = self._get(call, ranks[call])
        return [results[call] for call in ranks]

    def _get(self, call: Any, rank: int) -> Any:
        try:
            return ray.get(call)
        except RayTaskError as error:
            if isinstance(error.cause, UserError | RunError):
                raise type(error.cause)(*error.cause.args) from None
            self._check_alive()
            colourless = re.sub(r"\x1b\[\d+m", "", str(error))
            raise RunError(f"Worker {rank} failed:\n{colourless}") from None
        except RayError as error:
            raise RunError(f"Worker {rank} was lost: {error}") from None

    def _check_alive(self) -> None:
        """A worker's death breaks its peers' connections, and their errors can arrive first."""
        pings = [actor.__ray_ready__.remote() for actor in self._actors]
        for ping in ray.wait(pings, num_returns=len(pings), timeout=DEATH_NOTICE_SECONDS)[0]:
            self._get(ping, pings.index(ping))
