"""The server's ASGI application, which runs on uvicorn and under Ray Serve alike.

The event loop only checks the token and moves bytes, so it can refuse a request at once while the
scoring threads are busy. They parse, score and write the answer, all with one version of the model.
"""

import os
from collections.abc import Callable
from functools import partial

import torch
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route, Router

from actors.serve import json_columns, metrics, open_inference
from actors.serve.endpoint import JSON, Endpoint, Handler, has_token, json_response
from actors.serve.intake import Uploads, WorkQueue
from actors.serve.query import Query
from actors.serve.refusal import RefusedError
from actors.serve.settings import Settings
from actors.serve.updater import Updater
from trainer.core.errors import UserError
from trainer.publishing.subscriber import ModelSource, Version

PROTOCOL_VERSION = "2"  # of the Open Inference Protocol
GET = ("GET", "HEAD")
POST = ("POST",)

Work = Callable[[Request, bytearray, Version], Response]  # runs on a scoring thread


class Service:
    """One server: `app` answers requests, between `start` and `close`."""

    def __init__(self, settings: Settings, token: bytes | None) -> None:
        self._settings = settings
        self._token = token
        self._uploads = Uploads(settings)
        self._queue = WorkQueue(settings, _use_one_core)
        # On a GPU, a paused update could hold the lock that a request needs.
        idle = self._queue.idle if settings.device == "cpu" else None
        self.updater = Updater(ModelSource(settings.location, settings.device), _use_one_core, idle)
        self._metrics = metrics.ServerMetrics(self.updater, self._queue)
        self.app = self._application()

    def start(self) -> None:
        self._queue.start()
        self.updater.start()

    def close(self) -> None:
        self._queue.close()
        self.updater.stop()

    def _application(self) -> Router:
        models = ("/v2/models/{name}", "/v2/models/{name}/versions/{version}")
        table: list[tuple[tuple[str, ...], str, str, Handler]] = [
            (POST, "/predict", "predict", partial(self._columns, self._predict)),
            (POST, "/recommend", "recommend", partial(self._columns, self._recommend)),
            *((POST, f"{model}/infer", "infer", self._infer) for model in models),
            (GET, "/health", "health", self._health),
            (GET, "/ready", "ready", self._ready),
            (GET, "/metrics", "metrics", self._scrape),
            (GET, "/v2", "metadata", self._server_metadata),
            (GET, "/v2/health/live", "health", self._health),
            (GET, "/v2/health/ready", "ready", self._ready),
            *((GET, model, "metadata", self._model_metadata) for model in models),
            *((GET, f"{model}/ready", "metadata", self._ready) for model in models),
        ]
        endpoint = partial(Endpoint, token=self._token, metrics=self._metrics)
        routes = [
            Route(path, endpoint(name, methods, handler)) for methods, path, name, handler in table
        ]
        return Router(routes, redirect_slashes=False, default=endpoint("other", (), _not_found))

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

    async def _score(self, request: Request, work: Work) -> Response:
        """Refuse what can be refused unread, read the body, and wait for a thread to answer it."""
        self._version(request)
        self._queue.check_room()
        body = await self._uploads.read(request)
        return await self._queue.run(lambda: work(request, body, self._version(request)))

    async def _columns(self, work: Work, request: Request) -> Response:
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
        return json_response({"version": version.number} | query.predict().to_pydict())

    def _recommend(self, request: Request, body: bytearray, version: Version) -> Response:
        if not version.export.is_retrieval:
            raise UserError("This model ranks given candidates. Post them to /predict.")
        query = Query(version.export, self._settings)
        json_columns.read_columns(body, query)
        query.options |= request.query_params
        return json_response({"version": version.number} | query.recommend().to_pydict())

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
        if not has_token(request, self._token):
            return json_response({"status": status})
        return json_response(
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
        return json_response({"ready": True})

    async def _scrape(self, request: Request) -> Response:
        return Response(self._metrics.text(), media_type=metrics.CONTENT_TYPE)

    async def _server_metadata(self, request: Request) -> Response:
        return json_response(
            {"name": "shardline", "version": PROTOCOL_VERSION, "extensions": ["binary_tensor_data"]}
        )

    async def _model_metadata(self, request: Request) -> Response:
        version = self._version(request)
        name = self._settings.name
        return json_response(open_inference.model_metadata(name, version.number, version.export))


async def _not_found(request: Request) -> Response:
    message = "No such path. There are /predict, /recommend, /health, /ready, /metrics and /v2."
    raise RefusedError("not_found", message)


def _use_one_core() -> None:
    """Keep this thread's torch calls to one core, unless the user has chosen otherwise."""
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(1)
