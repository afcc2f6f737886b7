"""Tests that a server with no tenants gives advice that works when it refuses a stranger."""

import re
import shlex

import pytest

from tests.support.chat import refusal
from tests.support.server import Server

PAGES = ["https://chat.example.com:8443", "chrome-extension://abcdefgh", "http://[fd00::7]", "file://", "app://."]


def advised_flags(server, headers):
    """Returns the options that the refusal of these headers tells the operator to type."""
    message = refusal(server.http.get("/v1/models", headers=headers), 403)["message"]
    return shlex.split(" ".join(re.findall(r"`(--.+?)`", message)))


def assert_a_browser_gets_in(server, headers):
    wanted = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    preflight = server.http.options("/v1/chat/completions", headers=headers | wanted)
    for response in (preflight, server.http.get("/v1/models", headers=headers)):
        assert response.status_code == 200
        assert response.headers["access-control-allow-origin"] in (headers["Origin"], "*")


def test_the_advice_for_a_web_page_admits_it_and_a_wildcard_admits_its_kind(tiny_server):
    flags = [advised_flags(tiny_server, {"Origin": page}) for page in PAGES]
    assert {flag for flag, _ in flags} == {"--cors-origins"}
    origins = ",".join([*(origin for _, origin in flags), "moz-extension://*"])
    with Server(tiny_server.url, "--cors-origins", origins) as server:
        for page in [*PAGES, "moz-extension://0a1b-2c"]:
            assert_a_browser_gets_in(server, {"Origin": page})
        assert advised_flags(server, {"Origin": "chrome-extension://other"})
        assert advised_flags(server, {"Origin": PAGES[0], "Host": "llm.example.com"}) == ["--allow-remote"]


@pytest.mark.slow
def test_the_advice_for_a_foreign_host_and_a_page_with_no_origin_admits_them(tiny_server):
    headers = {"Host": "llm.example.com", "Origin": "null"}
    with Server(tiny_server.url, *advised_flags(tiny_server, headers)) as server:
        assert_a_browser_gets_in(server, headers)
