"""Prints the OpenAPI document of a real server, as openapi/openapi.json has it."""

import json

from tests.support.models import tiny
from tests.support.server import Server


def document(server):
    return json.dumps(server.http.get("/openapi.json").raise_for_status().json(), indent=2) + "\n"


if __name__ == "__main__":
    with Server(tiny("qwen3"), "--device", "cpu") as server:
        print(document(server), end="")
