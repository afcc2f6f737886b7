"""Tests `preheat misses` against a running server."""

import json
import tomllib

import pytest

from tests.support.chat import fresh_key, post, user, words
from tests.support.commands import run_client
from tests.support.models import tiny
from tests.support.server import Server, bearer

ESCAPES = "\x1b[2J\x9b\u202e"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    config = tmp_path_factory.mktemp("misses") / "config.toml"
    config.write_text("admin_key = 'admin'\ntenants.team.keys = 'team'\ntenants.idle.keys = 'idle'")
    with Server(tiny("qwen3"), "--device", "cpu", "--config", config) as server:
        yield server


@pytest.fixture(scope="module")
def salt():
    return f"{fresh_key()} &+é"


@pytest.fixture(scope="module")
def request_id(server, salt):
    """Sends a prompt with three different times on its first line, and returns the id of the last request."""
    for minute in (15, 36, 47):
        system = {"role": "system", "content": f"Current time: 09:{minute}\n{ESCAPES}{words(600, 1)}"}
        response = post(server, "team", messages=[system, *user("Hello")], cache_salt=salt)
    return response.headers["x-request-id"]


def test_it_lists_the_costliest_with_a_line_to_paste_and_lets_no_escape_through(server, salt, request_id):
    result = run_client("misses", server.url, "team", "--cache-salt", salt, color=True)
    costliest, recent = result.stdout.split("Recent misses")
    assert result.exit_code == 0
    assert "tokens in 2 requests: diverged at messages[0].content, character 17" in costliest
    assert ">>47\\n\\u001b[2J\\u009b\\u202e" in costliest
    assert not any(escape in result.stdout for escape in ("\x1b[2J", "\x9b", "\u202e"))
    [suggestion] = [line.split(maxsplit=1)[1] for line in costliest.splitlines() if line.startswith("   config")]
    assert "Current time" in tomllib.loads(suggestion)["defer"][0]
    assert request_id in recent.splitlines()[3]


@pytest.mark.parametrize("key", ["team", "admin"])
def test_without_the_senders_key_and_salt_one_miss_has_its_place_and_no_text(server, request_id, key):
    output = run_client("misses", server.url, key, request_id).stdout
    assert output.startswith(f"{request_id} lost ")
    assert "messages[0].content" in output
    assert "--cache-salt" in output
    assert "Current time" not in output


def test_its_json_is_the_servers_within_the_filters(server, salt, request_id):
    def printed(*arguments):
        return json.loads(run_client("misses", server.url, "team", "--json", "--cache-salt", salt, *arguments).stdout)

    report = server.http.get("/cache/misses", params={"cache_salt": salt}, headers=bearer("team")).json()
    assert printed() == printed("--model", "qwen3") == report
    assert printed("--limit", 1)["recent"] == [printed(request_id)]
    assert printed("--model", "another")["recent"] == []


def test_another_tenant_has_no_misses_and_cannot_look_one_up(server, request_id):
    listed, looked_up = (run_client("misses", server.url, "idle", *arguments) for arguments in ([], [request_id]))
    assert (listed.exit_code, listed.stdout) == (0, "No miss is on record for this key.\n")
    assert (looked_up.exit_code, looked_up.stdout) == (1, "")
    assert "HTTP 404" in looked_up.stderr
