"""Explains an object store's refusals of credentials, each with its remedy.

These errors have their own classes, so that a wrong key is never mistaken for a damaged file.
"""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from trainer.core.errors import UserError

ACCESS_DENIED = "AccessDenied"

_REMEDY = (
    "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY or, on a cluster, give the nodes a role or a "
    "cluster secret, or send your keys with `shardline submit --credentials`"
)
_RENEWAL = (
    "Renew them, and run the command again. On a cluster, a role on the nodes renews itself, and "
    "session keys from a cluster secret or from `shardline submit --credentials` do not"
)


@dataclass(frozen=True)
class _Refusal:
    code: str  # S3's error code
    aliases: str  # a regex of its other spellings, in pyarrow's and other stores' errors
    meaning: str
    remedy: str


_REFUSALS = (
    _Refusal(
        code="ExpiredToken",
        aliases="TokenRefreshRequired",
        meaning="the S3 credentials on {node} have expired",
        remedy=_RENEWAL,
    ),
    _Refusal(
        code="InvalidToken",
        aliases="InvalidTokenId|INVALID_CLIENT_TOKEN_ID",
        meaning="the session token on {node} is wrong or has expired",
        remedy=_RENEWAL,
    ),
    _Refusal(
        code="InvalidAccessKeyId",
        aliases="INVALID_ACCESS_KEY_ID",
        meaning="S3 does not know the access key on {node}, which is wrong, revoked or has expired",
        remedy=_REMEDY,
    ),
    _Refusal(
        code="SignatureDoesNotMatch",
        aliases="SIGNATURE_DOES_NOT_MATCH",
        meaning="the secret key on {node} does not belong to its access key",
        remedy=_REMEDY,
    ),
    _Refusal(
        code="RequestTimeTooSkewed",
        aliases="REQUEST_TIME_TOO_SKEWED",
        meaning="S3 refuses the signatures of {node}, whose clock is wrong",
        remedy="Set its clock",
    ),
)
_KEY_VARIABLES = (
    "AWS_ACCESS_KEY_ID",
    "AWS_PROFILE",
    "AWS_SHARED_CREDENTIALS_FILE",
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
)


class NoAccess(UserError):
    """A store's address or credentials are wrong. That says nothing about any file."""


class Denied(NoAccess, OSError):
    """`NoAccess` as a call to the store raises it. Its message is only the reason, with no path."""


@contextmanager
def suppress_damage(*others: type[Exception]) -> Iterator[None]:
    """Suppress the `UserError`, and any `others`, of an unreadable file, but never `NoAccess`."""
    try:
        yield
    except Exception as error:
        if isinstance(error, NoAccess) or not isinstance(error, (UserError, *others)):
            raise


def denial(error: OSError) -> str | None:
    """Return the reason and the remedy, if the store has refused this process's credentials."""
    node = socket.gethostname()
    for refusal in _REFUSALS:
        if _has_code(error, f"{refusal.code}|{refusal.aliases}"):
            return f"{refusal.meaning.format(node=node)} ({refusal.code}). {refusal.remedy}"
    if not _has_code(error, f"{ACCESS_DENIED}|ACCESS_DENIED"):
        return None
    if any(map(os.environ.get, _KEY_VARIABLES)) or (Path.home() / ".aws").exists():
        return (
            f"the S3 credentials on {node} do not allow it ({ACCESS_DENIED}). Let them list and "
            f"read there, and in a run's folder also write and delete, or use others. {_REMEDY}"
        )
    # Only the AWS SDK knows whether the machine has a role.
    return f"{node} has no S3 key, and no role that allows it ({ACCESS_DENIED}). {_REMEDY}"


def is_unexplained(error: OSError) -> bool:
    """Return whether this is a refused HEAD request, whose response has no body to say why."""
    refused = r"AWS Error (ACCESS_DENIED|UNKNOWN \(HTTP status 400\)) during Head"
    return bool(re.search(refused, str(error)))


def _has_code(error: OSError, codes: str) -> bool:
    return bool(re.search(rf"(AWS Error |ExceptionName: |<Code>)({codes})\b", str(error)))
