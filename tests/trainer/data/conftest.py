import os
import secrets
from unittest.mock import patch

import pytest

from tests.support.s3 import proxied_bucket
from trainer.io import outage
from trainer.io.folder import Folder


@pytest.fixture(scope="package")
def served():
    with proxied_bucket() as served:
        yield served


@pytest.fixture
def proxy(served):
    """The proxy before MinIO. Pauses between tries are short meanwhile."""
    _, variables, proxy = served
    proxy.reset()
    with patch.dict(os.environ, variables), patch.object(outage, "FIRST_PAUSE_SECONDS", 0.002):
        yield proxy


@pytest.fixture
def remote(served, proxy):
    """An empty folder behind the proxy."""
    return Folder(served[0]) / secrets.token_hex(4)
