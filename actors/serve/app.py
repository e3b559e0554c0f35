"""The server's ASGI application, which runs on uvicorn and under Ray Serve alike.

The event loop only checks the token and moves bytes, so it can refuse a request at once while the
scoring threads are busy. They parse, score and write the answer, all with one version of the model.
"""

import hmac
import logging
import os
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

import msgspec
import torch
from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from actors.serve import json_columns, metrics, open_inference
from actors.serve.intake import Uploads, WorkQueue
from actors.serve.query import Query
from actors.serve.refusal import STATUSES, Reason, RefusedError
from actors.serve.settings import Settings
from actors.serve.updater import Updater
from trainer.core.errors import UserError
from trainer.publishing.subscriber import ModelSource, Version

JSON = "application/json"
PROTOCOL_VERSION = "2"  # of the Open Inference Protocol
CLIENT_LEFT = 499  # nginx's status for it, which only the metrics see
PROBES = ("health", "ready")  # the endpoints that need no token
REFUSAL_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 503: {"Retry-After": "1"}}

Handler = Callable[[Request], Awaitable[Response]]

log = logging.getLogger("shardline.serve")


class Service:
    """One server: `app` answers requests, between `start` and `close`."""

    def __init__(self, settings: Settings, token: bytes | None) -> None:
        self._settings = settings
        self._token = token
        self.updater = Updater(ModelSource(settings.location, settings.device), _use_one_core)
        self._uploads = Uploads(settings)
        self._queue = WorkQueue(settings, _use_one_core)
        self._metrics = metrics.ServerMetrics(self.updater, self._queue)
        self.app = self._application()

    def start(self) -> None:
        self.updater.start()

    def close(self) -> None:
        self._queue.close()
        self.updater.stop()

    def _application(self) -> Starlette:
        models = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
        table: list[tuple[str, str, str, Handler]] = [
            ("POST", "/predict", "predict", partial(self._columns, self._predict)),
            ("POST", "/recommend", "recommend", partial(self._columns, self._recommend)),
            *(("POST", f"{model}/infer", "infer", self._infer) for model in models),
            ("GET", "/health", "health", self._health),
            ("GET", "/ready", "ready", self._ready),
            ("GET", "/metrics", "metrics", self._scrape),
            ("GET", "/v2", "metadata", self._server_metadata),
            ("GET", "/v2/health/live", "health", self._health),
            ("GET", "/v2/health/ready", "ready", self._ready),
            *(("GET", model, "metadata", self._model_metadata) for model in models),
            *(("GET", f"{model}/ready", "metadata", self._ready) for model in models),
        ]
        routes = [
            Route(path, self._guarded(endpoint, handler), methods=[method])
            for method, path, endpoint, handler in table
        ]
        unrouted = self._guarded("other", self._unrouted)

        async def on_unrouted(request: Request, error: Exception) -> Response:
            request.state.allowed = (getattr(error, "headers", None) or {}).get("Allow")
            response = await unrouted(request)
            if response.status_code == 405:
                response.headers["Allow"] = request.state.allowed
            return response

        app = Starlette(routes=routes, exception_handlers={404: on_unrouted, 405: on_unrouted})
        app.router.redirect_slashes = False
        return app

    def _guarded(self, endpoint: str, handler: Handler) -> Handler:
        """Put the token's check before a handler, and the errors' answers and metrics after it."""

        async def guarded(request: Request) -> Response:
            began = time.perf_counter()
            try:
                if endpoint not in PROBES and not self._is_trusted(request):
                    raise RefusedError("no_token", "Send the header `Authorization: Bearer TOKEN`.")
                response = await handler(request)
            except RefusedError as refusal:
                response = self._refusal(refusal.reason, str(refusal))
            except UserError as error:
                response = self._refusal("bad_request", str(error))
            except ClientDisconnect:
                response = Response(status_code=CLIENT_LEFT)
            except Exception:
                log.exception("A request to %s failed.", endpoint)
                response = _json({"error": "The server failed. Its log says why."}, 500)
            self._metrics.count_request(endpoint, response.status_code, time.perf_counter() - began)
            return response

        return guarded

    def _is_trusted(self, request: Request) -> bool:
        if self._token is None:
            return True
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(token.strip().encode("latin-1"), self._token)
        return is_right and scheme.lower() == "bearer"

    def _refusal(self, reason: Reason, message: str) -> Response:
        self._metrics.count_refusal(reason)
        response = _json({"error": message}, STATUSES[reason])
        response.headers.update(REFUSAL_HEADERS.get(response.status_code, {}))
        return response

    async def _unrouted(self, request: Request) -> Response:
        if request.state.allowed:
            raise RefusedError("wrong_method", f"This path takes {request.state.allowed}.")
        raise RefusedError(
            "not_found",
            "No such path. There are /predict, /recommend, /health, /ready, /metrics and /v2.",
        )

    def _version(self, request: Request) -> Version:
        """Return the version that is being served, if the request's path names no other."""
        name = request.path_params.get("name", self._settings.name)
        if name != self._settings.name:
            raise RefusedError("not_found", f"The model's name is {self._settings.name!r}.")
        version = self.updater.source.current
        if version is None:
            raise RefusedError("not_ready", "The model's first version has not been loaded yet.")
        if request.path_params.get("version", str(version.number)) != str(version.number):
            raise RefusedError("not_found", f"Only version {version.number} is being served.")
        return version

    async def _score(
        self, request: Request, work: Callable[[Request, bytearray, Version], Response]
    ) -> Response:
        """Refuse what can be refused unread, read the body, and wait for a thread to answer it."""
        self._version(request)
        self._queue.check_room()
        body = await self._uploads.read(request)
        return await self._queue.run(lambda: work(request, body, self._version(request)))

    async def _columns(
        self, work: Callable[[Request, bytearray, Version], Response], request: Request
    ) -> Response:
        given = request.headers.get("content-type", JSON).partition(";")[0]
        if given.strip().lower() != JSON:
            raise RefusedError(
                "wrong_content_type", f"Send JSON, with the header `Content-Type: {JSON}`."
            )
        return await self._score(request, work)

    def _predict(self, request: Request, body: bytearray, version: Version) -> Response:
        if version.export.is_retrieval:
            raise UserError("This model retrieves items. Post to /recommend.")
        query = Query(version.export, self._settings)
        json_columns.read_columns(body, query)
        return _json({"version": version.number} | query.predict().to_pydict())

    def _recommend(self, request: Request, body: bytearray, version: Version) -> Response:
        if not version.export.is_retrieval:
            raise UserError("This model ranks given candidates. Post them to /predict.")
        query = Query(version.export, self._settings)
        json_columns.read_columns(body, query)
        query.options |= request.query_params
        return _json({"version": version.number} | query.recommend().to_pydict())

    async def _infer(self, request: Request) -> Response:
        return await self._score(request, self._answer_tensors)

    def _answer_tensors(self, request: Request, body: bytearray, version: Version) -> Response:
        json_length = request.headers.get(open_inference.HEADER_LENGTH)
        query = Query(version.export, self._settings)
        answer = open_inference.infer(body, json_length, query, version.number)
        if answer.json_length is None:
            return Response(answer.body, media_type=JSON)
        headers = {open_inference.HEADER_LENGTH: str(answer.json_length)}
        return Response(answer.body, headers=headers, media_type="application/octet-stream")

    async def _health(self, request: Request) -> Response:
        """Answer 200 whatever the model's state, as a restart would cure nothing."""
        version = self.updater.source.current
        problem = self.updater.problem
        status = "waiting" if version is None else "behind" if problem else "ok"
        if not self._is_trusted(request):
            return _json({"status": status})
        return _json(
            {
                "status": status,
                "version": version and version.number,
                "step": version and version.export.step,
                "newest": self.updater.source.newest,
                "problem": problem,
            }
        )

    async def _ready(self, request: Request) -> Response:
        self._version(request)
        return _json({"ready": True})

    async def _scrape(self, request: Request) -> Response:
        return Response(self._metrics.text(), media_type=metrics.CONTENT_TYPE)

    async def _server_metadata(self, request: Request) -> Response:
        return _json(
            {"name": "shardline", "version": PROTOCOL_VERSION, "extensions": ["binary_tensor_data"]}
        )

    async def _model_metadata(self, request: Request) -> Response:
        version = self._version(request)
        name = self._settings.name
        return _json(open_inference.model_metadata(name, version.number, version.export))


def _json(content: dict[str, Any], status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type=JSON)


def _use_one_core() -> None:
    """Keep this thread's torch calls to one core, unless the user has chosen otherwise."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
