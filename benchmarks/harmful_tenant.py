"""The soak's harmful tenant, which sends every kind of request that could hurt the others."""

import io
import json
import random
import socket
import sys
import time
import wave
from collections import Counter
from collections.abc import Callable, Collection
from contextlib import ExitStack
from functools import partial
from itertools import cycle, product
from typing import Any

from benchmarks.limits import CASES, EXPLAIN, REFUSALS
from tests.support.chat import CHAT, ENDLESS, body, user, words
from tests.support.harmful import references_to_a_stored_item
from tests.support.server import Server, bearer

KEY = "harmful"
SPEECH_MODEL = "speech"
SPELLS = 8
"""A run has this many spells, and the tenant is at work in every second one."""

_LARGE_PROMPT_TOKENS = 2000  # nearly all of the tiny model's context
_AUDIO_MINUTES = 15
_AUDIO_RATE = 8000


class HarmfulTenant:
    """It sends one request straight after another. An answer other than the expected one counts as a failure."""

    def __init__(self, servers: list[Server], seconds: float) -> None:
        self.counts: Counter[str] = Counter()
        self._servers = servers
        self._spell_seconds = seconds / SPELLS
        self._open_sockets = ExitStack()
        self._references = {server: references_to_a_stored_item(server, KEY)(9000) for server in servers}
        self._audio = _long_audio()
        self._actions: list[Callable[[Server], None]] = [
            self._leave_a_stream_unread,
            self._send_nothing,
            self._send_bad_bytes,
            self._send_a_large_prompt,
            self._refer_to_an_item_too_often,
            self._send_long_audio,
        ]
        for case in CASES.values():
            content, headers = case.request(case.excessive)
            for route in (CHAT, EXPLAIN):
                self._actions.append(partial(self._post, route=route, content=content, headers=headers))
        self._start = time.monotonic()

    def is_at_work(self, moment: float) -> bool:
        return int((moment - self._start) / self._spell_seconds) % 2 == 1

    def run(self, until: float) -> None:
        """Goes through its actions on each replica in turn, and rests in every second spell."""
        turns = cycle(product(self._actions, self._servers))
        with self._open_sockets:
            while (now := time.monotonic()) < until:
                if self.is_at_work(now):
                    action, server = next(turns)
                    action(server)
                else:
                    self._open_sockets.close()
                    time.sleep(0.01)

    def _post(self, server: Server, route: str, expected: Collection[int] = REFUSALS, **options: Any) -> None:
        headers = bearer(KEY) | options.pop("headers", {})
        response = server.http.post(route, headers=headers, **options)
        status = response.status_code
        if status not in expected:
            print(f"The harmful tenant got {status} from {route}: {response.text[:200]}", file=sys.stderr)
            self.counts["failures"] += 1
        else:
            self.counts["refused" if status in REFUSALS else "harmful requests served"] += 1

    def _connect(self, server: Server) -> socket.socket:
        return self._open_sockets.enter_context(socket.create_connection(("127.0.0.1", server.http.base_url.port)))

    def _send_nothing(self, server: Server) -> None:
        self._connect(server)

    def _leave_a_stream_unread(self, server: Server) -> None:
        content = json.dumps(body(stream=True, top_logprobs=20, **ENDLESS))
        head = f"POST {CHAT} HTTP/1.1\r\nauthorization: Bearer {KEY}\r\ncontent-length: {len(content)}\r\n\r\n"
        self._connect(server).sendall((head + content).encode())

    def _send_bad_bytes(self, server: Server) -> None:
        self._post(server, CHAT, content=b'{"messages": "\xff\xfe"}')
        half_a_character = {"model": body()["model"], "prompt": [162, 245], "max_tokens": 20, "temperature": 2}
        self._post(server, "/v1/completions", [200], json=half_a_character)

    def _send_a_large_prompt(self, server: Server) -> None:
        self._post(server, CHAT, [200], json=body(messages=user(words(_LARGE_PROMPT_TOKENS, self.counts.total()))))

    def _refer_to_an_item_too_often(self, server: Server) -> None:
        self._post(server, "/v1/responses", json=self._references[server])

    def _send_long_audio(self, server: Server) -> None:
        self._post(server, "/v1/audio/transcriptions", [200], data={"model": SPEECH_MODEL}, files={"file": self._audio})


def _long_audio() -> bytes:
    """Returns a long WAV file that is just under the limit on a body. Silence would reach no model, so it pulses."""
    one_second = (bytes(_AUDIO_RATE // 2) + random.Random(0).randbytes(_AUDIO_RATE // 2)) * 2
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((1, 2, _AUDIO_RATE, 0, "NONE", ""))
        file.writeframes(one_second * 60 * _AUDIO_MINUTES)
    return content.getvalue()
