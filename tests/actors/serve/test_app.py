"""The token, the limits that protect the server, and what it says about itself."""

import json
import select
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from unittest.mock import patch

import pytest

from actors.serve.intake import UPLOAD_BODIES
from tests.actors.serve.support import (
    REQUEST,
    begin_upload,
    held_scoring,
    is_closed,
    serving_here,
    wait_for_queue,
)
from tests.support.command import wait_until
from tests.support.server import TOKEN, Client
from trainer.publishing.subscriber import ModelSource
from trainer.serving.export import Export


@pytest.fixture(scope="module")
def small(ranker):
    with serving_here(ranker, max_queue=2, max_body_mb=0.001, max_connections=24) as client:
        yield client


@pytest.mark.parametrize("token", [None, TOKEN[:-1], TOKEN + "x", "é" * len(TOKEN)])
def test_without_the_token_only_the_probes_answer(server, token):
    stranger = Client(server.port, token)
    for path in ("/predict", "/recommend", "/v2/models/model/infer"):
        stranger.post(path, REQUEST).refusal(401)
    for path in ("/metrics", "/v2", "/v2/models/model", "/v2/models/model/ready", "/other"):
        assert stranger.get(path).headers["WWW-Authenticate"] == "Bearer"
    for path in ("/health", "/v2/health/live"):
        assert stranger.get(path).answer() == {"status": "ok"}
    for path in ("/ready", "/v2/health/ready"):
        assert stranger.get(path).answer() == {"ready": True}


def test_health_tells_the_version_to_whoever_has_the_token(server):
    assert server.health() == {
        "status": "ok",
        "version": 1,
        "step": 5,
        "newest": 1,
        "problem": None,
    }


def test_metrics_count_requests_and_take_no_label_from_them(server):
    counted = [
        ("shardline_requests_total", {"endpoint": "predict", "status": "200"}),
        ("shardline_request_seconds_count", {"endpoint": "predict"}),
        ("shardline_refusals_total", {"reason": "bad_request"}),
        ("shardline_requests_total", {"endpoint": "other", "status": "404"}),
        ("shardline_refusals_total", {"reason": "wrong_method"}),
    ]
    before = [server.metric(name, **labels) for name, labels in counted]
    server.predict(REQUEST)
    server.post("/predict", {"zebra": 1}).refusal()
    assert "/predict" in server.get("/zebra").refusal(404)
    assert "'model'" in server.get("/v2/models/zebra").refusal(404)
    assert server.get("/predict").headers["Allow"] == "POST"
    assert [server.metric(name, **labels) - 1 for name, labels in counted] == before
    assert b"zebra" not in server.get("/metrics").body
    assert server.metric("shardline_model_version") == 1
    assert server.metric("shardline_model_age_seconds") > 0


def test_a_fault_in_the_server_is_a_500_that_only_the_log_explains(server, expected):
    with (
        patch.object(Export, "predict", side_effect=KeyError("inner detail")),
        patch("actors.serve.endpoint.log") as log,
    ):
        assert "inner detail" not in server.post("/predict", REQUEST).refusal(500)
    log.exception.assert_called_once()
    assert server.predict(REQUEST)["score"] == expected


def test_an_update_that_crashes_is_reported_and_tried_again(server, expected):
    with patch.object(ModelSource, "refresh", side_effect=MemoryError("no room")):
        wait_until(lambda: server.health()["problem"] == "MemoryError: no room")
        assert server.predict(REQUEST)["score"] == expected
    wait_until(lambda: server.health()["status"] == "ok")


def test_a_body_that_is_announced_as_too_large_is_refused_unread(small):
    reply = small.request("POST", "/predict", headers={"Content-Length": str(10**12)})
    assert "limit of 1,000 bytes" in reply.refusal(413)


def test_a_chunked_body_is_held_to_the_same_limit(small, expected):
    body = json.dumps(REQUEST).encode().ljust(1000)
    assert small.post("/predict", iter([body[:9], body[9:]])).answer()["score"] == expected
    assert "limit of 1,000 bytes" in small.post("/predict", iter([body, b" "])).refusal(413)


def test_a_full_queue_refuses_while_the_model_is_busy_and_answers_what_it_took(small, expected):
    with ThreadPoolExecutor(3) as pool:
        late, rest = begin_upload(small)
        with closing(late), held_scoring():
            taken = [pool.submit(small.predict, REQUEST) for _ in range(3)]
            wait_for_queue(small, 3)
            refused = small.post("/predict", REQUEST)
            assert "queue is full" in refused.refusal(503)
            assert refused.headers["Retry-After"] == "1"
            late.send(rest)
            assert late.getresponse().status == 503
            assert small.health()["status"] == "ok"
        assert [future.result()["score"] for future in taken] == [expected] * 3
    wait_for_queue(small, 0)


def test_stalled_uploads_hold_no_place_in_the_queue_and_the_oldest_gives_up_its_memory(
    small, expected
):
    body = json.dumps(REQUEST).encode().ljust(1000)
    with ExitStack() as stack:
        stalled = [begin_upload(small, body) for _ in range(UPLOAD_BODIES)]
        for connection, _ in stalled:
            stack.callback(connection.close)
        assert small.predict(REQUEST)["score"] == expected
        (oldest, _), *_, (newest, rest) = stalled
        assert oldest.getresponse().status == 503
        newest.send(rest)
        assert json.load(newest.getresponse())["score"] == expected
    wait_until(lambda: small.metric("shardline_requests_total", status="499") == UPLOAD_BODIES - 2)


def test_a_body_that_never_ends_gets_a_408(ranker):
    with (
        serving_here(ranker, read_seconds=0.05) as client,
        closing(begin_upload(client)[0]) as connection,
    ):
        assert connection.getresponse().status == 408


def test_silent_connections_make_way_for_new_ones_but_a_request_being_scored_stays(small, expected):
    with ThreadPoolExecutor(1) as pool, ExitStack() as stack:
        with held_scoring():
            scored = pool.submit(small.predict, REQUEST)
            wait_for_queue(small, 1)
            address = "127.0.0.1", small.port
            silent = [stack.enter_context(socket.create_connection(address)) for _ in range(30)]
            assert small.health()["status"] == "ok"
            assert is_closed(silent[0])
            assert not select.select(silent[-10:], [], [], 0)[0]
        assert scored.result()["score"] == expected


def test_headers_that_never_end_are_cut_off(small):
    with socket.create_connection(("127.0.0.1", small.port), timeout=120) as connection:
        connection.sendall(b"GET /health HTTP/1.1\r\nLong: ".ljust(65_537, b"a"))
        assert connection.recv(1000).startswith(b"HTTP/1.1 400")


def test_a_client_that_piles_up_requests_without_reading_is_cut_off(small):
    with socket.create_connection(("127.0.0.1", small.port), timeout=120) as connection:
        connection.sendall(b"GET /ready HTTP/1.1\r\n\r\n" * 200)
        assert is_closed(connection)
