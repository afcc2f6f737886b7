"""Prints the OpenAPI document of a real server, in the form in which openapi/openapi.json stores it."""

import json

from tests.support.models import tiny
from tests.support.server import Server


def document(server):
    """Returns the server's OpenAPI document as indented text."""
    return json.dumps(server.http.get("/openapi.json").raise_for_status().json(), indent=2) + "\n"


if __name__ == "__main__":
    with Server(tiny("qwen3"), "--device", "cpu") as server:
        print(document(server), end="")
