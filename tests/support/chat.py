"""Short ways to talk to a test server."""

import json
import random
import string
import uuid

from openai import OpenAI
from pydantic import TypeAdapter

from tests.support.models import TINY_END
from tests.support.server import bearer, wait_until

CHAT = "/v1/chat/completions"
ENDLESS = {"logit_bias": {TINY_END: -100}, "max_tokens": None}


def fresh_key():
    return uuid.uuid4().hex


def sdk(server, key=None):
    return OpenAI(base_url=f"{server.url}/v1", api_key=key or fresh_key(), max_retries=0)


def user(content):
    return [{"role": "user", "content": content}]


def body(**fields):
    return {"model": "any", "messages": user("Hello"), "max_tokens": 4, "temperature": 0} | fields


def post(server, key=None, **fields):
    return server.http.post(CHAT, content=json.dumps(body(**fields)), headers=bearer(key))


def ask(server, key=None, **fields):
    response = post(server, key, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def open_stream(server, key=None, **fields):
    return server.http.stream("POST", CHAT, json=body(stream=True, **fields), headers=bearer(key))


def payloads(lines):
    """A stream's events: parsed JSON, or the final marker."""
    data = (line.removeprefix("data: ") for line in lines if line.startswith("data: "))
    return [item if item == "[DONE]" else json.loads(item) for item in data]


def text(answer):
    return answer["choices"][0]["message"]["content"]


def cached(answer):
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def wait_for_idle(server):
    wait_until(lambda: server.stats()["pages"]["in_use"] == 0)


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def strictly(type_, value):
    """As one of the SDK's types, with no coercion."""
    return TypeAdapter(type_).validate_json(json.dumps(value), strict=True)


def explain(server, key=None, **fields):
    response = server.http.post("/cache/explain", json={"model": "any"} | fields, headers=bearer(key))
    assert response.status_code == 200, response.text
    return response.json()


def prompt_tokens(answer):
    return answer["usage"]["prompt_tokens"]


def words(count, seed):
    return "".join(random.Random(seed).choices(string.ascii_lowercase + "   ", k=count))
