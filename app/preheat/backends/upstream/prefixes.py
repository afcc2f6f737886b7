"""Hashes a request's prefixes, by which the router finds the replica that was sent the same start."""

from contextlib import suppress

from blake3 import blake3

from preheat.backends.relay import PromptPart
from preheat.chat import Conversation
from preheat.errors import RequestError
from preheat.frontend.text_model import TextModel
from preheat.utils.tokens import TOKEN_BYTES, pack_tokens

_BLOCK_BYTES = 1024
_BLOCK_TOKENS = 32
_MAX_BLOCKS = 8192  # a longer prompt is routed by its start
_KEY_BYTES = 16


def prefix_keys(
    root: bytes, parts: list[PromptPart], conversation: Conversation | None = None, text_model: TextModel | None = None
) -> list[bytes]:
    """Returns a hash of each prefix, from the shortest to the whole prompt.

    The prefixes are of tokens where the upstream's tokenizer is configured and can render the prompt, else of text.
    """
    blocks = None
    if conversation and text_model:
        with suppress(RequestError):  # the upstream's template may take what ours refuses
            blocks = _token_blocks(text_model.prompt(conversation))
    if blocks is None:
        blocks = _text_blocks(parts)
    keys = []
    key = root
    for block in blocks[:_MAX_BLOCKS]:
        key = blake3(key + block).digest(_KEY_BYTES)
        keys.append(key)
    return keys


def _token_blocks(tokens: list[int]) -> list[bytes]:
    """Leaves out a partial last block. The next turn may cut the end differently, so it would not be found again."""
    packed = pack_tokens(tokens)
    size = _BLOCK_TOKENS * TOKEN_BYTES
    return [packed[start : start + size] for start in range(0, max(len(packed) - size + 1, 1), size)]


def _text_blocks(parts: list[PromptPart]) -> list[bytes]:
    blocks: list[bytes] = []
    for part in parts:
        text = f"{part.role}:{part.text}".encode()
        blocks += (text[start : start + _BLOCK_BYTES] for start in range(0, len(text), _BLOCK_BYTES))
    return blocks
