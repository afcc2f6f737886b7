"""Requests that cost a server far more than their size suggests."""

import json

from tests.support.chat import user
from tests.support.server import bearer


def replayed_calls(count, *, arrays):
    """Returns messages with tool calls, whose arguments are strings that hide many arrays from a count of the body."""
    function = {"name": "f", "arguments": json.dumps({"a": [[]] * arrays})}
    calls = [{"id": f"call_{number}", "type": "function", "function": function} for number in range(count)]
    return [*user("Hello"), {"role": "assistant", "tool_calls": calls}]


def references_to_a_stored_item(server, key=None):
    """Stores an item of 2,000 characters, and returns a function that makes a body with so many references to it."""
    letter_a = ord("a") - 33  # its token in the tiny models
    fields = {
        "model": "any",
        "input": "Hello",
        "temperature": 0,
        "max_output_tokens": 2000,
        "logit_bias": {letter_a: 100},
    }
    item = server.http.post("/v1/responses", json=fields, headers=bearer(key)).json()["output"][0]
    return lambda count: {"model": "any", "input": [{"id": item["id"]}] * count}
