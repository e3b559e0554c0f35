import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np

from benchmarks.serving import load


def test_requests_go_out_as_planned_while_none_is_answered(monkeypatch):
    monkeypatch.setattr(load, "CONNECTIONS", 4)
    all_have_come = threading.Barrier(4, timeout=60)

    class Echo(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            all_have_come.wait()
            self.wfile.write(b"HTTP/1.1 %b X\r\nContent-Length: 3\r\n\r\n%b" % (body, body))

    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            outcomes = load.post_at_rate(server.server_port, [b"200", b"503"], 100, 0.08)
        finally:
            server.shutdown()
    planned, seconds, statuses, bodies = zip(*sorted(outcomes), strict=True)
    assert statuses == (200, 503) * 4
    assert bodies == (b"200", b"503") * 4
    np.testing.assert_allclose(np.diff(planned), 0.01)
    assert planned[0] + seconds[0] >= planned[3]  # the first had to wait for the fourth


def test_a_stall_is_charged_to_the_calls_that_it_delays():
    _, delayed = load.call_at_rate([lambda: time.sleep(0.05), lambda: None], 100, 0.02)
    assert delayed.seconds >= 0.04
