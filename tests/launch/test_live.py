"""MovieTweetings streams into a live run by day, and a client queries a server all the while."""

import http.client
import signal
import threading
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from math import ceil

import pytest

from benchmarks.harness.command import kill, worker_of
from benchmarks.serving.days import cut_by_day, deliver
from tests.support.command import real_data, training, wait_until, write_config
from tests.support.publishing import fresh_export, scores
from tests.support.runs import committed
from tests.support.server import Client, serving
from trainer.io.folder import Folder
from trainer.publishing.index import Index

pytestmark = pytest.mark.slow

BATCH = 128
DAYS = 9
LIVE = {
    "data": {"train": "days", "follow": True, "label": "label", "dense": ["prior_mean_rating"]},
    "tables": {
        "user": {"dim": 16, "ttl_steps": 20},
        "movie": {"dim": 16, "max_rows": 1500},
        "genre": {"dim": 8, "rows": 1000},
    },
    "features": {
        "user_id": {"table": "user"},
        "movie_id": {"table": "movie"},
        "history": {"table": "movie", "pooling": "mean"},
        "genres": {"table": "genre", "pooling": "mean"},
    },
    "model": {"bottom": [16], "top": [32]},
    "train": {"batch_size": BATCH},
    "cluster": {"device": "cpu"},
    # Each restart goes back past some published versions.
    "checkpoint": {"every_steps": 23},
    "publish": {"dir": "model", "every_seconds": 2, "max_deltas": 2},
    "wandb": {"mode": "disabled"},
}


class Stream:
    """Delivers each day once the one before is served, so that all runs take the same groups."""

    def __init__(self, folder, days, stack):
        folder.mkdir()
        self.folder, self.days, self.stack = folder, days, stack
        self.ends = [*accumulate(ceil(len(day) / BATCH) for day in days)]
        self.steps = {}  # of each version
        self.probe = days[-1].select([*LIVE["features"], "prior_mean_rating"]).slice(0, 200)
        self.config = write_config(folder, LIVE)
        self.start_run()
        self.start_server(0)

    def start_run(self):
        self.run = self.stack.enter_context(training(self.folder, self.config))

    def start_server(self, port):
        self.server = self.stack.enter_context(serving(self.folder / "model", port=port))

    def deliver(self, day):
        deliver(self.days[day], self.folder / "days", day)

    def served(self, day):
        """Wait until the server has all of a day, and return its scores."""

        def is_served():
            assert self.run.process.poll() is None, self.run.finish()
            versions = Index.read(Folder(self.folder / "model")).versions
            self.steps |= {entry.number: entry.step for entry in versions}
            return self.steps.get(self.server.health()["version"]) == self.ends[day]

        wait_until(is_served)
        return self.server.predict(self.probe.to_pydict())["score"]

    def stop(self):
        self.run.process.terminate()
        stopped = self.run.finish()
        assert stopped.code == 128 + signal.SIGTERM, stopped.stderr
        return stopped


@contextmanager
def querying(port, columns):
    """Yield a list that gets each reply, or None where no server has answered."""
    replies, ended = [], threading.Event()

    def ask():
        while not ended.wait(0.05):
            try:
                replies.append(Client(port).post("/predict", columns))
            except (OSError, http.client.HTTPException):
                replies.append(None)

    thread = threading.Thread(target=ask)
    thread.start()
    try:
        yield replies
    finally:
        ended.set()
        thread.join()


def test_a_stream_with_a_killed_worker_driver_and_server_ends_with_undisturbed_scores(tmp_path):
    earlier, *days = cut_by_day(real_data("movietweetings"), DAYS)
    days.insert(0, earlier.slice(len(earlier) - 3000))
    with ExitStack() as stack:
        calm = Stream(tmp_path / "calm", days, stack)
        expected = {}
        for day, step in enumerate(calm.ends):
            calm.deliver(day)
            expected[step] = calm.served(day)
        calm.stop()
    assert len(set(map(tuple, expected.values()))) == len(days)

    with ExitStack() as stack:
        rough = Stream(tmp_path / "rough", days, stack)
        rough.deliver(0)
        rough.served(0)
        port = rough.server.port
        with querying(port, rough.probe.to_pydict()) as replies:
            for day in range(1, len(days)):
                rough.deliver(day)
                if day == 3:
                    worker_of(rough.run.process.pid).kill()
                elif day == 6:
                    kill(rough.run.process)
                    rough.start_run()
                elif day == 8:
                    down = len(replies)
                    rough.server.stop(signal.SIGKILL)
                    rough.start_server(port)
                assert rough.served(day) == expected[rough.ends[day]]
                if day == 8:
                    up = len(replies) + 1
        stopped = rough.stop()

    answers = [reply.answer() for reply in replies[:down] + replies[up:]]
    versions = [answer["version"] for answer in answers]
    assert versions == sorted(versions)
    at_a_days_end = [x for x in answers if rough.steps.get(x["version"]) in expected]
    assert len({x["version"] for x in at_a_days_end}) > 3
    assert all(x["score"] == expected[rough.steps[x["version"]]] for x in at_a_days_end)

    assert "Resumed from step" in stopped.stdout
    lines = [line for line in stopped.metrics() if "loss" in line]
    assert lines[-1]["samples"] == sum(map(len, days))
    assert sum(line.get("tables/user/evicted", 0) for line in lines)
    final = fresh_export(committed(stopped.folder / "checkpoints")[-1])
    assert scores(final, rough.probe) == pytest.approx(expected[rough.ends[-1]], abs=1e-7)
