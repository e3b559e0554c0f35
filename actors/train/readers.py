"""Readers, which decode data on nodes of their own, and how a worker gets data from other actors.

A worker asks for each part of a window by a call, and gets it through Ray's object store. It asks
only a few windows ahead, which is the backpressure. A reader keeps nothing that it could not make
again, so Ray replaces a lost one and repeats its calls, while the workers only wait.
"""

import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import ray
from ray._private.state import available_resources_per_node
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from actors.cluster import autoscaler, connection, failures, placement
from actors.cluster.connection import Embedded
from actors.cluster.heartbeat import INTERVAL_SECONDS
from trainer.core.environment import ARROW, unless_set
from trainer.core.errors import UserError
from trainer.core.sections.cluster import ClusterConfig
from trainer.data.jobs import Job, run_here
from trainer.data.loader.loaders import Loaders
from trainer.data.loader.sampler import Part
from trainer.data.loader.windows import MAX_FETCHES
from trainer.data.records.records import Records
from trainer.data.splits import Splits

NEEDS: placement.Needs = {"CPU": 1}
THREADS = {"control": 1, "data": MAX_FETCHES, "aside": 1}


def fetch_from(actor: Any, who: str, *arguments: Any) -> Records:
    """Call `part` on a worker or a reader, which messages call `who`."""
    lost = f"{who} was lost as it read data for others."
    records = failures.result_from_peer(actor.part.remote(*arguments), lost)
    return Records.of(records.copied())  # the object store may be too small to hold whole windows


class Reader:
    """Decodes its share of the streams, on its share of a node's cores."""

    def __init__(
        self, splits: Splits, readers: int, neighbours: int, embedded: Embedded | None
    ) -> None:
        self._node = ray.get_runtime_context().get_node_id()
        self._cores = placement.set_up_process(self._node, neighbours, embedded)
        self._loaders = Loaders(splits, readers)
        self._group: list[Any] = []
        self._opening = threading.Lock()

    @ray.method(concurrency_group="data")
    def part(self, split: str, part: Part, first_window: int, group: list[Any]) -> Records:
        """`group` has the object ref of a followed run's group, which a new reader would lack."""
        with self._opening:
            if group != self._group:
                self._loaders.open_group(ray.get(group[0]))
                self._group = group
        return self._loaders.part(split, part, first_window)

    @ray.method(concurrency_group="aside")
    def prepare_aside(self, jobs: Sequence[Job]) -> list[Any]:
        return run_here(jobs)

    @ray.method(concurrency_group="control")
    def identify(self) -> tuple[tuple[str, int], int]:
        """Return what tells this process from its replacement, and its number of cores."""
        return (self._node, os.getpid()), self._cores


@dataclass
class _Watched:
    """What the driver knows of one reader."""

    actor: Any
    reply: Any  # to the call that is in flight
    silent_seconds: float = 0
    process: tuple[str, int] | None = None  # as it last identified itself
    is_starting: bool = True
    cores: int = 0


class Readers:
    """The driver's handle on a run's readers. `poll` must be called while they are in use."""

    def __init__(
        self,
        config: ClusterConfig,
        nodes: Sequence[str],
        neighbours: Counter[str],
        splits: Splits,
        embedded: Embedded | None,
        warn: Callable[[str], None],
    ) -> None:
        """Start a reader on each of `nodes`. `neighbours` counts each node's workers."""
        self._config = config
        self._warn = warn
        self._polled_at = time.monotonic()
        kind = ray.remote(  # type: ignore[call-overload]
            num_cpus=NEEDS["CPU"],
            concurrency_groups=THREADS,
            max_restarts=-1,
            max_task_retries=max(config.max_restarts, 1),  # the data may be what kills it
        )(Reader)
        sharing = neighbours + Counter(nodes)
        self.actors = [
            kind.options(
                scheduling_strategy=NodeAffinitySchedulingStrategy(node, soft=True),
                runtime_env={"env_vars": unless_set(ARROW)},
            ).remote(splits, len(nodes), sharing[node], embedded)
            for node in nodes
        ]
        self._watched = [_Watched(actor, actor.identify.remote()) for actor in self.actors]

    @property
    def cores(self) -> int:
        return sum(reader.cores for reader in self._watched)

    def close(self) -> None:
        for actor in self.actors:
            ray.kill(actor)

    def poll(self) -> None:
        """Say which readers Ray has replaced, and have it replace those that hang."""
        elapsed = time.monotonic() - self._polled_at
        if elapsed < INTERVAL_SECONDS:
            return
        self._polled_at += elapsed
        for index, reader in enumerate(self._watched):
            # Time for which the driver itself was suspended does not count as silence.
            reader.silent_seconds += min(elapsed, 2 * INTERVAL_SECONDS)
            if ray.wait([reader.reply], timeout=0)[0]:
                self._hear(index, reader)
            elif reader.silent_seconds > self._config.heartbeat_seconds and not reader.is_starting:
                ray.kill(reader.actor, no_restart=False)
                reader.is_starting = True

    def _hear(self, index: int, reader: _Watched) -> None:
        try:
            process, reader.cores = ray.get(reader.reply)
        except RayError:  # it has died, and the next call waits for its replacement
            reader.is_starting = True
        else:
            if reader.process not in (None, process):
                self._warn(f"Reader {index} was lost, and another has taken its place.")
            reader.process = process
            reader.is_starting = False
        reader.silent_seconds = 0
        reader.reply = reader.actor.identify.options(max_task_retries=0).remote()


def reader_nodes(
    config: ClusterConfig, busy: Collection[str], recovering: bool, warn: Callable[[str], None]
) -> list[str]:
    """Return a node for each reader, if possible none of the `busy` ones, which have the workers.

    While `recovering` from a loss, a run makes do with the readers that there is room for.
    """
    wanted = config.readers
    nodes = _free_cores(busy)
    if len(nodes) < wanted and connection.address(config) and not recovering:
        autoscaler.grow(NEEDS, wanted, wanted, config.wait_seconds, warn)
        nodes = _free_cores(busy)
    if len(nodes) < wanted:
        shortage = f"cluster.readers: {placement.shortage(NEEDS, f'{wanted} readers')}"
        if not recovering:
            raise UserError(f"{shortage} Lower cluster.readers.")
        warn(f"{shortage} Going on with {len(nodes)}.")
    return nodes[:wanted]


def _free_cores(busy: Collection[str]) -> list[str]:
    """Return the node of each free core. Nodes take turns, and the busy ones come last."""
    free = {node: int(has.get("CPU", 0)) for node, has in available_resources_per_node().items()}
    turns = [(node in busy, turn, node) for node in free for turn in range(free[node])]
    return [node for *_, node in sorted(turns)]
