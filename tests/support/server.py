"""Starts `shardline serve` as a process on loopback, and talks to it."""

import http.client
import json
import os
import re
import signal
import sys
import tempfile
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.support.command import environment, started, wait_until

TOKEN = "a-token-for-the-server-tests"


@dataclass
class Reply:
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    def json(self):
        return json.loads(self.body)

    def answer(self):
        assert self.status == 200, self.body
        return self.json()

    def refusal(self, status=400):
        assert self.status == status, self.body
        return self.json()["error"]


@dataclass
class Client:
    """Makes each request on a new connection. It raises `OSError` if no server listens."""

    port: int
    token: str | None = None

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=120)

    def request(self, method, path, body=None, headers=None):
        known = {"Authorization": f"Bearer {self.token}"} if self.token else {}
        with closing(self.connect()) as connection:
            connection.request(method, path, body, known | (headers or {}))
            response = connection.getresponse()
            return Reply(response.status, response.headers, response.read())

    def get(self, path):
        return self.request("GET", path)

    def post(self, path, body, headers=None):
        """A dict is sent as JSON, and anything else as it is."""
        body = json.dumps(body) if isinstance(body, dict) else body
        return self.request(
            "POST", path, body, {"Content-Type": "application/json"} | (headers or {})
        )

    def predict(self, columns):
        return self.post("/predict", columns).answer()

    def health(self):
        return self.get("/health").answer()

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.get("/metrics").body.decode())
        samples = (sample for family in families for sample in family.samples)
        return sum(
            x.value for x in samples if x.name == name and labels.items() <= x.labels.items()
        )


class Server(Client):
    def __init__(self, process, log, token):
        self.process, self._log = process, log
        self.wait_until(lambda: "Listening on" in self.log())
        super().__init__(int(re.search(r"Listening on \S+:(\d+)", self.log())[1]), token)

    def log(self):
        return self._log.read_text()

    def wait_until(self, condition):
        wait_until(lambda: self.process.poll() is not None or condition())
        assert self.process.poll() is None, self.log()

    def wait_for_version(self, number=1):
        """Wait until this version, or a later one, is being served."""
        self.wait_until(lambda: (self.health()["version"] or 0) >= number)
        return self

    def stop(self, number=signal.SIGTERM):
        """Send a signal, and return the exit code."""
        os.kill(self.process.pid, number)
        return self.process.wait(120)


@contextmanager
def serving(location, *flags, port=0, token=None, env=None, python=(sys.executable,)):
    """Yield a `Server` as soon as it listens, and end it afterwards. `env` has more variables."""
    command = [*python, "-m", "launch", "serve", location, "--port", port, *flags]
    with tempfile.TemporaryDirectory() as folder:
        variables = environment(Path(folder, "home"), **env or {})
        variables.pop("SHARDLINE_TOKEN", None)
        if token:
            variables["SHARDLINE_TOKEN"] = token
        log = Path(folder, "log")
        with (
            log.open("w") as out,
            started(list(map(str, command)), env=variables, stdout=out, stderr=out) as process,
        ):
            yield Server(process, log, token)
