"""A real S3 server, MinIO, that keeps to loopback."""

import os
import secrets
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from pathlib import Path

from pyarrow import fs

from benchmarks.harness.nodes import free_ports, service

# Or the AWS SDK asks a metadata address for a region. It must be set before S3 is first used.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

REGION = "us-east-1"
MINIO = shutil.which("minio", path=Path(__file__).parents[2] / ".tools/bin") or shutil.which(
    "minio"
)
NO_MINIO = "needs minio: run `make tools`"


@contextmanager
def minio_bucket() -> Iterator[tuple[str, dict[str, str], subprocess.Popen[bytes]]]:
    """Yield the URI of an empty bucket, the variables that lead to it, and the server's process."""
    if not MINIO:
        raise SystemExit(f"This {NO_MINIO}.")
    (port,) = free_ports(1)
    url, key, secret = f"http://127.0.0.1:{port}", secrets.token_hex(8), secrets.token_hex(16)
    bucket = f"bucket-{secrets.token_hex(4)}"  # the reader keeps its connection to each name

    with tempfile.TemporaryDirectory(prefix="minio-") as home:
        env = {"HOME": home, "MINIO_ROOT_USER": key, "MINIO_ROOT_PASSWORD": secret}
        env |= {"MINIO_UPDATE": "off", "MINIO_BROWSER": "off", "MINIO_CALLHOME_ENABLE": "off"}
        start = [MINIO, "server", f"--address=127.0.0.1:{port}", f"{home}/data"]
        with service(start, env, Path(home, "minio.log"), lambda: _is_ready(port)) as server:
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
            yield f"s3://{bucket}", variables, server


def _is_ready(port: int) -> bool:
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    with suppress(OSError):
        connection.request("GET", "/minio/health/cluster", headers={"Connection": "close"})
        with connection.getresponse() as response:
            return response.status == 200
    return False
