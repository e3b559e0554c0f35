"""The server's application as a Ray Serve deployment, which `launch/serve.yaml` configures."""

import asyncio
import logging
from typing import Any

from ray import serve
from starlette.types import ASGIApp

from actors.serve.settings import TOKEN_VARIABLE, Settings
from trainer.core.errors import UserError


@serve.deployment
@serve.ingress()
class Replica:
    """One copy of the server, which follows the model's location by itself.

    It starts only once it has a version, so Serve sends no request to one that is still loading.
    """

    async def __init__(self, settings: Settings) -> None:  # type: ignore[misc]
        from actors.serve.app import Service  # here, as Serve's controller need not load torch

        token = settings.read_token()
        if token is None:
            raise UserError(
                "Under Ray Serve the server needs a token, as Serve's proxy listens on every "
                f"address by default. Set {TOKEN_VARIABLE} for `ray start` on each node, or give "
                "`token_file` in the application's args."
            )
        log = logging.getLogger("shardline.serve")
        log.parent = logging.getLogger("ray.serve")  # which writes the replica's log
        self._service = Service(settings, token)
        self._service.start()
        await asyncio.to_thread(self._service.updater.wait_for_first_version)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return self._service.app

    def __del__(self) -> None:
        if hasattr(self, "_service"):
            self._service.close()


def build(args: dict[str, Any]) -> serve.Application:
    """Make the application from the `args` in Serve's config, which are the keys of `Settings`."""
    settings = Settings.checked(lambda name: f"args.{name}", **args)
    return Replica.bind(settings)  # type: ignore[attr-defined]
