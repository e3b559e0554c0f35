"""S3's refusals of credentials, in words and with the remedy."""

import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager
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
# S3's code, its other spellings in pyarrow's and other stores' errors, what it means, the remedy.
_REFUSALS = (
    (
        "ExpiredToken",
        "TokenRefreshRequired",
        "the S3 credentials on {node} have expired",
        _RENEWAL,
    ),
    (
        "InvalidToken",
        "InvalidTokenId|INVALID_CLIENT_TOKEN_ID",
        "the session token on {node} is wrong or has expired",
        _RENEWAL,
    ),
    (
        "InvalidAccessKeyId",
        "INVALID_ACCESS_KEY_ID",
        "S3 does not know the access key on {node}, which is wrong, revoked or has expired",
        _REMEDY,
    ),
    (
        "SignatureDoesNotMatch",
        "SIGNATURE_DOES_NOT_MATCH",
        "the secret key on {node} does not belong to its access key",
        _REMEDY,
    ),
    (
        "RequestTimeTooSkewed",
        "REQUEST_TIME_TOO_SKEWED",
        "S3 refuses the signatures of {node}, whose clock is wrong",
        "Set its clock",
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
    """The same, as a call to the store raises it: the message is only the reason."""


@contextmanager
def suppress_damage(*others: type[Exception]) -> Iterator[None]:
    """Pass over a file that cannot be read, unless the fault is in the credentials."""
    try:
        yield
    except Exception as error:
        if isinstance(error, NoAccess) or not isinstance(error, (UserError, *others)):
            raise


def denial(error: OSError) -> str | None:
    """Return the reason and the remedy, if the store has refused this process's credentials."""
    node = socket.gethostname()
    for code, spellings, meaning, remedy in _REFUSALS:
        if _has_code(error, f"{code}|{spellings}"):
            return f"{meaning.format(node=node)} ({code}). {remedy}"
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
    """Return whether this is a refusal of a HEAD request, whose answer has no room for why."""
    refused = r"AWS Error (ACCESS_DENIED|UNKNOWN \(HTTP status 400\)) during Head"
    return bool(re.search(refused, str(error)))


def _has_code(error: OSError, codes: str) -> bool:
    return bool(re.search(rf"(AWS Error |ExceptionName: |<Code>)({codes})\b", str(error)))
