"""A stand-in for W&B's server that knows one key, keeps runs as W&B does, and can fail."""

import gzip
import json
import re
import socket
import threading
from base64 import b64encode
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "0123456789" * 4
# The client rounds the interval down to whole seconds, and takes 0 for its default of 15.
IMPATIENT = {"WANDB_INIT_TIMEOUT": "3", "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "1"}

HISTORY, SUMMARY = "wandb-history.jsonl", "wandb-summary.json"
PROJECT = {"name": "shardline", "entity": {"name": "me"}}
OTHER_ANSWERS = {
    "viewer": {"id": "1", "entity": "me", "username": "me"},
    "project": None,
    "createArtifact": {"artifact": {"id": "1", "state": "COMMITTED"}},  # so nothing is uploaded
    "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
    "upsertSweep": {"sweep": {"name": "search", "project": PROJECT}},
    "createAgent": {"agent": {"id": "1"}},
}


@dataclass
class StoredRun:
    """The client numbers each file's lines. A line replaces an earlier one with its number."""

    files: dict = field(default_factory=lambda: defaultdict(dict))
    exit_code: int | None = None
    settings: dict = field(default_factory=dict)  # such as its group, its tags and its sweep

    def lines(self, name):
        return [line for _, line in sorted(self.files[name].copy().items())]

    def resume_status(self):
        history = self.lines(HISTORY)
        return {
            "id": "1",
            "historyLineCount": len(history),
            "eventsLineCount": len(self.lines("wandb-events.jsonl")),
            "logLineCount": 0,
            "historyTail": json.dumps(history[-1:]),
            "eventsTail": "[]",
            "summaryMetrics": self.files[SUMMARY].get(0, "{}"),
            "config": "{}",
            "wandbConfig": '{"t": {}}',  # the client's sign that the run has begun
        }


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["Content-Length"]))
        if self.headers["Content-Encoding"] == "gzip":
            body = gzip.decompress(body)
        expected = "Basic " + b64encode(f"api:{self.server.key}".encode()).decode()
        if self.server.status is None:
            return
        if self.server.status != 200:
            status, answer = error(self.server.status, "the request has failed")
        elif self.headers["Authorization"] != expected:
            status, answer = error(401, "user is not logged in")
        elif stream := re.fullmatch(r"/files/.*/(\w+)/file_stream", self.path):
            status, answer = self.server.stream(stream[1], json.loads(body))
        else:
            status, answer = self.server.graphql(json.loads(body))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    def log_message(self, *_):
        pass


class WandbServer(ThreadingHTTPServer):
    """Its `variables` lead a client to it. The attributes may be changed while it runs."""

    def __init__(self, listener):
        super().__init__(listener.getsockname(), Handler, bind_and_activate=False)
        self.socket.close()
        self.socket = listener
        host, port = listener.getsockname()
        self.variables = {"WANDB_BASE_URL": f"http://{host}:{port}", "WANDB_API_KEY": KEY}
        self.status = 200  # of every answer; with None, it hangs up instead
        self.key = KEY
        self.refusal = None  # the status and the message for whoever begins a run
        self.deleted = set()  # of ids
        self.runs = {}
        self.checkpoints = []  # the `step` of each artifact that was announced
        self.trials = []  # the configs that a sweep's agent has yet to be given

    @property
    def steps(self):
        """The `step` of each line of history, in the runs that are not deleted."""
        kept = [run for name, run in self.runs.copy().items() if name not in self.deleted]
        return [json.loads(line).get("step") for run in kept for line in run.lines(HISTORY)]

    @property
    def summary(self):
        """That of the newest run."""
        lines = [line for run in self.runs.copy().values() for line in run.lines(SUMMARY)]
        return json.loads(lines[-1]) if lines else None

    def graphql(self, request):
        name = (request.get("variables") or {}).get("name")
        if request.get("operationName") == "RunResumeStatus":
            run = None if name in self.deleted else self.runs.get(name)
            return 200, {"data": {"model": {"bucket": run and run.resume_status()}}}
        if request.get("operationName") == "CreateArtifact":
            artifact = request["variables"]["input"]
            if artifact["artifactTypeName"] == "checkpoint":
                self.checkpoints.append(json.loads(artifact["metadata"])["step"])
        if "agentHeartbeat" in request.get("query", ""):
            return 200, {"data": {"agentHeartbeat": {"commands": json.dumps(self.next_trial())}}}
        if request.get("operationName") != "UpsertBucket":
            return 200, {"data": OTHER_ANSWERS}
        if name in self.deleted:
            return error(409, f"run {name} was previously created and deleted; try a new run name")
        if self.refusal:
            return error(*self.refusal)
        if name:
            given = {key: value for key, value in request["variables"].items() if value}
            self.runs.setdefault(name, StoredRun()).settings |= given
        bucket = {"id": "1", "name": name, "displayName": "run", "project": PROJECT}
        return 200, {"data": {"upsertBucket": {"bucket": bucket}}}

    def next_trial(self):
        if not self.trials:
            return []
        arguments = {key: {"value": value} for key, value in self.trials.pop(0).items()}
        return [{"type": "run", "run_id": f"trial{len(self.trials)}", "args": arguments}]

    def stream(self, name, request):
        if name in self.deleted:
            return error(404, "run not found")
        run = self.runs[name]
        for file, chunk in request.get("files", {}).items():
            run.files[file].update(enumerate(chunk["content"], chunk["offset"]))
        run.exit_code = request.get("exitcode", run.exit_code)
        return 200, {}


def error(status, message):
    return status, {"errors": [{"message": message}]}


@contextmanager
def wandb_server(host="127.0.0.1", listener=None):
    """Serve on a free port of `host`, or on a socket that already listens."""
    with WandbServer(listener or socket.create_server((host, 0))) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
