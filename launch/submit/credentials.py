"""Finds the submitter's keys for W&B and S3, which go to a job only with `--credentials`."""

import configparser
import netrc
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from urllib.parse import urlsplit

from trainer.core.errors import UserError

WANDB_KEY = "WANDB_API_KEY"
_KEY_PAIR = ("AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY")
_SESSION_TOKEN = "AWS_SESSION_TOKEN"
# The first is the AWS CLI's. Tools for single sign-on export the others, or save them in a profile.
_EXPIRY_NAMES = (
    "AWS_CREDENTIAL_EXPIRATION",
    "AWS_SESSION_EXPIRATION",
    "X_SECURITY_TOKEN_EXPIRES",
    "AWS_EXPIRATION",
    "EXPIRATION",
)


@dataclass(frozen=True)
class Credentials:
    """One service's secrets as environment variables, and what their owner should know of them."""

    variables: dict[str, str] = field(repr=False)
    note: str


def wandb_key() -> Credentials | None:
    """Return the exported key, or else the one that `wandb login` has saved."""
    if key := os.environ.get(WANDB_KEY):
        return Credentials({WANDB_KEY: key}, "from the environment. It lasts until you revoke it.")
    host = urlsplit(os.environ.get("WANDB_BASE_URL") or "https://api.wandb.ai").netloc
    path = os.environ.get("NETRC") or str(Path.home() / ".netrc")
    try:
        entry = netrc.netrc(path).hosts.get(host)
    except FileNotFoundError:
        return None
    except (netrc.NetrcParseError, OSError, UnicodeError):
        raise _unreadable(path) from None
    if not entry:
        return None
    _login, _account, password = entry
    if not password:
        return None
    return Credentials({WANDB_KEY: password}, f"from {path}. It lasts until you revoke it.")


def aws_keys() -> Credentials | None:
    """Return the exported keys, or else those that `aws configure` has saved."""
    if any(os.environ.get(name) for name in _KEY_PAIR):
        return _checked_aws_keys(os.environ, "the environment")
    path = os.environ.get("AWS_SHARED_CREDENTIALS_FILE") or str(Path.home() / ".aws/credentials")
    profile = os.environ.get("AWS_PROFILE") or "default"
    profiles = configparser.RawConfigParser()
    try:
        profiles.read(path, "utf-8-sig")
    except (configparser.Error, UnicodeError):
        raise _unreadable(path) from None
    entries = profiles.items(profile) if profiles.has_section(profile) else []
    saved = {name.upper(): value for name, value in entries}
    if any(saved.get(name) for name in _KEY_PAIR):
        return _checked_aws_keys(saved, f"the profile {profile!r} in {path}")
    if os.environ.get("AWS_PROFILE"):
        raise UserError(
            f"AWS_PROFILE: {path} has no keys for {profile!r}. Export the keys that `aws configure "
            "export-credentials --format env` prints, or leave out --credentials."
        )
    return None


def _checked_aws_keys(found: Mapping[str, str], source: str) -> Credentials:
    """Return S3's keys with a note on their lifetime. Refuse them if incomplete or expired."""
    for name in _KEY_PAIR:
        if not found.get(name):
            raise UserError(f"--credentials: {source} has only half of S3's keys. Add {name}.")
    variables = {name: found[name] for name in (*_KEY_PAIR, _SESSION_TOKEN) if found.get(name)}
    if _SESSION_TOKEN not in variables:
        lifetime = "They last until you revoke them."
    elif expiry := _expiry(found):
        when = f"{expiry.astimezone(UTC):%Y-%m-%d %H:%M} UTC"
        minutes = (expiry - datetime.now(UTC)).total_seconds() / 60
        if minutes <= 0:
            raise UserError(
                f"--credentials: S3's keys from {source} expired at {when}. Renew them, or leave "
                "out --credentials if the nodes have a role."
            )
        lifetime = f"They expire at {when}, in {minutes:.0f} min, and then every save fails."
    else:
        lifetime = (
            "They are a session's keys, and their expiry is unknown. It is often an hour, and then "
            "every save fails."
        )
    return Credentials(variables, f"from {source}. They override the nodes' own role. {lifetime}")


def _expiry(found: Mapping[str, str]) -> datetime | None:
    """Return when a session's keys expire, if that is known.

    A time with no zone counts as unknown, as some tools mean UTC by it and others local time.
    """
    for name in _EXPIRY_NAMES:
        with suppress(KeyError, ValueError):
            expiry = datetime.fromisoformat(found[name])
            if expiry.tzinfo:
                return expiry
    return None


def _unreadable(path: str) -> UserError:
    """Make the error without the parser's own message, which would quote the file's secrets."""
    return UserError(f"{path} cannot be read. Mend it, or leave out --credentials.")
