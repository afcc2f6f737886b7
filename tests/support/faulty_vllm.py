"""This program stands in for `vllm`, to inject one fault: a chat completion cuts its module's link to preheat."""

import json
import sys
from types import SimpleNamespace

from aiohttp import web

from tests.support.simulated_vllm import SimulatedVllm, dense_layout

VERSION = "0.35.0"
CONTEXT = 64
ANSWER = {
    "choices": [{"index": 0, "message": {"role": "assistant", "content": "Alone."}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 3, "completion_tokens": 1},
}


def serve(flags):
    (tier,) = json.loads(flags["--kv-transfer-config"])["kv_connector_extra_config"]["secondary_tiers"]
    engine = SimulatedVllm(tier["socket_path"], dense_layout(64), 64, context=CONTEXT)

    async def describe(_):
        return web.json_response({"version": VERSION, "data": [{"max_model_len": CONTEXT}]})

    async def complete(request):
        body = await request.json()
        ticket = SimpleNamespace(cache_salt=body["cache_salt"], transfer_params=body["kv_transfer_params"])
        await engine.answer(body["prompt"], ticket)
        return web.json_response({})

    async def chat(_):
        engine.client.close()
        return web.json_response(ANSWER)

    print("ModuleNotFoundError: No module named 'optional'")
    app = web.Application()
    app.router.add_get("/{path:.*}", describe)
    app.router.add_post("/v1/completions", complete)
    app.router.add_post("/v1/chat/completions", chat)
    web.run_app(app, path=flags["--uds"])


if __name__ == "__main__":
    if sys.argv[1] == "--version":
        print(VERSION)
    else:
        serve(dict(word.split("=", 1) for word in sys.argv if "=" in word))
