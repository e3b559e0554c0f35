"""A server on a thread of this process, which spares the imports, and requests for it."""

import json
import socket
import threading
from contextlib import closing, contextmanager
from unittest.mock import patch

from actors.serve.app import Service
from actors.serve.server import http_server
from actors.serve.settings import Settings
from tests.support.command import wait_until
from tests.support.server import Client
from trainer.export.export import write_export
from trainer.serving.export import Export

# One user of the `trained` model, and three candidates.
REQUEST = {
    "user": 7,
    "history": [["item-5", "item-9"]],
    "dwell": [[0.5, 0.25]],
    "recent": [["item-9"]],
    "recency": [[1.0]],
    "seen": [[4, 2]],
    "item": ["item-1", "item-2", "item-3"],
    "price": [3.5, None, 80],
    "tags": [[1, 2], [], [3]],
    "flag": [0, 1, 1],
}


def exported(model, folder):
    write_export(model.saved, folder, None, {}, 2**30)
    return folder


def row_by_row(request, rows=3):
    """The same request, with every single value written out for each row."""
    lists = {name: x if isinstance(x, list) else [x] for name, x in request.items()}
    return {name: x * rows if len(x) == 1 else x for name, x in lists.items()}


@contextmanager
def serving_here(location, token=None, max_connections=512, **settings):
    """Yield a `Client` once the server is ready."""
    service = Service(Settings(location=str(location), **settings), token and token.encode())
    server = http_server(service.app, max_connections)
    with socket.create_server(("127.0.0.1", 0)) as listener, closing(service):
        client = Client(listener.getsockname()[1], token)
        thread = threading.Thread(target=server.run, args=([listener],))
        service.start()
        thread.start()
        try:
            service.updater.wait_for_first_version()
            yield client
        finally:
            server.should_exit = True
            thread.join()


@contextmanager
def held_scoring():
    """Keep every request inside `Export.predict` until the block ends."""
    release, predict = threading.Event(), Export.predict

    def held(export, columns):
        release.wait()
        return predict(export, columns)

    with patch.object(Export, "predict", held):
        try:
            yield
        finally:
            release.set()


def begin_upload(client, body=REQUEST, held_back=1):
    """Send a request but for its last bytes, once the server has asked for the body.

    Return the connection and those bytes.
    """
    body = json.dumps(body).encode() if isinstance(body, dict) else body
    connection = client.connect()
    connection.putrequest("POST", "/predict")
    connection.putheader("Content-Length", len(body))
    connection.putheader("Expect", "100-continue")
    if client.token:
        connection.putheader("Authorization", f"Bearer {client.token}")
    connection.endheaders()
    assert connection.sock.recv(100).startswith(b"HTTP/1.1 100")
    connection.send(body[:-held_back])
    return connection, body[-held_back:]


def is_closed(connection):
    """Wait for the server to say something, and return whether it only hung up."""
    try:
        return connection.recv(1) == b""
    except ConnectionResetError:
        return True


def wait_for_queue(client, length):
    wait_until(lambda: client.metric("shardline_queue_length") == length)
