"""Has whichever preheat Python imports write to a real Valkey, and prints all that Valkey then holds as JSON.

The dump has plain values, since the output of DUMP does not load into older servers. To keep a release's dump, export
that release into FOLDER, put valkey-server on PATH, and run this at the root of the repository:

    PYTHONPATH=FOLDER/app python -m tests.released.valkey_dump > tests/released/fixtures/valkey-VERSION.json
"""

import base64
import json
import shutil
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from tests.support.chat import ask, user
from tests.support.models import HYBRID, tiny
from tests.support.server import Server, bearer
from tests.support.stores import Valkey

Json = dict[str, Any]

MODELS = ("qwen3", HYBRID)
MESSAGES = user("The quick brown fox jumps over the lazy dog.")
ADMIN_KEY, KEPT_KEY, PURGED_KEY = "admin-key", "kept-key", "purged-key"
CONFIG = f"""
admin_key = "{ADMIN_KEY}"
tenants.kept.keys = "{KEPT_KEY}"
tenants.purged.keys = "{PURGED_KEY}"
"""
BASE64_PREFIX = "base64:"
SCORED_BY_TIME = (":used", ":ends")
"""The scores of a sorted set are timestamps if its key ends in one of these."""


@contextmanager
def replica(store: Valkey) -> Iterator[Server]:
    """Starts a server with the tenants `kept` and `purged`. Its long time-out keeps a busy machine from missing."""
    with tempfile.TemporaryDirectory(prefix="preheat-config-") as folder:
        config_file = Path(folder, "preheat.toml")
        config_file.write_text(CONFIG)
        flags = ["--device", "cpu", "--device-cache", "16MiB", "--shared-cache", store.url, "--shared-timeout", "60s"]
        with Server(*map(tiny, MODELS), "--config", config_file, *flags) as server:
            yield server


def purge(server: Server, tenant: str | None = None) -> None:
    query = {"tenant": tenant} if tenant else {}
    server.http.delete("/cache", params=query, headers=bearer(ADMIN_KEY)).raise_for_status()


def write_marks_and_snapshots(server: Server) -> None:
    """Leaves both kinds of purge mark, and a prompt for each model. With one token to make, no answer is stored."""
    purge(server)
    purge(server, "purged")
    for model in MODELS:
        ask(server, KEPT_KEY, model=model, messages=MESSAGES, max_tokens=1)


def dump(store: Valkey) -> Json:
    """Returns every key that Valkey holds, with its type, its remaining lifetime and its value."""
    client: Any = store.client
    keys = {}
    for key in sorted(client.keys()):
        kind = client.type(key).decode()
        value: object
        if kind == "string":
            value = to_text(client.get(key))
        elif kind == "set":
            value = sorted(map(to_text, client.smembers(key)))
        elif kind == "hash":
            value = {to_text(field): to_text(content) for field, content in sorted(client.hgetall(key).items())}
        else:
            value = {to_text(member): score for member, score in client.zrange(key, 0, -1, withscores=True)}
        seconds = client.ttl(key)
        keys[key.decode()] = {"type": kind, "seconds_to_live": seconds if seconds >= 0 else None, "value": value}
    return {"dumped_at": time.time(), "keys": keys}


def restore(store: Valkey, dumped: Json) -> None:
    """Writes a dump back as if it had been made just now, so that nothing in it expires with the calendar."""
    elapsed = time.time() - dumped["dumped_at"]
    transaction: Any = store.client.pipeline()
    for key, entry in dumped["keys"].items():
        kind, value = entry["type"], entry["value"]
        if kind == "string":
            transaction.set(key, to_bytes(value))
        elif kind == "set":
            transaction.sadd(key, *map(to_bytes, value))
        elif kind == "hash":
            transaction.hset(key, mapping={to_bytes(field): to_bytes(content) for field, content in value.items()})
        else:
            shift = elapsed if key.endswith(SCORED_BY_TIME) else 0
            transaction.zadd(key, {to_bytes(member): score + shift for member, score in value.items()})
        if entry["seconds_to_live"] is not None:
            transaction.expire(key, entry["seconds_to_live"])
    transaction.execute()


def to_text(data: bytes) -> str:
    """Spells bytes for JSON: printable ASCII as it is, and all else in base64. `to_bytes` reverses this."""
    if data.isascii() and data.decode().isprintable():
        return data.decode()
    return BASE64_PREFIX + base64.b64encode(data).decode()


def to_bytes(text: str) -> bytes:
    return base64.b64decode(text.removeprefix(BASE64_PREFIX)) if text.startswith(BASE64_PREFIX) else text.encode()


def main() -> None:
    with Valkey(shutil.which("valkey-server") or "redis-server") as store:
        with replica(store) as server:  # the server finishes its writes when it stops
            write_marks_and_snapshots(server)
        print(json.dumps(dump(store), indent=2))


if __name__ == "__main__":
    main()
