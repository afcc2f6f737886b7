"""Lists what a program can rely on in whichever preheat Python imports, and prints the list as JSON.

Each entry is one fact, worded so that a compatible change only adds entries. The program uses nothing but the promised
imports, so it runs unchanged on every release. To keep a release's list, export that release into FOLDER, put
valkey-server and llama-server on PATH, and run this at the root of the repository:

    PYTHONPATH=FOLDER/app python -m tests.released.interface > tests/released/fixtures/interface-VERSION.json
"""

import asyncio
import inspect
import json
import logging
import os
import pkgutil
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from logging.handlers import BufferingHandler
from pathlib import Path
from typing import Any
from unittest.mock import patch

import click
import httpx
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families
from pydantic import ValidationError

from preheat import errors
from preheat.api.app import create_app
from preheat.cli import main
from preheat.config import Settings
from preheat.gateway import Gateway
from tests.support.models import EXPORTS, FIXTURES, tiny
from tests.support.server import bearer
from tests.support.stores import Valkey
from tests.support.upstream import Upstream

Json = dict[str, Any]

IMPORT_PATHS = (
    "preheat.api.app:create_app",
    "preheat.backends.base:Backend",
    "preheat.backends.embedded.models.base:Model",
    "preheat.backends.embedded.models.decoder:Decoder",
    "preheat.cache.tiers.base:Tier",
    "preheat.cli:main",
    "preheat.config:Settings",
    "preheat.gateway:Gateway",
)
GATEWAY_METHODS = ("start", "reload", "purge", "close")
"""An embedding program calls these. The other methods take internal types, and are there for the routes."""
SAMPLE_VALUES = ("localhost", "0", "7", "1", "cpu", "int8", "json", "*", "unix:///nowhere")
"""For every setting, one of these is valid and is not the default."""
WEB_PAGE = "https://chat.example.com"


def list_interface() -> dict[str, list[str]]:
    """Returns the sorted entries of each section of the list."""
    with tempfile.TemporaryDirectory(prefix="preheat-interface-") as folder:
        sections = {
            "imports": importable_paths(),
            "calls": promised_calls(),
            "errors": error_ancestry(),
            "command_line": command_line(main, "preheat"),
            "config_keys": config_keys(),
            **asyncio.run(observe_a_gateway(Path(folder))),
            "environment_variables": environment_variables(Path(folder)),
        }
        return {name: sorted(set(entries)) for name, entries in sections.items()}


def importable_paths() -> Iterator[str]:
    for path in IMPORT_PATHS:
        with suppress(ImportError, AttributeError):
            pkgutil.resolve_name(path)
            yield path


def error_classes() -> dict[str, type[Exception]]:
    classes = inspect.getmembers(errors, inspect.isclass)
    return {name: class_ for name, class_ in classes if issubclass(class_, errors.PreheatError)}


def error_ancestry() -> Iterator[str]:
    """Yields an entry for each `except` clause that catches one of preheat's errors."""
    classes = {"Exception": Exception} | error_classes()
    for name, error in classes.items():
        for base_name, base in classes.items():
            if error is not base and issubclass(error, base):
                yield f"{name} is caught by {base_name}"


def promised_calls() -> Iterator[str]:
    """Yields each way to call the functions, methods and constructors that an embedding program may use."""
    yield from ways_to_call("create_app", create_app)
    yield from ways_to_call("Gateway", Gateway)
    for name, method in inspect.getmembers(Gateway):
        if name in GATEWAY_METHODS:
            yield from ways_to_call(f"Gateway.{name}", method)
    for name, error in error_classes().items():
        if inspect.isfunction(error.__init__):
            yield from ways_to_call(name, error)
        else:
            yield f"{name}(message)"  # it has the constructor of Exception


def ways_to_call(name: str, function: Callable[..., object]) -> Iterator[str]:
    """Yields the shortest call, and one more for each optional parameter. A new required one changes them all."""
    start = f"await {name}" if inspect.iscoroutinefunction(function) else name
    required: list[str] = []
    optional_positions: list[str] = []
    optional_keywords: list[str] = []
    for parameter in inspect.signature(function).parameters.values():
        is_keyword = parameter.kind is parameter.KEYWORD_ONLY
        if parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            continue
        if parameter.default is parameter.empty:
            required.append(f"{parameter.name}=..." if is_keyword else parameter.name)
        elif is_keyword:
            optional_keywords.append(f"{parameter.name}=...")
        else:
            optional_positions.append(parameter.name)
    for count in range(len(optional_positions) + 1):
        yield f"{start}({', '.join(required + optional_positions[:count])})"
    for keyword in optional_keywords:
        yield f"{start}({', '.join([*required, keyword])})"


def command_line(command: click.Command, words: str, parent: click.Context | None = None) -> Iterator[str]:
    """Yields each flag and argument of a command and of its subcommands. `words` is what is typed to run it."""
    context = click.Context(command, parent, **command.context_settings)
    parameters = command.get_params(context)
    if not any(parameter.required for parameter in parameters):
        yield words
    for parameter in parameters:
        if isinstance(parameter, click.Option):
            for flag in parameter.opts + parameter.secondary_opts:
                yield f"{words} {flag}" if parameter.is_flag else f"{words} {flag} VALUE"
        else:
            yield f"{words} ARGUMENT..." if parameter.nargs == -1 else f"{words} ARGUMENT"
    if isinstance(command, click.Group):
        for name in command.list_commands(context):
            if subcommand := command.get_command(context, name):
                yield from command_line(subcommand, f"{words} {name}", context)


def config_keys() -> Iterator[str]:
    """Yields each key's path, and each word that a key with a fixed choice accepts."""
    root = Settings.model_json_schema()

    def walk(schema: Json, path: str) -> Iterator[str]:
        if "$ref" in schema:
            schema = root["$defs"][schema["$ref"].rpartition("/")[2]]
        for word in schema.get("enum", ()):
            yield f"{path} = {word}"
        for key, value_schema in schema.get("properties", {}).items():
            key_path = f"{path}.{key}" if path else key
            yield key_path
            yield from walk(value_schema, key_path)
        for alternative in schema.get("anyOf", ()):
            yield from walk(alternative, path)
        if "items" in schema:
            yield from walk(schema["items"], path)
        if isinstance(schema.get("additionalProperties"), dict):
            yield from walk(schema["additionalProperties"], f"{path}.NAME")

    return walk(root, "")


def environment_variables(folder: Path) -> Iterator[str]:
    """Yields the variables whose values reach the settings that `preheat serve` gives its gateway."""
    config_file = folder / "preheat.toml"
    config_file.write_text('[tenants.from_the_file]\nkeys = "a-key"\n')
    samples = {key: sample for key in Settings.model_fields if (sample := sample_value(key))}
    variables = {f"PREHEAT_{key.upper()}": sample for key, sample in samples.items()}
    with patch.object(Gateway, "__init__", side_effect=errors.StartupError("Nothing is to be served.")) as constructor:
        result = CliRunner().invoke(main, ["serve"], env=variables | {"PREHEAT_CONFIG": str(config_file)})
    if not constructor.called:
        raise RuntimeError(f"`preheat serve` refused {variables}:\n{result.output}") from result.exception
    received = constructor.call_args.args[0]
    for key, sample in samples.items():
        if getattr(received, key) == getattr(Settings.model_validate({key: sample}), key):
            yield f"PREHEAT_{key.upper()}"
    if "from_the_file" in received.tenants:
        yield "PREHEAT_CONFIG"
    with patch.dict(os.environ, XDG_CACHE_HOME=str(folder)):
        follows_cache_home = Settings.model_validate({}).cache_dir == folder / "preheat"
    if follows_cache_home:
        yield "XDG_CACHE_HOME"


def sample_value(key: str) -> str | None:
    """Returns a text that changes the setting, or None for a table, which no variable can hold."""
    default = getattr(Settings.model_validate({}), key)
    if isinstance(default, dict):
        return None
    for sample in SAMPLE_VALUES:
        with suppress(ValidationError):
            if getattr(Settings.model_validate({key: sample}), key) != default:
                return sample
    raise ValueError(f"No sample changes the setting {key}. Add one to SAMPLE_VALUES.")


async def observe_a_gateway(folder: Path) -> dict[str, Iterable[str]]:
    """Embeds a gateway that has every tier and every kind of backend, and lists what its clients see."""
    request_log = BufferingHandler(capacity=1000)
    logging.getLogger("preheat.requests").addHandler(request_log)
    logging.getLogger("preheat.requests").setLevel(logging.INFO)
    (folder / "notes.txt").write_text("A foreign file is a fault, and only faults that have happened are metrics.")
    with Valkey(shutil.which("valkey-server") or "redis-server") as store, Upstream() as upstream:
        gateway = Gateway(gateway_settings(folder, store.url, upstream.url))
        try:
            await gateway.start()
            transport = httpx.ASGITransport(create_app(gateway))
            async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
                responses = await send_requests(client)
        finally:
            await gateway.close()
    openapi = responses["openapi"].json()
    return {
        "routes": [f"{method.upper()} {path}" for path, methods in openapi["paths"].items() for method in methods],
        "openapi_components": [f"{kind}/{name}" for kind, names in openapi["components"].items() for name in names],
        "response_headers": response_headers(responses),
        "metrics": metrics(responses["metrics"].text),
        "admin_stats_keys": key_paths(responses["admin's stats"].json()),
        "tenant_stats_keys": key_paths(responses["tenant's stats"].json()),
        "request_log_fields": [field for record in request_log.buffer for field in getattr(record, "fields", ())],
    }


def gateway_settings(folder: Path, valkey_url: str, upstream_url: str) -> Settings:
    """Returns settings with every tier, a model on each kind of backend, and a tenant that soon meets its limit."""
    return Settings.model_validate(
        {
            "device": "cpu",
            "device_cache": "16MiB",
            "cache_dir": folder,
            "shared_cache": valkey_url,
            "shared_timeout": "60s",
            "cors_origins": [WEB_PAGE],
            "admin_key": "admin-key",
            "models": {
                "embedded": {"source": str(tiny("qwen3"))},
                "gguf": {"source": str(FIXTURES / "gguf" / "llama.gguf"), "llama_args": "-np 1 -c 512 -t 1"},
                "speech": {"source": str(EXPORTS / "moonshine")},
                "relayed": {"source": upstream_url},
            },
            "tenants": {
                "team": {"keys": "team-key", "max_concurrent": 8, "tokens_per_minute": 1_000_000},
                "limited": {"keys": "limited-key", "tokens_per_minute": 1},
            },
        }
    )


async def send_requests(client: httpx.AsyncClient) -> dict[str, httpx.Response]:
    """Returns the responses by occasion. Together the requests bring out every header, metric and log field."""

    async def chat(status: int, key: str, **fields: object) -> httpx.Response:
        messages = [{"role": "user", "content": "The quick brown fox jumps over the lazy dog."}]
        body = {"model": "embedded", "messages": messages, "max_tokens": 4, "temperature": 0} | fields
        response = await client.post("/v1/chat/completions", json=body, headers=bearer(key) | {"Origin": WEB_PAGE})
        if response.status_code != status:
            raise RuntimeError(f"A chat got {response.status_code} in place of {status}: {response.text}")
        return response

    async def get(path: str, key: str | None = None) -> httpx.Response:
        return (await client.get(path, headers=bearer(key))).raise_for_status()

    await chat(200, "limited-key")  # this uses up its tokens
    return {
        "chat": await chat(200, "team-key"),
        "streamed chat": await chat(200, "team-key", stream=True),
        "relayed chat": await chat(200, "team-key", model="relayed"),
        "unknown key": await chat(401, "unknown-key"),
        "rate limit": await chat(429, "limited-key"),
        "dashboard": await get("/cache"),
        "openapi": await get("/openapi.json"),
        "metrics": await get("/metrics", "admin-key"),
        "admin's stats": await get("/cache/stats", "admin-key"),
        "tenant's stats": await get("/cache/stats", "team-key"),
    }


def response_headers(responses: dict[str, httpx.Response]) -> Iterator[str]:
    """Yields the names of the headers that each occasion brings, and of those that a web page may read."""
    for occasion, response in responses.items():
        for name in response.headers.keys() - {"content-length", "vary"}:  # the web framework decides on these
            yield f"{occasion}: {name}"
    for name in responses["chat"].headers.get("access-control-expose-headers", "").replace(",", " ").split():
        yield f"exposed to web pages: {name}"


def metrics(exposition: str) -> Iterator[str]:
    """Yields preheat's own series. Those of the process, and the times of creation, are the Prometheus client's."""
    for family in text_string_to_metric_families(exposition):
        for sample in family.samples:
            if sample.name.startswith("preheat_") and not sample.name.endswith("_created"):
                yield f"{sample.name}{{{','.join(sorted(sample.labels))}}} {family.type}"


def key_paths(document: Json, prefix: str = "") -> Iterator[str]:
    """Yields the path to each value. Causes and faults are keys, so their names are among these."""
    for key, value in document.items():
        path = prefix + ("URL" if prefix.endswith(".replicas.") else key)
        if isinstance(value, dict) and value:
            yield from key_paths(value, f"{path}.")
        else:
            yield path


if __name__ == "__main__":
    print(json.dumps(list_interface(), indent=2))
