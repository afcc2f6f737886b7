"""Renders and tokenizes prompts with a GGUF's own chat template and tokenizer, by asking llama-server."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

from blake3 import blake3

from preheat.backends.llamacpp.http.bodies import messages_body
from preheat.backends.llamacpp.http.client import BlockingLlamaClient, EngineLost
from preheat.backends.llamacpp.locked_lru import LockedLRU
from preheat.chat import Conversation
from preheat.errors import InvalidRequest, RequestError
from preheat.frontend.prompt_codec import PromptCodec
from preheat.identity import Namespace

_MAX_REMEMBERED_TOKENS = 1 << 20


class LlamaPromptCodec(PromptCodec):
    """This codec remembers the tokens of a conversation's earlier turns, and has llama-server tokenize only the rest.

    That matters since llama.cpp's tokenizer takes longer than a short turn's prefill on a GPU. It is exact since the
    tokenizer first of all cuts text at special tokens. A *segment*, which runs from one end token up to the next, is
    therefore tokenized the same alone as in the whole prompt.
    """

    def __init__(self, client: BlockingLlamaClient, props: Mapping[str, Any], vocabulary: int) -> None:
        self.template = props["chat_template"]
        self.vocabulary = vocabulary
        self.media_marker = props.get("media_marker", "<__media__>")
        self.executor = client.executor
        self._client = client
        self._end_spelling: str = props["eos_token"]
        self._tokens_by_spelling: dict[str, int | None] = {}
        self._segment_tokens: LockedLRU[bytes, list[int]] = LockedLRU(_MAX_REMEMBERED_TOKENS)

    def render(self, conversation: Conversation) -> str:
        try:
            return str(self._client.call("/apply-template", messages_body(conversation))["prompt"])
        except EngineLost:
            raise
        except RequestError as error:  # a template's refusal comes as a 500
            raise InvalidRequest(f"The chat template refused these messages. {error}", param="messages") from None

    def encode(self, rendered: str, namespace: Namespace) -> list[int]:
        end_token = self.token_of(self._end_spelling)
        segments = [rendered] if end_token is None else _split_before(self._end_spelling, rendered)
        keys = _segment_keys(segments, namespace)
        known_count, known_tokens = self._recall(namespace.tenant, keys)
        if known_count == len(segments):
            return known_tokens

        is_prompt_start = known_count == 0
        body = {"content": "".join(segments[known_count:]), "add_special": is_prompt_start, "parse_special": True}
        new_tokens: list[int] = self._client.call("/tokenize", body)["tokens"]
        starts = [position for position, token in enumerate(new_tokens) if token == end_token]
        if is_prompt_start:  # only the first segment opens with no end token
            starts.insert(0, 0)
        new_keys = keys[known_count:]
        if len(starts) == len(new_keys):  # otherwise the tokens cannot be matched with the segments
            for key, (start, end) in zip(new_keys, pairwise([*starts, len(new_tokens)]), strict=True):
                self._remember(namespace.tenant, key, new_tokens[start:end])
        return known_tokens + new_tokens

    def encode_raw(self, text: str, namespace: Namespace) -> list[int]:
        return self.encode(text, namespace)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._client.call("/detokenize", {"tokens": tokens})["content"])

    def token_of(self, spelling: str) -> int | None:
        if spelling not in self._tokens_by_spelling:
            tokens = self._client.call("/tokenize", {"content": spelling, "parse_special": True})["tokens"]
            self._tokens_by_spelling[spelling] = tokens[0] if len(tokens) == 1 else None
        return self._tokens_by_spelling[spelling]

    def forget(self, tenant: str | None) -> None:
        """Drops the remembered tokens of one tenant, or with None those of all."""
        self._segment_tokens.forget(tenant)

    def _recall(self, tenant: str, keys: Sequence[bytes]) -> tuple[int, list[int]]:
        """Returns how many of a prompt's leading segments are remembered, and the tokens of those."""
        tokens: list[int] = []
        for count, key in enumerate(keys):
            segment_tokens = self._segment_tokens.get(tenant, key)
            if segment_tokens is None:
                return count, tokens
            self._remember(tenant, key, segment_tokens)  # storing it again makes it the last to be evicted
            tokens += segment_tokens
        return len(keys), tokens

    def _remember(self, tenant: str, key: bytes, tokens: list[int]) -> None:
        self._segment_tokens.put(tenant, key, tokens, size=len(tokens) + 1)  # even an empty segment takes room


def _split_before(separator: str, text: str) -> list[str]:
    """Splits the text so that every part but the first starts with the separator."""
    first, *later = text.split(separator)
    return [first, *(separator + part for part in later)]


def _segment_keys(segments: Sequence[str], namespace: Namespace) -> list[bytes]:
    """Returns a key for each segment, which is a chained hash of the namespace and all the text up to its end.

    With the namespace in the key, the speed of a hit tells a tenant only of its own prompts.
    """
    keys = []
    key = bytes(namespace.key)
    for segment in segments:
        key = blake3(key + segment.encode()).digest()
        keys.append(key)
    return keys
