import asyncio
import socket
from pathlib import Path
from tempfile import TemporaryDirectory

from preheat.backends.llamacpp.http.client import BlockingLlamaClient, EngineLost
from preheat.backends.llamacpp.prompt_codec import LlamaPromptCodec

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
