"""Builds requests that cost a server far more than their size suggests."""

import json

from tests.support.chat import user
from tests.support.models import tiny_token
from tests.support.server import bearer


def replayed_calls(count, *, arrays):
    """Returns a conversation with `count` tool calls, each of which has `arrays` empty arrays in its arguments.

    Arguments are JSON inside a string, so a limit that counts the values of the body does not see these arrays.
    """
    function = {"name": "f", "arguments": json.dumps({"a": [[]] * arrays})}
    calls = [{"id": f"call_{number}", "type": "function", "function": function} for number in range(count)]
    return [*user("Hello"), {"role": "assistant", "tool_calls": calls}]


def references_to_a_stored_item(server, key=None):
    """Stores a Responses item of 2,000 characters, and returns a function that makes bodies which refer to it.

    The function takes the number of references. The server has to expand each one to the whole item.
    """
    fields = {
        "model": "any",
        "input": "Hello",
        "temperature": 0,
        "max_output_tokens": 2000,
        "logit_bias": {tiny_token("a"): 100},
    }
    item = server.http.post("/v1/responses", json=fields, headers=bearer(key)).json()["output"][0]
    return lambda count: {"model": "any", "input": [{"id": item["id"]}] * count}
