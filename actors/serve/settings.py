"""How a server is set up, its limits, and its token. Importing this does not load torch."""

import os
import re
from pathlib import Path
from typing import Annotated

from pydantic import Field

from trainer.core.errors import UserError
from trainer.core.section import Count, CountOrZero, Positive, Section, Text

TOKEN_VARIABLE = "SHARDLINE_TOKEN"
MIN_TOKEN_LENGTH = 16
# How many times the largest body a request may grow to, once its single values are repeated.
MAX_GROWTH = 16


class Settings(Section):
    """What `shardline serve` takes as flags, and Ray Serve as the application's `args`."""

    location: Text  # an export, or a publishing folder
    name: Annotated[str, Field(pattern=r"^[\w.-]+$")] = "model"  # in the Open Inference Protocol
    device: Annotated[str, Field(pattern=r"^(cpu|cuda(:\d+)?)$")] = "cpu"
    threads: Annotated[Count, Field(le=256)] = 1  # requests that are scored at once
    token_file: Text | None = None
    max_body_mb: Annotated[Positive, Field(le=1000)] = 4
    max_rows: Count = 10_000
    max_top: Count = 1000
    max_queue: CountOrZero = 64  # requests that wait for a thread
    read_seconds: Positive = 10  # for a body to arrive

    @property
    def max_body_bytes(self) -> int:
        return round(self.max_body_mb * 1e6)

    @property
    def max_repeated_bytes(self) -> int:
        return MAX_GROWTH * self.max_body_bytes

    def read_token(self) -> bytes | None:
        """Return the token in `token_file` or else in the environment, if there is one."""
        if self.token_file:
            origin = self.token_file
            try:
                token = Path(origin).read_bytes().strip()
            except OSError as error:
                # The name is left out, as it may be the token itself, given by mistake.
                raise UserError(f"The token's file cannot be read: {error.strerror}.") from None
        elif TOKEN_VARIABLE in os.environ:
            origin = TOKEN_VARIABLE
            token = os.fsencode(os.environ[origin]).strip()
        else:
            return None
        if len(token) < MIN_TOKEN_LENGTH or not re.fullmatch(rb"[!-~]+", token):
            raise UserError(
                f"The token in {origin} must be at least {MIN_TOKEN_LENGTH} ASCII characters, "
                "with no spaces. `openssl rand -hex 32` makes one."
            )
        return token
