"""Requests that meet a server's updates."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.actors.serve.support import serving_here
from tests.support.command import wait_until
from tests.support.publishing import fresh_export, live, scores
from tests.support.samples import click_config, clicks, keyed, write_clicks

CLIENTS = 3
VERSIONS = 6


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_no_request_fails_or_mixes_two_versions(ranks, tmp_path, device):
    config = click_config(
        write_clicks(tmp_path / "clicks.parquet", 300, spread=5),
        run={"dir": str(tmp_path / "run")},
        publish={"dir": str(tmp_path / "model"), "max_deltas": 3},
        **keyed("device"),
    )
    rows = clicks(300, spread=5).select([*config.features, "price"]).slice(0, 50)
    ended = threading.Event()

    def ask():
        answers = []
        while not ended.wait(0.01):
            answers.append(server.predict(rows.to_pydict()))
        return answers

    def is_served(number):
        return server.health()["version"] == number

    with live(ranks, 1, config) as run:
        run.train(3).publish()
        checkpoints = {1: fresh_export(run.save())}
        with (
            serving_here(tmp_path / "model", device=device, threads=2) as server,
            ThreadPoolExecutor(CLIENTS) as pool,
        ):
            wait_until(lambda: is_served(1))
            clients = [pool.submit(ask) for _ in range(CLIENTS)]
            try:
                for number in range(2, VERSIONS + 1):
                    run.train(3).publish()
                    checkpoints[number] = fresh_export(run.save(), run.versions.program)
                    wait_until(lambda number=number: is_served(number))
            finally:
                ended.set()

    expected = {number: scores(export, rows) for number, export in checkpoints.items()}
    answers = [answer for client in clients for answer in client.result()]
    assert len({answer["version"] for answer in answers}) >= VERSIONS - 2
    for answer in answers:
        assert answer["score"] == pytest.approx(expected[answer["version"]], abs=1e-5)
    assert all(abs(expected[n] - expected[n + 1]).max() > 1e-3 for n in range(1, VERSIONS))
