"""The reasons for which a request is refused, each with its HTTP status."""

from typing import Literal

Reason = Literal[
    "bad_request",
    "no_token",
    "not_found",
    "wrong_method",
    "slow_body",
    "too_large",
    "wrong_content_type",
    "not_ready",
    "overloaded",
]

STATUSES: dict[Reason, int] = {
    "bad_request": 400,
    "no_token": 401,
    "not_found": 404,
    "wrong_method": 405,
    "slow_body": 408,
    "too_large": 413,
    "wrong_content_type": 415,
    "not_ready": 503,
    "overloaded": 503,
}


class RefusedError(Exception):
    """A request is not answered. The message goes to the client, and the reason to the metrics.

    A `UserError` counts as the reason `bad_request`.
    """

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
