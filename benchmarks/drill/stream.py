"""A followed run's recipe and files, and the client that queries its server all the while."""

import http.client
import threading
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from benchmarks.serving.process import Server

BATCH = 128
FILE_STEPS = 4
# Each file draws its ids from a window, which moves on. So ids keep coming, and being evicted.
WINDOW = 400
DRIFT = 20
SLOTS = 4000
REQUEST_ROWS = 32
REQUEST_SECONDS = 0.25  # between two requests


def recipe() -> dict[str, Any]:
    """Return a small model with two keyed tables that evict, and a hashed one in RAM."""
    rowwise = {"dim": 16, "sharding": "row_wise"}
    tables = {
        "user": rowwise | {"ttl_steps": 16, "min_count": 2},
        "item": rowwise | {"max_rows": 300},
        "slot": rowwise | {"rows": SLOTS, "ids": "direct", "storage": "host", "cache_rows": 1000},
    }
    return {
        "data": {"follow": {"poll_seconds": 0.2}, "label": "label", "dense": ["x"]},
        "tables": tables,
        "features": {name: {"table": name} for name in tables},
        "storage": {"host_gb": 0.1},
        "model": {"bottom": [16], "cross_rank": 8, "top": [16]},
        "train": {"batch_size": BATCH},
        "optimizer": {"sparse": {"name": "rowwise_adagrad"}, "dense": {"name": "adam"}},
        "cluster": {"address": "local", "workers": 2, "readers": 1, "device": "cpu"},
        "checkpoint": {"max_deltas": 2, "buffer_gb": 0.01},
        "publish": {"max_deltas": 6},
        "wandb": {"mode": "disabled"},
    }


def file_rows(number: int) -> pa.Table:
    """Return the rows of the stream's file of this number."""
    rng = np.random.default_rng(number)
    count = FILE_STEPS * BATCH
    users, items = number * DRIFT + rng.integers(WINDOW, size=(2, count))
    x = rng.normal(size=count)
    clicked = x + users % 2 - items % 2 > rng.logistic(size=count)
    rows = _inputs(users, items, rng.integers(SLOTS, size=count), x)
    return rows.append_column("label", pa.array(clicked.astype(np.int8)))


def probe(files: int) -> pa.Table:
    """Return rows to score that have every id of so many files, so a wrong row changes a score."""
    ids = files * DRIFT + WINDOW
    order = np.random.default_rng(0).permutation(max(ids, SLOTS))
    return _inputs(order % ids, order[::-1] % ids, order % SLOTS, np.sin(order))


def _inputs(users: np.ndarray, items: np.ndarray, slots: np.ndarray, x: np.ndarray) -> pa.Table:
    return pa.table({"user": [f"u{n}" for n in users], "item": items, "slot": slots, "x": x})


class Reply(NamedTuple):
    """A server's answer to one request."""

    version: int
    scores: np.ndarray

    @classmethod
    def of(cls, answer: Mapping[str, Any]) -> Self:
        return cls(answer["version"], np.array(answer["score"], np.float32))


class Client:
    """Sends one request again and again, on a thread, from its server's first answer on.

    Set `server` before a server is killed, to its successor or to None.
    """

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self.server: Server | None = None
        self.answering: Server | None = None  # the server that has given the last reply
        self.replies: list[Reply] = []
        self.failures: list[str] = []
        self._columns = columns
        self._ended = threading.Event()
        self._thread = threading.Thread(target=self._query, daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._ended.set()
        self._thread.join()

    def _query(self) -> None:
        while not self._ended.wait(REQUEST_SECONDS):
            if not (server := self.server):
                continue
            try:
                answer = server.predict(self._columns)
            except (OSError, http.client.HTTPException) as error:
                if server is self.server and server is self.answering:
                    self.failures.append(repr(error))
                continue
            if server is self.answering and answer["version"] < self.replies[-1].version:
                self.failures.append(f"version {answer['version']} came after a later one")
            self.replies.append(Reply.of(answer))
            self.answering = server
