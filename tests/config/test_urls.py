"""Tests the settings that are URLs: those with passwords, and origins."""

from urllib.parse import quote

import click
import pytest
from click.testing import CliRunner
from valkey.connection import parse_url

from preheat.backends.upstream.replica import Replica
from preheat.cli.client import with_client
from preheat.config import ModelSettings, Settings, load_settings
from preheat.config.origins import origins_pattern
from preheat.errors import StartupError

BROKEN_PASSWORDS = ["xyz@zy/zzy", "xyz/zzy", "987/zzy", "987?zzy", "xyz#zzy", "xyz@zy#zzy", "[xyz]zzy", "987/@zzy"]


def assert_shows_no_password(message):
    assert not any(part in message for part in ("xyz", "zy", "987")), message


def shared_cache(url):
    return load_settings({"shared_cache": url}).shared_cache.get_secret_value()


@pytest.mark.parametrize("url", ["redis://:{}@127.0.0.1:6379/2", "valkeys://me:{}@localhost", "unix://:{}@/run/valkey"])
def test_a_shared_cache_whose_password_breaks_its_url_is_refused_with_advice_that_works(url):
    for password in [*BROKEN_PASSWORDS, "xyz@zy?zzy=1"]:
        with pytest.raises(StartupError, match=r"--shared-cache: .*percent-encode") as caught:
            shared_cache(url.format(password))
        assert_shows_no_password(str(caught.value))
        assert all(f"{mark} as {quote(mark, safe='')}" in str(caught.value) for mark in password if mark in "@/?#[]")
        assert parse_url(shared_cache(url.format(quote(password, safe=""))))["password"] == password


@pytest.mark.parametrize(
    "url",
    [
        "redis://:p@ss@127.0.0.1/2",
        "valkey://[::1]:6379?username=me@example.com&password=p@ss",
        "valkeys://localhost?ssl_ca_certs=/etc/ssl/ca@2.pem",
        "unix:///run/valkey@cache/socket",
    ],
)
def test_an_at_sign_that_breaks_nothing_is_accepted(url):
    assert shared_cache(url) == url


def replica(url):
    return Replica(url, ModelSettings(source=url), timeout=1)


@pytest.mark.parametrize("password", ["xyz", *BROKEN_PASSWORDS])
def test_an_upstreams_url_with_a_password_is_refused_without_showing_it(password):
    with pytest.raises(StartupError, match="api_key") as caught:
        replica(f"http://localhost:{password}@127.0.0.1:1/v1")
    assert_shows_no_password(str(caught.value))


def test_an_upstreams_path_and_query_may_have_an_at_sign():
    assert replica("http://localhost:1/@team/v1?user=me@example.com").name == "http://localhost:1/@team/v1"


@pytest.mark.parametrize("password", [password for password in BROKEN_PASSWORDS if "[" not in password])
def test_a_client_whose_password_breaks_its_url_is_told_so_without_showing_it(password):
    command = with_client(lambda **_: None)  # it would call no server, even if it took the URL
    result = CliRunner().invoke(click.command()(command), ["--url", f"http://localhost:{password}@127.0.0.1"])
    assert (result.exit_code, "percent-encode" in result.output) == (2, True), result.output
    assert_shows_no_password(result.output)


@pytest.mark.parametrize(
    ("listed", "allowed", "refused"),
    [
        ("chrome-extension://*", "chrome-extension://abcdefgh", "https://chrome-extension"),
        ("safari-web-extension://*/", "safari-web-extension://0A1B-2C", "moz-extension://0a1b"),
        ("https://*.example.com", "https://a.b.example.com", "https://a.example.com.example.org"),
        ("https://*.example.com", "https://a.example.com", "https://a-example.com"),
        ("http://192.168.1.*:*", "http://192.168.1.20:3000", "http://192.168.10.2:3000"),
        ("https://Chat.example.com:443/", "https://chat.example.com", "https://chat.example.com:8443"),
        ("https://bücher.example", "https://xn--bcher-kva.example", "https://bucher.example"),
        ("http://[fd00::7]:8080, app://.", "http://[fd00::7]:8080", "app://a"),
        ("file://*", "file://", "null"),
    ],
)
def test_an_origin_matches_what_a_browser_sends_for_it(listed, allowed, refused):
    pattern = origins_pattern(Settings(cors_origins=listed).cors_origins)
    assert pattern.fullmatch(allowed)
    assert not pattern.fullmatch(refused)
