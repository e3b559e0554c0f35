"""Sends a run through Ray's Jobs API, and follows it to its end."""

import asyncio
import logging
import os
import re
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import aiohttp
from ray.exceptions import AuthenticationError
from ray.job_submission import JobDetails, JobStatus, JobSubmissionClient

from launch.submit.bundle import CONFIG, bundle
from launch.submit.credentials import hidden
from launch.submit.environment import job_environment
from trainer.config import Config
from trainer.core.errors import RunError, UserError
from trainer.core.network import name_in_job

OUTAGE_SECONDS = 300
_JOB = {
    "PYTHONUNBUFFERED": "1",
    "RAY_JOB_STOP_WAIT_TIME_S": "600",  # Ray's 3 s would not let a stopped run save
}
_FAULTS = OSError, RuntimeError, aiohttp.ClientError, AuthenticationError


def submit(config: Config, address: str, included: list[str], with_secrets: bool) -> int:
    """Return the job's exit code."""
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
        theirs = bundle(config, included, Path(folder))
        for note in environment.notes:
            print(note, file=sys.stderr, flush=True)
        try:
            client = _client(address := address.rstrip("/"))
            job = client.submit_job(
                entrypoint=f"exec python -m launch train {CONFIG}",
                runtime_env={"working_dir": folder, "env_vars": _JOB | variables},
            )
        except _FAULTS as error:
            cause = hidden(str(error), secrets)
            raise UserError(f"--address: cannot submit to {address}. {cause:.600}") from None
    sent = ", ".join(["the config", *theirs, *environment.settings, *secrets])
    print(f"Job {job}, with {sent}.", flush=True)

    ways = "".join(f"\n  ray job {verb} {job} --address {address}" for verb in ("logs -f", "stop"))
    try:
        ended = _follow(client, job, lambda text: print(hidden(text, secrets), end="", flush=True))
    except KeyboardInterrupt:
        print(f"\nThe job goes on. To follow or to stop it:{ways}", file=sys.stderr)
        return 130
    except _FAULTS as error:
        cause = hidden(str(error), secrets)
        raise RunError(f"Lost touch with the job, which may go on: {cause:.300}{ways}") from None
    if ended.status == JobStatus.STOPPED:
        return 143
    if (code := ended.driver_exit_code) is None and ended.status != JobStatus.SUCCEEDED:
        raise RunError(hidden(f"The job has failed: {ended.message}", secrets))
    return 128 - code if code and code < 0 else code or 0


def _client(address: str) -> JobSubmissionClient:
    """Ray would prefer these variables to the address that it is given."""
    for name in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS"):
        os.environ.pop(name, None)
    return JobSubmissionClient(address)


def _follow(client: JobSubmissionClient, job: str, show: Callable[[str], None]) -> JobDetails:
    """Each connection gets the log from its start. Whole lines are shown, so a secret is too."""
    shown = 0
    heard_at = time.monotonic()

    async def tail() -> None:
        nonlocal shown
        passed = 0
        rest = ""
        async for chunk in client.tail_job_logs(job):
            lines, end, rest = (rest + chunk).rpartition("\n")
            show((lines + end)[max(shown - passed, 0) :])
            passed += len(lines + end)
            shown = max(shown, passed)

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
        except _FAULTS:
            if time.monotonic() - heard_at > OUTAGE_SECONDS:
                raise
            time.sleep(2)
