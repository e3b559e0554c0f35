"""A stand-in for W&B's server, on loopback, that knows one key and can be made to fail."""

import gzip
import json
import threading
from base64 import b64encode
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

KEY = "0123456789" * 4
PROJECT = {"name": "shardline", "entity": {"name": "me"}}
ANSWER = {
    "viewer": {"id": "1", "entity": "me", "username": "me"},
    "model": {"bucket": None},
    "createRunFiles": {"runID": "1", "uploadHeaders": [], "files": []},
    "upsertBucket": {
        "bucket": {"id": "1", "name": "run", "displayName": "run", "project": PROJECT}
    },
}


class StandIn(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = self.rfile.read(int(self.headers["Content-Length"])), self.server
        is_known = (
            self.headers["Authorization"] == f"Basic {b64encode(f'api:{KEY}'.encode()).decode()}"
        )
        if (status := server.status if is_known else 401) == 200 and self.path.endswith(
            "file_stream"
        ):
            body = gzip.decompress(body) if self.headers["Content-Encoding"] == "gzip" else body
            files = json.loads(body).get("files", {})
            for line in files.get("wandb-summary.json", {}).get("content", []):
                server.summary = json.loads(line)
            history = files.get("wandb-history.jsonl", {})
            server.steps += [json.loads(line).get("step") for line in history.get("content", [])]
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps({"data": ANSWER}).encode())

    def log_message(self, *_):
        pass


@contextmanager
def wandb_server():
    """Its `variables` lead a client to it. It keeps the lines' `steps`, and the last `summary`."""
    with ThreadingHTTPServer(("127.0.0.1", 0), StandIn) as server:
        url = f"http://127.0.0.1:{server.server_port}"
        server.variables = {"WANDB_BASE_URL": url, "WANDB_API_KEY": KEY}
        server.status, server.steps = 200, []
        server.summary = None
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()


IMPATIENT = {"WANDB_INIT_TIMEOUT": "3", "WANDB_X_FILE_STREAM_TRANSMIT_INTERVAL": "0.2"}
