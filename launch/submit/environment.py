"""Chooses the environment variables that go from the submitter to a job.

A Ray job inherits none by itself. Settings of W&B, S3, NCCL and Gloo are passed on, and secrets
only with `--credentials`, as Ray stores them with the job.
"""

import os
import re
from dataclasses import dataclass, field

from launch.submit.credentials import WANDB_KEY, Credentials, aws_keys, wandb_key
from trainer.config import Config
from trainer.core import network
from trainer.core.errors import UserError

_WANDB = ("WANDB_MODE", "WANDB_ENTITY")
_AWS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_REGION", "AWS_DEFAULT_REGION")


@dataclass
class JobEnvironment:
    """What a job is sent, and the lines that tell the user so beforehand."""

    settings: dict[str, str] = field(default_factory=dict)
    secrets: dict[str, str] = field(default_factory=dict, repr=False)
    notes: list[str] = field(default_factory=list)


def job_environment(config: Config, address: str, with_secrets: bool) -> JobEnvironment:
    """Gather the variables that this run has a use for. `address` is where they will be sent."""
    is_online = config.wandb.mode_in(os.environ) == "online"
    uses_s3 = _uses_s3(config)
    job = JobEnvironment()
    wandb_names = (*_WANDB, "WANDB_BASE_URL") if is_online else _WANDB
    keys = _add_settings(job, wandb_names, with_secrets)
    if uses_s3:
        keys += _add_settings(job, _AWS, with_secrets)
    _add_collective_settings(job)

    # For each service in use: how to find its keys here, and what the cluster needs without them.
    services = []
    if uses_s3:
        services.append((aws_keys, "a role or keys for S3 on every node"))
    if is_online:
        services.append((wandb_key, f"{WANDB_KEY} on the head, or else W&B logs offline"))
    needs = []
    for find_keys, need in services:
        found = find_keys() if with_secrets else None
        if found:
            keys.append(found)
        else:
            needs.append(need)
    if keys:
        _add_secrets(job, keys, address)
    if needs:
        reason = "Not all keys were found here" if with_secrets else "No keys are sent"
        job.notes.append(f"{reason}, so the cluster needs {', and '.join(needs)}.")
    return job


def _uses_s3(config: Config) -> bool:
    locations = (*config.inputs, *config.folders.items())
    return any(location.startswith("s3://") for _, location in locations)


def _add_settings(
    job: JobEnvironment, names: tuple[str, ...], with_secrets: bool
) -> list[Credentials]:
    """Add these variables to the job's settings, and return those that count as secrets instead.

    A URL counts as a secret if it has a user, a password or a query.
    """
    keys = []
    for name in names:
        value = os.environ.get(name)
        if not value:
            continue
        is_secret = "_URL" in name and re.search("[@?#]", value)
        if not is_secret:
            job.settings[name] = value
        elif with_secrets:
            keys.append(Credentials({name: value}, "from the environment. It may hold a password."))
        else:
            raise UserError(
                f"{name} may hold a password or a token, which Ray would keep with the job. Take "
                "that out of the URL, unset it, or add --credentials."
            )
    return keys


def _add_collective_settings(job: JobEnvironment) -> None:
    """Add the settings of NCCL and Gloo, except those that suit only this machine."""
    for name, value in sorted(network.settings(os.environ).items()):
        if not value:
            continue
        is_loopback = name in network.INTERFACES and re.fullmatch(r"=?lo\d*", value)
        if is_loopback or name in network.NEVER_SHARED:
            job.notes.append(f"{name}={value} is not sent, as it suits only a single machine.")
            continue
        job.settings[name] = value
        if network.name_in_job(name) != name:
            job.notes.append(
                f"{name}={value} is sent, for the nodes that have no value of their own. If it is "
                "meant for this machine, unset it."
            )


def _add_secrets(job: JobEnvironment, keys: list[Credentials], address: str) -> None:
    """Add the keys to the job, with notes on who will be able to read them."""
    for found in keys:
        job.secrets |= found.variables
        job.notes.append(f"Sending {', '.join(found.variables)}, {found.note}")
    exposure = (
        "Ray keeps them with the job, even once it has ended. Whoever may use this cluster's API "
        "or log in to its nodes can read them."
    )
    if address.startswith("http://"):
        exposure += " Over http:// they travel unencrypted, unless that is a tunnel."
    job.notes.append(exposure)
