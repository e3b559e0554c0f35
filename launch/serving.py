"""The `serve` command. It only reads its flags, and leaves the work to `actors.serve`."""

from typing import Annotated, Any

from typer import Argument, Option

from actors.serve.settings import TOKEN_VARIABLE, Settings
from launch.flags import as_flag

DEFAULTS = Settings(location="none")


def _limit(text: str, **more: Any) -> Any:
    return Option(help=text, rich_help_panel="Limits", **more)


def serve(
    location: Annotated[
        str, Argument(help="An export, or a run's publish.dir.", metavar="LOCATION")
    ],
    host: Annotated[
        str, Option(help="Any but a loopback address needs a token.", metavar="ADDRESS")
    ] = "127.0.0.1",
    port: Annotated[int, Option(help="0 takes a free one.", min=0, max=65535)] = 8080,
    token_file: Annotated[
        str | None, Option(help=f"Has the token. Default: ${TOKEN_VARIABLE}.", metavar="FILE")
    ] = None,
    name: Annotated[
        str, Option(help="The model's, in the Open Inference Protocol.")
    ] = DEFAULTS.name,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = DEFAULTS.device,
    threads: Annotated[int, Option(help="Requests that are scored at once.")] = DEFAULTS.threads,
    max_body_mb: Annotated[float, _limit("Of a request.")] = DEFAULTS.max_body_mb,
    max_rows: Annotated[
        int, _limit("Candidates in a request, or recommended items in an answer.")
    ] = DEFAULTS.max_rows,
    max_top: Annotated[int, _limit("Recommended items for a row.")] = DEFAULTS.max_top,
    max_queue: Annotated[int, _limit("Requests that wait for a thread.")] = DEFAULTS.max_queue,
    max_connections: Annotated[int, _limit("One more ends the longest idle one.", min=1)] = 512,
    read_seconds: Annotated[float, _limit("For a body to arrive.")] = DEFAULTS.read_seconds,
) -> None:
    """Answer HTTP requests with a model's scores, and follow its new versions."""
    flags = locals()
    settings = Settings.checked(as_flag, **{key: flags[key] for key in Settings.model_fields})
    from actors.serve import server

    server.serve(settings, host, port, max_connections)
