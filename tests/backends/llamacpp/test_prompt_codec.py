import asyncio
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from preheat.backends.llamacpp.http.client import BlockingLlamaClient
from preheat.backends.llamacpp.prompt_codec import LlamaPromptCodec
from preheat.errors import EngineLost
from tests.support.pages import namespace_of

STALLED_CALLS = 40  # more than the event loop's shared pool has threads


def test_calls_to_a_frozen_llama_server_leave_the_shared_threads_free_and_fail_when_it_ends():
    async def scenario(socket_path, frozen_server):
        codec = LlamaPromptCodec(BlockingLlamaClient(socket_path), {"chat_template": "", "eos_token": "</s>"}, 10)
        calls = [asyncio.create_task(codec.run(codec.decode, [1], may_block=True)) for _ in range(STALLED_CALLS)]
        await asyncio.sleep(0.2)
        assert await asyncio.wait_for(asyncio.to_thread(lambda: "free"), 10) == "free"
        assert not any(call.done() for call in calls)
        frozen_server.close()
        outcomes = await asyncio.wait_for(asyncio.gather(*calls, return_exceptions=True), 10)
        assert {type(outcome) for outcome in outcomes} == {EngineLost}

    # The path of a socket must be short, which pytest's own folders are not.
    with TemporaryDirectory() as folder, socket.socket(socket.AF_UNIX) as frozen_server:
        socket_path = Path(folder, "llama.sock")
        frozen_server.bind(str(socket_path))
        frozen_server.listen(STALLED_CALLS)
        asyncio.run(scenario(socket_path, frozen_server))


class StallingClient:
    """Stands for a llama-server that tokenizes text to its bytes, and stalls on the text "stall" until it is let go."""

    def __init__(self):
        self.executor = ThreadPoolExecutor(1)
        self.tokenized = []
        self.has_stalled = threading.Event()
        self.may_go_on = threading.Event()

    def call(self, path, body):
        self.tokenized.append(body["content"])
        if body["content"] == "stall":
            self.has_stalled.set()
            self.may_go_on.wait(10)
        return {"tokens": list(body["content"].encode())}


@pytest.mark.parametrize(
    ("interruption", "tokenized"),
    [
        (None, ["|", "stall", "next"]),
        ("purge", ["|", "stall", "next", "stall"]),
        ("hang-up", ["|", "stall", "stall"]),
    ],
)
def test_a_hang_up_stops_tokenizing_and_neither_it_nor_a_purge_leaves_tokens_behind(interruption, tokenized):
    client = StallingClient()
    codec = LlamaPromptCodec(client, {"chat_template": "", "eos_token": "|"}, 256)

    def encode(*prompts):
        return [codec.encode(prompt, namespace_of("a")) for prompt in prompts]

    async def scenario():
        request = asyncio.create_task(codec.run(encode, "stall", "next"))
        assert await asyncio.to_thread(client.has_stalled.wait, 10)
        if interruption == "purge":
            codec.forget("a")
        elif interruption == "hang-up":
            request.cancel()
            await asyncio.wait([request])
        client.may_go_on.set()
        await asyncio.wait([request])
        assert await codec.run(encode, "stall") == [list(b"stall")]

    asyncio.run(scenario())
    assert client.tokenized == tokenized
