"""Tests what `preheat warm` and `preheat misses` share: their options, their errors and their quick start."""

import socket
import subprocess
import sys
import threading
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import httpx
import pytest

from preheat.cli.client import Client, RequestFailed
from preheat.cli.warm import warm
from preheat.config import load_settings
from tests.support.commands import run_client


def test_a_server_that_is_not_running_is_named_without_its_password():
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        result = run_client("misses", f"user:secret@{address}/cache", None)
    assert result.exit_code == 1
    assert result.stderr.startswith(f"Error: Cannot reach http://{address}: ")


def test_a_frozen_server_is_given_up_on():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        client = Client(httpx.URL(f"http://127.0.0.1:{silent.getsockname()[1]}"), "")
        with pytest.raises(RequestFailed, match="did not answer within"):
            client.post("/v1/completions", "{}", timeout=0.05)


def test_a_web_page_in_place_of_an_answer_is_not_printed(tmp_path):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as web_server:
        threading.Thread(target=web_server.handle_request, daemon=True).start()
        result = run_client("misses", f"127.0.0.1:{web_server.server_port}", None)
    assert result.exit_code == 1
    assert "Either it is not preheat, or a proxy" in result.stderr
    assert "<" not in result.stderr


@pytest.mark.parametrize(
    ("url", "key", "message"),
    [
        ("ftp://127.0.0.1", None, "like http://"),
        ("127.0.0.1:port", None, "Invalid port"),
        ("127.0.0.1:0", "“secret”", "without quotes"),
    ],
)
def test_a_malformed_address_or_key_is_a_usage_error(url, key, message):
    result = run_client("misses", url, key)
    assert (result.exit_code, message in result.stderr, "secret" in result.stderr) == (2, True, False)


def test_the_server_takes_no_offence_at_the_clients_variables(monkeypatch, caplog):
    variables = [option.envvar for option in warm.params if option.envvar]
    assert len(variables) == 2
    for variable in variables:
        monkeypatch.setenv(variable, "value")
    load_settings({})
    assert not any(variable in caplog.text for variable in variables)


def test_the_clients_import_none_of_the_servers_libraries():
    script = "import sys, preheat.cli.warm, preheat.cli.misses; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert {"numpy", "pydantic", "fastapi"}.isdisjoint(modules)
