"""What every request goes through: the token's check, the answers to errors, and the metrics."""

import hmac
import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

import msgspec
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from actors.serve.metrics import ServerMetrics
from actors.serve.refusal import STATUSES, Reason, RefusedError
from trainer.core.errors import UserError

JSON = "application/json"
CLIENT_LEFT = 499  # nginx's status for it, which only the metrics see
PROBES = ("health", "ready")  # the endpoints that need no token

Handler = Callable[[Request], Awaitable[Response]]

log = logging.getLogger("shardline.serve")


@dataclass(frozen=True)
class Endpoint:
    """The ASGI application of one path. It stands in for Starlette's slower stack of middleware."""

    name: str  # in the metrics
    methods: tuple[str, ...]  # empty for any
    handler: Handler
    token: bytes | None
    metrics: ServerMetrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        began = time.perf_counter()
        response = await self._respond(Request(scope, receive))
        await response(scope, receive, send)
        self.metrics.count_request(self.name, response.status_code, time.perf_counter() - began)

    async def _respond(self, request: Request) -> Response:
        if self.name not in PROBES and not has_token(request, self.token):
            message = "Send the header `Authorization: Bearer TOKEN`."
            return self._refusal("no_token", message, {"WWW-Authenticate": "Bearer"})
        if self.methods and request.method not in self.methods:
            allowed = ", ".join(self.methods)
            return self._refusal("wrong_method", f"This path takes {allowed}.", {"Allow": allowed})
        try:
            return await self.handler(request)
        except RefusedError as refusal:
            headers = {"Retry-After": "1"} if STATUSES[refusal.reason] == 503 else {}
            return self._refusal(refusal.reason, str(refusal), headers)
        except UserError as error:
            return self._refusal("bad_request", str(error), {})
        except ClientDisconnect:
            return Response(status_code=CLIENT_LEFT)
        except Exception:
            log.exception("A request to %s failed.", self.name)
            return json_response({"error": "The server failed. Its log says why."}, 500)

    def _refusal(self, reason: Reason, message: str, headers: dict[str, str]) -> Response:
        self.metrics.count_refusal(reason)
        response = json_response({"error": message}, STATUSES[reason])
        response.headers.update(headers)
        return response


def has_token(request: Request, token: bytes | None) -> bool:
    """Return whether a request may see everything. Any may, if the server has no token."""
    if token is None:
        return True
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    is_right = hmac.compare_digest(given.strip().encode("latin-1"), token)
    return is_right and scheme.lower() == "bearer"


def json_response(content: dict[str, Any], status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type=JSON)
