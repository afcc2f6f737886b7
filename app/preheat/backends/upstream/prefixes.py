"""A request's prefixes, as hashes, from the shortest to the whole."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any

from blake3 import blake3

from preheat.backends.text_files import TextModel
from preheat.cache.identity import TOKEN_BYTES, pack_tokens
from preheat.chat import Call
from preheat.errors import RequestError

_BLOCK_BYTES = 1024
_BLOCK_TOKENS = 32


def prefix_keys(call: Call, salt: str, text: TextModel | None) -> list[bytes]:
    blocks = None
    if text:
        with suppress(RequestError):  # tools, media and the other routes are beyond our template
            tokens, size = pack_tokens(text.prompt(call.chat(()).messages)), _BLOCK_TOKENS * TOKEN_BYTES
            # The next turn may cut the end differently, so a partial block would not be found again.
            blocks = [tokens[at : at + size] for at in range(0, max(len(tokens) - size + 1, 1), size)]
    if blocks is None:
        blocks = [
            item[at : at + _BLOCK_BYTES] for item in _items(call.fields) for at in range(0, len(item), _BLOCK_BYTES)
        ]
    root = json.dumps([salt, call.fields.get("model")]).encode()
    return list(accumulate(blocks, lambda key, block: blake3(key + block).digest(16), initial=root))[1:]


def _items(fields: Mapping[str, Any]) -> Iterator[bytes]:
    """What makes the prompt, in the order in which templates put it."""
    for name in ("tools", "instructions", "messages", "input", "prompt"):
        value = fields.get(name)
        is_conversation = name in ("messages", "input") and isinstance(value, list)
        for item in value if is_conversation and value else [value]:
            if isinstance(item, dict) and isinstance(item.get("content"), str) and not item.get("tool_calls"):
                yield f"{item.get('role')}:{item['content']}".encode()  # clients add and drop other keys
            elif item:
                yield json.dumps(item, sort_keys=True).encode()
