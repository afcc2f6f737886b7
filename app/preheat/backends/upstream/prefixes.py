"""A request's prefixes, as hashes, from the shortest to the whole."""

from contextlib import suppress
from itertools import accumulate

from blake3 import blake3

from preheat.backends.upstream.prompt_history import PromptPart
from preheat.chat import Conversation, RawRequest
from preheat.errors import RequestError
from preheat.frontend.text_model import TextModel
from preheat.utils.tokens import TOKEN_BYTES, pack_tokens

_BLOCK_BYTES = 1024
_BLOCK_TOKENS = 32
_MOST_BLOCKS = 8192  # a longer prompt is routed by its start


def prefix_keys(call: RawRequest, parts: list[PromptPart], root: bytes, text: TextModel | None) -> list[bytes]:
    blocks = None
    with suppress(RequestError):  # media, for one, are beyond our template
        if text and isinstance(prompt := call.parse(()).prompts[0], Conversation):
            tokens, size = pack_tokens(text.prompt(prompt)), _BLOCK_TOKENS * TOKEN_BYTES
            # The next turn may cut the end differently, so a partial block would not be found again.
            blocks = [tokens[at : at + size] for at in range(0, max(len(tokens) - size + 1, 1), size)]
    if blocks is None:
        items = (f"{part.role}:{part.text}".encode() for part in parts)
        blocks = [item[at : at + _BLOCK_BYTES] for item in items for at in range(0, len(item), _BLOCK_BYTES)]
    return list(accumulate(blocks[:_MOST_BLOCKS], lambda key, block: blake3(key + block).digest(16), initial=root))[1:]
