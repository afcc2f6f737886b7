"""Tests the manual's lines for nginx, in a real nginx, under their path prefix."""

import grp
import os
import pwd
import re
import subprocess
import threading
from contextlib import suppress
from types import SimpleNamespace
from urllib.parse import urljoin

import httpx
import pytest
from playwright.sync_api import expect

from preheat.config import Settings
from tests.support.chat import CHAT, ask, body, fresh_key, open_stream, payloads, post, refusal, user
from tests.support.commands import run_client
from tests.support.dashboard import enter_key, open_browser, open_page
from tests.support.llama import free_port
from tests.support.manual import example_under
from tests.support.needs import program
from tests.support.server import Server, wait_until
from tests.support.upstream import DONE, FINISH, TEXT, Upstream

LINES = example_under("Behind a proxy")
PREFIX = re.search(r"location (\S+)/ ", LINES)[1]
SPOOLS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")


@pytest.fixture(scope="module")
def upstream():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture(scope="module")
def proxy(upstream, tmp_path_factory):
    """Runs nginx in front of a preheat in open mode, and gives its address under the prefix, as a `Server` does."""
    nginx = program("nginx", "Debian and conda-forge have it")
    folder, port = tmp_path_factory.mktemp("nginx"), free_port()
    url = f"http://127.0.0.1:{port}{PREFIX}"
    with Server(upstream.url) as server, httpx.Client(base_url=url, timeout=30, trust_env=False) as http:
        locations = LINES + LINES.replace(f"location {PREFIX}/", "location /")
        (folder / "nginx.conf").write_text(f"""
            daemon off; master_process off; pid {folder}/pid; error_log {folder}/log warn;
            user {pwd.getpwuid(os.getuid()).pw_name} {grp.getgrgid(os.getgid()).gr_name};
            events {{}}
            http {{
                access_log off;
                {" ".join(f"{spool}_temp_path {folder}/{spool};" for spool in SPOOLS)}
                server {{
                    listen 127.0.0.1:{port};
                    {locations.replace("http://127.0.0.1:8000", server.url)}
                }}
            }}
        """)
        with subprocess.Popen([nginx, "-e", folder / "log", "-c", folder / "nginx.conf"]) as process:

            def is_up():
                assert process.poll() is None, (folder / "log").read_text()
                with suppress(httpx.TransportError):
                    return http.get("/health").is_success

            try:
                wait_until(is_up)
                yield SimpleNamespace(url=url, http=http, log=folder / "log", behind=server)
            finally:
                process.terminate()


def test_each_event_of_a_stream_arrives_before_the_next_is_sent(proxy, upstream, monkeypatch):
    may_finish = threading.Event()
    monkeypatch.setattr(upstream, "answer", lambda _: [TEXT, may_finish, FINISH, DONE])
    with open_stream(proxy) as response:
        lines = response.iter_lines()
        assert next(lines) == TEXT.decode().strip()
        may_finish.set()
        assert payloads(lines)[-1] == "[DONE]"


def test_a_body_up_to_preheats_limit_passes_without_touching_nginxs_disk(proxy, upstream):
    content = "a" * (Settings().max_body - 1000)
    ask(proxy, messages=user(content))
    assert len(upstream.received[-1].body["messages"][0]["content"]) == len(content)
    assert "temporary file" not in proxy.log.read_text()


def test_a_large_body_that_is_refused_unread_gets_preheats_error(proxy):
    response = proxy.http.post(CHAT, content=bytes(Settings().max_body), headers={"Authorization": "Basic a"})
    assert refusal(response, 401)["code"] == "invalid_api_key"


def test_no_route_redirects_with_a_slash_at_its_end(proxy):
    for path, operations in proxy.http.get("/openapi.json").json()["paths"].items():
        path = re.sub(r"\{.+\}", "unknown", path)
        for method in operations.keys() - {"delete"} if path == "/cache" else operations:
            plain, slashed = (proxy.http.request(method, path + end) for end in ("", "/"))
            assert plain.status_code == slashed.status_code, path
            assert "location" not in slashed.headers
    assert proxy.http.post(f"{CHAT}/", json=body()).is_success
    assert proxy.http.delete("/cache/").status_code == 405  # as from a script whose tenant was empty
    assert proxy.http.get("/unknown/").status_code == 404


def test_the_openapi_document_points_inside_the_prefix(proxy):
    response = proxy.http.get("/openapi.json")
    [server] = response.json()["servers"]
    assert urljoin(str(response.url), server["url"]) == f"{proxy.url}/"


@pytest.mark.parametrize("ending", ["", "/v1/", "/cache/"])
def test_the_commands_take_a_url_with_the_prefix(proxy, ending):
    assert run_client("misses", proxy.url + ending, fresh_key()).exit_code == 0


def test_the_lines_work_with_no_prefix_too(proxy):
    assert proxy.http.post(proxy.url.removesuffix(PREFIX) + CHAT, json=body()).is_success


def test_a_proxy_that_leaves_its_prefix_on_is_named_as_the_cause(proxy):
    assert "must remove it" in refusal(proxy.behind.http.post(PREFIX + CHAT), 404)["message"]


def test_open_mode_sees_the_host_that_the_client_asked_for(proxy):
    response = proxy.http.get("/v1/models", headers={"Host": "llm.example.com"})
    assert refusal(response, 403)["code"] == "remote_not_allowed"


@pytest.mark.slow
def test_the_dashboard_calls_nothing_outside_the_prefix(proxy):
    post(proxy, "key")
    urls = []
    with open_browser() as browser, open_page(browser) as page:
        page.on("request", lambda request: urls.append(request.url))
        for path in ("/cache", "/cache/"):
            page.goto(proxy.url + path)
            enter_key(page, "key")
            expect(page.locator("#figures")).to_be_visible()
    assert f"{proxy.url}/cache/stats" in urls
    assert all(url.startswith(f"{proxy.url}/cache") for url in urls)
