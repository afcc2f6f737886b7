"""This module has a stand-in for an upstream server. Unlike a real one, it shows what it got, and fails on demand."""

import json
import socket
import struct
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_WAIT_SECONDS = 60
_SHUTDOWN_POLL_SECONDS = 0.02

RESET = object()
"""As a step of a stream, this breaks the connection."""
USAGE = {"prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": 4}, "novel": [1]}


def event(**fields):
    """Returns a server-sent event whose data is these fields as JSON."""
    return f"data: {json.dumps(fields)}\n\n".encode()


# This chunk's text looks like a finish reason, and it has an unknown field. Neither may mislead a reader.
TEXT = event(choices=[{"index": 0, "delta": {"content": 'é "finish_reason": "stop"'}, "finish_reason": None}], novel=1)
FINISH = event(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])
DONE = b"data: [DONE]\n\n"


@dataclass
class Received:
    """This is one request as the upstream got it. The headers' names are in lower case."""

    method: str
    path: str
    headers: dict
    body: dict


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        """Lists the models, or else records the request and sends whatever the upstream's `answer` returns for it."""
        upstream = self.server
        if self.command == "POST":
            upstream.is_reading.wait(_WAIT_SECONDS)
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.path.endswith("/models"):
            self.send_models()
            return
        headers = {name.lower(): value for name, value in self.headers.items()}
        request = Received(self.command, self.path, headers, json.loads(content or "{}"))
        upstream.received.append(request)
        answer = upstream.answer(request)
        if isinstance(answer, tuple):
            self.send_json(*answer)
        else:
            self.send_stream(answer)

    do_GET = do_POST = do_DELETE = serve

    def send_models(self):
        upstream = self.server
        if upstream.models is None:
            self.send_json(404, {})
        else:
            self.send_json(200, {"data": [{"id": name, "owned_by": upstream.owner} for name in upstream.models]})

    def send_json(self, status, body):
        """Sends indented JSON and a cookie, so that a test can see a relay that rewrites the one or keeps the other."""
        content = json.dumps(body, indent=1).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(content))
        self.send_header("Set-Cookie", "a=b")
        self.end_headers()
        self.wfile.write(content)

    def send_stream(self, steps):
        """Sends a chunked stream. Each step is bytes to send, a `threading.Event` to wait for, or `RESET`."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for step in steps:
            if step is RESET:
                # A socket that lingers for 0 seconds is closed with a TCP reset.
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.close_connection = True
                return
            if isinstance(step, bytes):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(step), step))
            else:
                step.wait(_WAIT_SECONDS)
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        """Logs nothing, to keep the tests' output readable."""


class Upstream(ThreadingHTTPServer):
    """This server listens on loopback from the moment it is made, and keeps each request in `received`.

    A test sets `answer` to a function that maps a `Received` to a tuple (status, body), or to the steps of a stream.
    """

    request_queue_size = 1024

    def __init__(self, owner="vllm", models=("real-name",), port=0):
        """`owner` is the `owned_by` that tells preheat the server's kind. If `models` is None, /models answers 404."""
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.owner = owner
        self.models = models
        self.is_reading = threading.Event()
        """While a test keeps this clear, the server leaves the bodies of POST requests unread."""
        self.is_reading.set()
        self.reset()
        threading.Thread(target=self.serve_forever, args=[_SHUTDOWN_POLL_SECONDS], daemon=True).start()

    def reset(self):
        """Forgets the requests so far, and goes back to answering each with a finished choice and `USAGE`."""
        self.received = []
        self.answer = lambda _: (200, {"choices": [{"finish_reason": "stop"}], "usage": USAGE})

    def handle_error(self, *_):
        """Prints no traceback, since clients hang up on purpose."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
