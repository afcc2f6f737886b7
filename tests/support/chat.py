"""Helpers that send Chat Completions requests to a test server and read its answers.

A `key` is an API key, and `fields` are added to the request's body. An `answer` is the parsed JSON of a response.
"""

import json
import random
import string
import uuid

from openai import OpenAI
from openai.types.chat import ChatCompletionChunk
from pydantic import TypeAdapter

from tests.support.models import TINY_END
from tests.support.server import bearer, wait_until

CHAT = "/v1/chat/completions"
# These fields ban the end token and lift the token limit, so that a reply runs until the context is full.
ENDLESS = {"logit_bias": {TINY_END: -100}, "max_tokens": None}


def fresh_key():
    """Returns an unused API key. A server in open mode takes it for a new tenant, whose cache is empty."""
    return uuid.uuid4().hex


def sdk(server, key=None):
    """Returns an OpenAI SDK client that never retries. Without a key, it gets a fresh one."""
    return OpenAI(base_url=f"{server.url}/v1", api_key=key or fresh_key(), max_retries=0)


def user(content):
    """Returns a list of messages that holds one user message."""
    return [{"role": "user", "content": content}]


def body(**fields):
    """Returns the body of a short, greedy request, in which `fields` override the defaults."""
    return {"model": "any", "messages": user("Hello"), "max_tokens": 4, "temperature": 0} | fields


def post(server, key=None, **fields):
    """Sends a chat request and returns the HTTP response, whatever its status."""
    # `json.dumps` lets a test send NaN and lone surrogates, which httpx's own encoder refuses.
    return server.http.post(CHAT, content=json.dumps(body(**fields)), headers=bearer(key))


def ask(server, key=None, **fields):
    """Sends a chat request that must succeed, and returns the answer."""
    response = post(server, key, **fields)
    assert response.status_code == 200, response.text
    return response.json()


def complete(server, key=None, **fields):
    """Sends a short, greedy request to /v1/completions, and returns the HTTP response."""
    return server.http.post("/v1/completions", json={"max_tokens": 6, "temperature": 0} | fields, headers=bearer(key))


def open_stream(server, key=None, **fields):
    """Returns a context manager that sends a streaming chat request and gives its HTTP response."""
    return server.http.stream("POST", CHAT, json=body(stream=True, **fields), headers=bearer(key))


def payloads(lines):
    """Returns the data of each server-sent event as parsed JSON, except that the final "[DONE]" stays a string."""
    data = (line.removeprefix("data: ") for line in lines if line.startswith("data: "))
    return [item if item == "[DONE]" else json.loads(item) for item in data]


def text(answer):
    """Returns the content of the answer's first choice."""
    return answer["choices"][0]["message"]["content"]


def cached(answer):
    """Returns the number of prompt tokens that were read from the cache."""
    return answer["usage"]["prompt_tokens_details"]["cached_tokens"]


def prompt_tokens(answer):
    """Returns the prompt's length in tokens, cached ones included."""
    return answer["usage"]["prompt_tokens"]


def wait_for_idle(server):
    """Waits until no request holds a page of the cache."""
    wait_until(lambda: server.stats()["pages"]["in_use"] == 0)


def refusal(response, status=400):
    """Checks that the response has this status and OpenAI's error body, and returns the error object."""
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert error.keys() == {"message", "type", "param", "code"}
    return error


def strictly(type_, value):
    """Parses a JSON value as one of the SDK's types, and raises where a field would have to be coerced."""
    return TypeAdapter(type_).validate_json(json.dumps(value), strict=True)


def streamed_choices(server, key=None, **fields):
    """Streams a chat request, and returns the choice that each chunk holds, as the SDK's type."""
    with open_stream(server, key, **fields) as response:
        *chunks, _ = payloads(response.iter_lines())
    return [strictly(ChatCompletionChunk, chunk).choices[0] for chunk in chunks]


def explain(server, key=None, **fields):
    """Returns what /cache/explain says of a request: how much of its prompt is cached, and why the rest is not."""
    response = server.http.post("/cache/explain", json={"model": "any"} | fields, headers=bearer(key))
    assert response.status_code == 200, response.text
    return response.json()


def words(count, seed):
    """Returns `count` characters of random letters and spaces. The same seed gives the same text."""
    return "".join(random.Random(seed).choices(string.ascii_lowercase + "   ", k=count))
