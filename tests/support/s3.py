"""Buckets of a real S3 server on loopback."""

from contextlib import contextmanager

import pytest

from benchmarks.harness.proxy import proxy_to
from benchmarks.harness.s3 import MINIO, NO_MINIO, minio_bucket


@contextmanager
def s3_bucket():
    """Yield the URI of an empty bucket, and the environment variables that lead to it."""
    if not MINIO:
        pytest.skip(NO_MINIO)
    with minio_bucket() as (uri, variables, _):
        yield uri, variables


@contextmanager
def proxied_bucket(listener=None):
    """Yield the URI of an empty bucket, the variables that lead to it by a proxy, and the proxy.

    The proxy listens on loopback, or takes over the listening socket `listener`, which may belong
    to another network namespace.
    """
    with (
        s3_bucket() as (uri, direct),
        proxy_to(direct, listener) as proxy,
    ):
        yield uri, proxy.variables, proxy
