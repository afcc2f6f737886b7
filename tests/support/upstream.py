"""A stand-in for an upstream, for what a real one cannot be made to do: show what it got, and fail on demand."""

import json
import socket
import struct
import threading
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

RESET = object()
USAGE = {"prompt_tokens": 10, "prompt_tokens_details": {"cached_tokens": 4}, "novel": [1]}


def event(**fields):
    return f"data: {json.dumps(fields)}\n\n".encode()


TEXT = event(choices=[{"index": 0, "delta": {"content": 'é "finish_reason": "stop"'}, "finish_reason": None}], novel=1)
FINISH = event(choices=[{"index": 0, "delta": {}, "finish_reason": "stop"}])
DONE = b"data: [DONE]\n\n"


@dataclass
class Received:
    method: str
    path: str
    headers: dict
    body: dict


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        upstream = self.server
        if self.command == "POST":
            upstream.is_reading.wait(60)
        content = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.path.endswith("/models") and upstream.models is None:
            return self.reply(404, {})
        if self.path.endswith("/models"):
            return self.reply(200, {"data": [{"id": name, "owned_by": upstream.owner} for name in upstream.models]})
        headers = {name.lower(): value for name, value in self.headers.items()}
        upstream.received.append(Received(self.command, self.path, headers, json.loads(content or "{}")))
        answer = upstream.answer(upstream.received[-1])
        return self.reply(*answer) if isinstance(answer, tuple) else self.stream(answer)

    do_GET = do_POST = do_DELETE = serve

    def reply(self, status, body):
        content = json.dumps(body, indent=1).encode()
        self.send_response(status)
        for header in [("Content-Type", "application/json"), ("Content-Length", len(content)), ("Set-Cookie", "a=b")]:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(content)

    def stream(self, steps):
        """Each step is bytes to send, an event to wait for, or RESET."""
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.send_header("Transfer-Encoding", "chunked")
        self.end_headers()
        for step in steps:
            if step is RESET:
                self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
                self.close_connection = True
                return
            if isinstance(step, bytes):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(step), step))
            else:
                step.wait(60)
        self.wfile.write(b"0\r\n\r\n")

    def log_message(self, *_):
        pass


class Upstream(ThreadingHTTPServer):
    """`answer` maps a request to (status, body), or to the steps of a stream."""

    request_queue_size = 1024

    def __init__(self, owner="vllm", models=("real-name",), port=0):
        super().__init__(("127.0.0.1", port), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}/v1"
        self.owner, self.models = owner, models
        self.is_reading = threading.Event()
        self.is_reading.set()
        self.reset()
        threading.Thread(target=self.serve_forever, args=[0.02], daemon=True).start()

    def reset(self):
        self.received = []
        self.answer = lambda _: (200, {"choices": [{"finish_reason": "stop"}], "usage": USAGE})

    def handle_error(self, *_):
        """A client that hangs up is no error."""

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
