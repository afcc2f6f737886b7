"""Helpers that send requests of Anthropic's Messages API to a test server, and check its answers against the SDK."""

import json

from anthropic import Anthropic
from anthropic.types import ErrorResponse, Message, MessageTokensCount, RawMessageStreamEvent

from tests.support.chat import fresh_key, payloads, strictly, user
from tests.support.tools import PLACE

WEATHER_TOOL = {"name": "weather", "description": "Look up.", "input_schema": PLACE}


def sdk(server, key=None):
    """Returns an Anthropic SDK client that never retries. Without a key, it gets a fresh one."""
    return Anthropic(base_url=server.url, api_key=key or fresh_key(), max_retries=0)


def send(server, key=None, path="/v1/messages", **fields):
    """Sends a short, greedy request, and returns the HTTP response, whatever its status."""
    fields = {"model": "any", "messages": user("Hello"), "max_tokens": 4, "temperature": 0} | fields
    return server.http.post(path, json=fields, headers={"x-api-key": key} if key else {})


def create(server, key=None, **fields):
    """Sends a request that must succeed, and returns the SDK's Message."""
    response = send(server, key, **fields)
    assert response.status_code == 200, response.text
    return strictly(Message, response.json())


def stream(server, key=None, **fields):
    """Streams a request, checks its events and their order, and returns the Message that they add up to."""
    response = send(server, key, stream=True, **fields)
    assert response.status_code == 200, response.text
    lines = response.text.split("\n")
    events = payloads(lines)
    assert [line.removeprefix("event: ") for line in lines if line.startswith("event: ")] == [e["type"] for e in events]
    start, *block_events, ending, stop = [event for event in events if event["type"] != "ping"]
    for event in (start, *block_events, ending, stop):
        strictly(RawMessageStreamEvent, event)
    assert (start["type"], ending["type"], stop["type"]) == ("message_start", "message_delta", "message_stop")

    message = start["message"] | ending["delta"] | {"content": _blocks(block_events)}
    return strictly(Message, message | {"usage": message["usage"] | ending["usage"]})


def _blocks(events):
    """Builds the content from its events, in which each block must be closed before the next is opened."""
    blocks = []
    block = None
    for event in events:
        assert event["index"] == len(blocks)
        assert (block is None) == (event["type"] == "content_block_start")
        if event["type"] == "content_block_start":
            block = event["content_block"]
        elif event["type"] == "content_block_delta":
            [name] = event["delta"].keys() - {"type"}
            block[name] = block.get(name, "") + event["delta"][name]
        else:
            if "partial_json" in block:
                block["input"] = json.loads(block.pop("partial_json"))
            blocks.append(block)
            block = None
    assert block is None
    return blocks


def count_tokens(server, key=None, **fields):
    response = send(server, key, "/v1/messages/count_tokens", **fields)
    assert response.status_code == 200, response.text
    return strictly(MessageTokensCount, response.json()).input_tokens


def prompt_length(message):
    """Returns the length of a message's prompt, which its usage gives in three parts."""
    usage = message.usage
    return usage.input_tokens + usage.cache_creation_input_tokens + usage.cache_read_input_tokens


def refusal(response, status=400):
    """Checks that the response has this status and Anthropic's error body, and returns the error."""
    assert response.status_code == status, response.text
    return strictly(ErrorResponse, response.json()).error
