"""Sends a run through Ray's Jobs API, and follows it to its end."""

import asyncio
import logging
import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

from launch.submit.bundle import CONFIG, bundle
from launch.submit.environment import job_environment
from trainer.config import Config
from trainer.core.errors import RunError, UserError
from trainer.core.network import name_in_job
from trainer.io.masking import mask_secrets

OUTAGE_SECONDS = 300  # how long to keep reconnecting to a dashboard that does not answer
_JOB_VARIABLES = {
    "PYTHONUNBUFFERED": "1",
    "RAY_JOB_STOP_WAIT_TIME_S": "600",  # Ray's 3 s would not let a stopped run save
}
_CLIENT_ERRORS = OSError, RuntimeError, aiohttp.ClientError, AuthenticationError


def submit(config: Config, address: str, included: list[str], with_secrets: bool) -> int:
    """Submit the run to the dashboard at `address`, print its log, and return its exit code.

    `included` has further files to send. Interrupting this leaves the job running.
    """
    if not re.fullmatch(r"https?://[^@?]+", address):
        raise UserError(
            "--address: give the URL of Ray's dashboard, as http://HEAD:8265, with no password."
        )
    environment = job_environment(config, address, with_secrets)
    secrets = environment.secrets
    variables = {name_in_job(name): value for name, value in environment.settings.items()}
    variables |= secrets
    logging.getLogger("ray").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory(prefix="shardline-") as folder:
        user_files = bundle(config, included, Path(folder))
        for note in environment.notes:
            print(note, file=sys.stderr, flush=True)
        address = address.rstrip("/")
        try:
            client = _client(address)
            job = client.submit_job(
                entrypoint=f"exec python -m launch train {CONFIG}",
                runtime_env={"working_dir": folder, "env_vars": _JOB_VARIABLES | variables},
            )
        except _CLIENT_ERRORS as error:
            cause = mask_secrets(str(error), secrets)
            raise UserError(f"--address: cannot submit to {address}. {cause:.600}") from None
    sent = ", ".join(["the config", *user_files, *environment.settings, *secrets])
    print(f"Job {job}, with {sent}.", flush=True)

    commands = "".join(
        f"\n  ray job {verb} {job} --address {address}" for verb in ("logs -f", "stop")
    )
    try:
        ended = _follow(
            client, job, lambda text: print(mask_secrets(text, secrets), end="", flush=True)
        )
    except KeyboardInterrupt:
        print(f"\nThe job goes on. To follow or to stop it:{commands}", file=sys.stderr)
        return 128 + signal.SIGINT
    except _CLIENT_ERRORS as error:
        cause = mask_secrets(str(error), secrets)
        raise RunError(
            f"Lost touch with the job, which may go on: {cause:.300}{commands}"
        ) from None
    return _exit_code(ended, secrets)


def _exit_code(ended: JobDetails, secrets: dict[str, str]) -> int:
    """Return an ended job's code as a shell would, with 128 added to a signal's number."""
    if ended.status == JobStatus.STOPPED:
        return 128 + signal.SIGTERM
    code = ended.driver_exit_code
    if code is None:
        if ended.status != JobStatus.SUCCEEDED:
            raise RunError(mask_secrets(f"The job has failed: {ended.message}", secrets))
        return 0
    return 128 - code if code < 0 else code


def _client(address: str) -> JobSubmissionClient:
    """Connect to `address`, having unset the variables that Ray would prefer to it."""
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        os.environ.pop(name, None)
    return JobSubmissionClient(address)


def _follow(client: JobSubmissionClient, job: str, show: Callable[[str], None]) -> JobDetails:
    """Show the job's log until it ends, reconnecting as needed, and return its final details.

    Each connection gets the log from its start, so what has been shown is skipped. Only whole lines
    go to `show`, as a secret that was cut in two could not be redacted.
    """
    shown = 0  # characters, over all connections
    heard_at = time.monotonic()

    async def tail() -> None:
        nonlocal shown
        received = 0  # characters of whole lines, on this connection
        unfinished = ""
        async for chunk in client.tail_job_logs(job):
            before, newline, unfinished = (unfinished + chunk).rpartition("\n")
            lines = before + newline
            show(lines[max(shown - received, 0) :])
            received += len(lines)
            shown = max(shown, received)

    while True:
        try:
            details = client.get_job_info(job)
            heard_at = time.monotonic()
            if details.status.is_terminal():
                show(client.get_job_logs(job)[shown:])
                return details
            try:
                asyncio.run(tail())
            finally:
                heard_at = time.monotonic()
        except _CLIENT_ERRORS:
            if time.monotonic() - heard_at > OUTAGE_SECONDS:
                raise
            time.sleep(2)
