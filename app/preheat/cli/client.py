"""This module has what the commands that call a running server share: their options, and an HTTP client."""

import time
from collections.abc import Callable, Mapping
from contextlib import closing
from functools import wraps
from typing import Any

import click
import httpx

from preheat.cli.terminal import visible
from preheat.utils.urls import PERCENT_ENCODING_ADVICE, has_broken_password

Json = dict[str, Any]

_DEFAULT_URL = "http://127.0.0.1:8000"
_LOOPBACK_HOSTS = ("localhost", "127.0.0.1", "::1")
_CONNECT_TIMEOUT_SECONDS = 10
_QUICK_ANSWER_SECONDS = 30
_RATE_LIMIT_PATIENCE_SECONDS = 120  # a limit on tokens has been renewed twice by then
_MAX_BACKOFF_SECONDS = 15
_MAX_QUOTED_CHARACTERS = 1000
_JSON_CONTENT = {"content-type": "application/json"}
_NAMESPACE_OPTIONS = {
    "cache_salt": "The cache_salt that the requests have.",
    "prompt_cache_key": "Their prompt_cache_key, if the tenant's cache is partitioned by it.",
    "user": "Their user, likewise.",
    "safety_identifier": "Their safety_identifier, likewise.",
}


class ServerUnusable(click.ClickException):
    """No request can succeed, since the server cannot be reached or does not take the key."""


class RequestFailed(click.ClickException):
    """The server refused one request, or did not answer it in time. `status` is None if there was no answer."""

    def __init__(self, message: str, status: int | None = None, param: object = None) -> None:
        super().__init__(visible(message))
        self.status = status
        self.param = param


class Client:
    """Calls one server with one key. The message of each error that it raises is fit to be printed."""

    def __init__(self, url: httpx.URL, key: str) -> None:
        self._url = url.copy_with(userinfo=b"")  # this is for messages, which must not show a password
        self._has_key = bool(key)
        self._http = httpx.Client(
            base_url=url,
            headers={"authorization": f"Bearer {key}"} if key else {},
            trust_env=url.host not in _LOOPBACK_HOSTS,  # a proxy would reach its own machine, and not this one
        )

    def get(self, path: str, query: Mapping[str, str] | None = None) -> Json:
        return self._call("GET", path, _QUICK_ANSWER_SECONDS, params=query)

    def post(self, path: str, content: str, timeout: float, query: Mapping[str, str] | None = None) -> Json:
        return self._call("POST", path, timeout, params=query, content=content, headers=_JSON_CONTENT)

    def close(self) -> None:
        self._http.close()

    def _call(self, method: str, path: str, timeout: float, **request: Any) -> Json:
        """Returns the JSON of a successful answer. At a rate limit it backs off and tries again, for a while."""
        deadline = time.monotonic() + _RATE_LIMIT_PATIENCE_SECONDS
        pause = 1
        while True:
            response = self._send(method, path, timeout, **request)
            retry_after = response.headers.get("retry-after", "")
            pause = max(int(retry_after), pause) if retry_after.isdecimal() else pause
            if response.status_code != httpx.codes.TOO_MANY_REQUESTS or time.monotonic() + pause > deadline:
                return self._read(response)
            click.echo(f"(at a rate limit; waiting {pause} s) ", nl=False, err=True)
            time.sleep(pause)
            pause = min(2 * pause, _MAX_BACKOFF_SECONDS)

    def _send(self, method: str, path: str, timeout: float, **request: Any) -> httpx.Response:
        timeouts = httpx.Timeout(timeout, connect=_CONNECT_TIMEOUT_SECONDS)
        try:
            return self._http.request(method, path, timeout=timeouts, **request)
        except (httpx.ConnectError, httpx.ConnectTimeout) as error:
            raise ServerUnusable(
                f"Cannot reach {self._url}: {error}. Start `preheat serve`, or name the server with --url."
            ) from error
        except httpx.TimeoutException as error:
            raise RequestFailed(f"{self._url} did not answer within {timeout:g} seconds.") from error
        except httpx.RequestError as error:
            raise RequestFailed(f"The connection to {self._url} broke: {error}") from error

    def _read(self, response: httpx.Response) -> Json:
        status = response.status_code
        try:
            answer = response.json()
        except ValueError:
            answer = None
        if not isinstance(answer, dict):
            raise RequestFailed(
                f"{self._url} answered {status} {response.reason_phrase}, and not in JSON. "
                "Either it is not preheat, or a proxy answered in its place.",
                status,
            )
        if response.is_success:
            return answer

        # OpenAI's and Anthropic's errors both have this shape. An upstream's may have any.
        error = answer["error"] if isinstance(answer.get("error"), dict) else {}
        message = str(error.get("message", response.text))[:_MAX_QUOTED_CHARACTERS]
        if status != httpx.codes.UNAUTHORIZED:
            raise RequestFailed(f"{message} (HTTP {status})", status, error.get("param"))
        if self._has_key:
            raise ServerUnusable(f"{self._url} refused the key: {visible(message)}")
        raise ServerUnusable(f"{self._url} needs a key. Set PREHEAT_API_KEY, or pass --api-key.")


def with_client(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command the options that name a server and a namespace, and calls it with `client` and `namespace`."""

    @wraps(command)
    def run(url: httpx.URL, api_key: str, **options: Any) -> None:
        given = {field: options.pop(field) for field in _NAMESPACE_OPTIONS}
        namespace = {field: value for field, value in given.items() if value is not None}
        with closing(Client(url, api_key)) as client:
            command(client=client, namespace=namespace, **options)

    for field, help_text in reversed(_NAMESPACE_OPTIONS.items()):  # click lists the last option that was added first
        click.option(f"--{field.replace('_', '-')}", metavar="TEXT", help=help_text)(run)
    click.option(
        "--api-key",
        type=_parse_key,
        default="",
        metavar="KEY",
        envvar="PREHEAT_API_KEY",
        show_envvar=True,
        help="The API key. Each key's tenant has a cache of its own.",
    )(run)
    click.option(
        "--url",
        type=_parse_url,
        default=_DEFAULT_URL,
        show_default=True,
        metavar="URL",
        envvar="PREHEAT_URL",
        show_envvar=True,
        help="The server's address.",
    )(run)
    return run


def _parse_url(text: str) -> httpx.URL:
    """Reads a server's address. It may lack its scheme, or be an SDK's base URL or the dashboard's address."""
    address = text.strip().rstrip("/").removesuffix("/v1")
    if "://" not in address:
        address = f"http://{address}"
    if has_broken_password(address):
        raise ValueError(f"{PERCENT_ENCODING_ADVICE}.")
    try:
        url = httpx.URL(address)
    except httpx.InvalidURL as error:
        if "@" in address:  # the error may quote a password
            raise ValueError(f"write it like {_DEFAULT_URL}, and {PERCENT_ENCODING_ADVICE}.") from None
        raise ValueError(f"{error}. Write it like {_DEFAULT_URL}.") from error
    if url.scheme not in ("http", "https") or not url.host:
        raise ValueError(f"write it like {_DEFAULT_URL}.")
    return url.copy_with(path=url.path.removesuffix("/cache"))


def _parse_key(text: str) -> str:
    key = text.strip()
    for character in key:
        if not (character.isascii() and character.isprintable()):
            raise ValueError(f"it holds {character!r}, which no key can. Copy the key alone, without quotes.")
    return key
