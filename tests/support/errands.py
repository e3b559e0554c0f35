"""Real workers that run any function, under a driver that keeps its cluster between tests."""

import os
from contextlib import ExitStack, contextmanager
from functools import cache

import ray

from actors.cluster import connection, placement
from actors.cluster.calls import Calls
from actors.train.worker import THREADS, Worker
from tests.support.ranks import Ranks
from trainer.core.sections.cluster import ClusterConfig

SECRET = "wJalrXUtnFEMI-not-a-real-key"

_connection = ExitStack()


class ErrandWorker(Worker):
    """Its methods do nothing to be watched."""

    def join(self, rendezvous, size):
        self._peers = self._member.join(rendezvous, size)

    def run(self, function):
        return function(self._peers)

    def stream(self, function):
        yield from function(self._peers)


@contextmanager
def driver_process():
    """Yield a function that runs another in a process of its own, as Ray would change this one."""
    with Ranks("cpu", 1, spawn=True) as process:
        yield lambda function: process.run(1, lambda _: function())[0]
        process.run(1, lambda _: _disconnect())


@cache
def embedded():
    os.environ["AWS_SECRET_ACCESS_KEY"] = SECRET
    return _connection.enter_context(connection.connect(ClusterConfig(address="local", workers=2)))


@contextmanager
def joined_workers(count=2, device="cpu", timeout_seconds=600):
    """Yield a function that makes `Calls` to the same workers, with any settings of the driver."""
    config = ClusterConfig(
        address="local",
        workers=count,
        device=device,
        gpus_per_worker=0.5,
        timeout_seconds=timeout_seconds,
    )
    home = embedded()
    with placement.reserve(config, recovering=False) as reservation:
        actors = reservation.start(ErrandWorker, THREADS, config, home)
        ray.wait([actor.heartbeat.remote() for actor in actors], num_returns=count, timeout=300)

        def calls(**settings):
            nodes = [bundle.node for bundle in reservation.bundles]
            made = Calls(config.model_copy(update=settings), actors, nodes)
            made.each("heartbeat")  # by then, the heartbeat's own has told where the logs are
            return made

        first = calls()
        (rendezvous,) = first.gather({first.call(0, "open_rendezvous"): 0})
        first.each("join", rendezvous if count > 1 else None, count)
        yield calls


def _disconnect():
    _connection.close()
