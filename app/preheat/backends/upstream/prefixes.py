"""This module hashes a prompt's prefixes, so that the router can find the replica that was sent the same start."""

import json
from contextlib import suppress

from blake3 import blake3

from preheat.backends.relay import PromptPart, RawRequest
from preheat.chat import Conversation
from preheat.errors import RequestError
from preheat.frontend.text_model import TextModel
from preheat.utils.tokens import TOKEN_BYTES, pack_tokens

KEY_BYTES = 16
_TEXT_BLOCK_BYTES = 1024
_BLOCK_TOKENS = 32
_MAX_BLOCKS = 8192  # a longer prompt is routed by its start


def prompt_root(request: RawRequest, salt: str) -> bytes:
    """Returns the bytes that a prompt's chain of hashes starts from.

    Two prompts share a prefix only if they also have the same salt and model, and continue the same stored response.
    """
    return json.dumps([salt, request.fields.get("model"), request.response_id]).encode()


def prefix_keys(
    root: bytes, parts: list[PromptPart], conversation: Conversation | None = None, text_model: TextModel | None = None
) -> list[bytes]:
    """Cuts the prompt into blocks, and returns a hash of the prefix that ends with each block, the shortest first.

    The blocks hold tokens if the upstream's tokenizer is configured and can render the prompt, and otherwise text.
    """
    blocks = None
    if conversation and text_model:
        with suppress(RequestError):  # the upstream's template may accept what the configured one refuses
            blocks = _token_blocks(text_model.prompt(conversation))
    if blocks is None:
        blocks = _text_blocks(parts)
    keys = []
    key = root
    for block in blocks[:_MAX_BLOCKS]:
        key = blake3(key + block).digest(KEY_BYTES)
        keys.append(key)
    return keys


def _token_blocks(tokens: list[int]) -> list[bytes]:
    """Cuts tokens into blocks, and leaves out a partial last block unless it is the only one.

    The conversation's next turn fills that block with more tokens, so its hash would not be found again.
    """
    packed = pack_tokens(tokens)
    block_bytes = _BLOCK_TOKENS * TOKEN_BYTES
    num_blocks = max(len(packed) // block_bytes, 1)
    return [packed[start : start + block_bytes] for start in range(0, num_blocks * block_bytes, block_bytes)]


def _text_blocks(parts: list[PromptPart]) -> list[bytes]:
    """Cuts each part into blocks of its own, so that appending a message leaves the earlier blocks unchanged."""
    blocks: list[bytes] = []
    for part in parts:
        text = f"{part.role}:{part.text}".encode()
        blocks.extend(text[start : start + _TEXT_BLOCK_BYTES] for start in range(0, len(text), _TEXT_BLOCK_BYTES))
    return blocks
