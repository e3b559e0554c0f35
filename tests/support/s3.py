"""A real S3 server, MinIO, that keeps to loopback."""

import os
import secrets
import shutil
import socket
import tempfile
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest
from pyarrow import fs

from tests.support.command import ROOT, started, wait_until

# Or the AWS SDK asks a metadata address for a region. It must be set before S3 is first used.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

REGION = "us-east-1"


def _is_ready(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    with suppress(OSError):
        connection.request("GET", "/minio/health/cluster", headers={"Connection": "close"})
        with connection.getresponse() as response:
            return response.status == 200


@contextmanager
def s3_bucket():
    """Yield the URI of an empty bucket, and the environment variables that lead to it."""
    minio = shutil.which("minio", path=ROOT / ".tools/bin") or shutil.which("minio")
    if not minio:
        pytest.skip("needs minio: run `make tools`")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    url, key, secret = f"http://127.0.0.1:{port}", secrets.token_hex(8), secrets.token_hex(16)
    bucket = f"bucket-{secrets.token_hex(4)}"  # the reader keeps its connection to each name

    with tempfile.TemporaryDirectory(prefix="minio-") as home:
        env = {"HOME": home, "MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret}
        env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        command = [minio, "server", f"--address=127.0.0.1:{port}", Path(home, "data")]
        log = Path(home, "minio.log")
        with (
            log.open("w") as output,
            started(command, env=env, stdout=output, stderr=output) as server,
        ):
            wait_until(lambda: server.poll() is not None or _is_ready(port))
            assert server.poll() is None, log.read_text()
            fs.S3FileSystem(
                access_key=key,
                secret_key=secret,
                region=REGION,
                endpoint_override=url,
                allow_bucket_creation=True,
            ).create_dir(bucket)
            variables = {
                "AWS_ENDPOINT_URL": url,
                "AWS_ACCESS_KEY_ID": key,
                "AWS_SECRET_ACCESS_KEY": secret,
                "AWS_REGION": REGION,
                "AWS_DEFAULT_REGION": REGION,
                "AWS_EC2_METADATA_DISABLED": "true",
            }
            yield f"s3://{bucket}", variables
