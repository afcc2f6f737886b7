"""A request's tokens, from the GGUF's own template and tokenizer."""

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from typing import Any

from blake3 import blake3

from preheat.backends.llamacpp.client import BlockingLlamaClient, EngineLost
from preheat.backends.llamacpp.locked_lru import LockedLRU
from preheat.backends.llamacpp.wire import messages_body
from preheat.chat import Conversation
from preheat.errors import InvalidRequest, RequestError
from preheat.frontend.prompt_codec import PromptCodec
from preheat.identity import Namespace

_REMEMBERED_TOKENS = 1 << 20


class LlamaPromptCodec(PromptCodec):
    """llama.cpp's tokenizer takes longer than a short turn's prefill on a GPU, so earlier turns are remembered.

    It cuts text at special tokens before all else. So what follows an end token is tokenized the same alone.
    """

    def __init__(self, client: BlockingLlamaClient, props: Mapping[str, Any], vocabulary: int) -> None:
        self.template = props["chat_template"]
        self.vocabulary = vocabulary
        self.media_marker = props.get("media_marker", "<__media__>")
        self.executor = client.executor
        self._client = client
        self._end_spelling: str = props["eos_token"]
        self._singles: dict[str, int | None] = {}
        # By a hash of the namespace and all the text so far: a hit's speed tells a tenant only of itself.
        self._pieces: LockedLRU[bytes, list[int]] = LockedLRU(_REMEMBERED_TOKENS)
        self.forget = self._pieces.forget

    def encode_raw(self, text: str, namespace: Namespace) -> list[int]:
        return self.encode(text, namespace)

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._client.call("/detokenize", {"tokens": tokens})["content"])

    def token_of(self, spelling: str) -> int | None:
        if spelling not in self._singles:
            tokens = self._client.call("/tokenize", {"content": spelling, "parse_special": True})["tokens"]
            self._singles[spelling] = tokens[0] if len(tokens) == 1 else None
        return self._singles[spelling]

    def render(self, conversation: Conversation) -> str:
        try:
            return str(self._client.call("/apply-template", messages_body(conversation))["prompt"])
        except EngineLost:
            raise
        except RequestError as error:  # a template's refusal comes as a 500
            raise InvalidRequest(f"The chat template refused these messages. {error}", param="messages") from None

    def encode(self, rendered: str, namespace: Namespace) -> list[int]:
        end = self.token_of(self._end_spelling)
        first, *later = rendered.split(self._end_spelling) if end is not None else [rendered]
        pieces = [first, *(self._end_spelling + piece for piece in later)]
        keys = list(
            accumulate(pieces, lambda key, piece: blake3(key + piece.encode()).digest(), initial=bytes(namespace.key))
        )[1:]
        tokens: list[int] = []
        known = 0
        while known < len(keys) and (piece := self._pieces.get(namespace.tenant, keys[known])) is not None:
            self._remember(keys[known], namespace.tenant, piece)  # which makes it the newest
            tokens += piece
            known += 1
        if known == len(keys):
            return tokens

        body = {"content": "".join(pieces[known:]), "add_special": not known, "parse_special": True}
        new: list[int] = self._client.call("/tokenize", body)["tokens"]
        cuts = [0] * (not known) + [at for at, token in enumerate(new) if token == end] + [len(new)]
        if len(cuts) - 1 == len(keys) - known:
            for key, (start, stop) in zip(keys[known:], pairwise(cuts), strict=True):
                self._remember(key, namespace.tenant, new[start:stop])
        return tokens + new

    def _remember(self, key: bytes, tenant: str, tokens: list[int]) -> None:
        self._pieces.put(tenant, key, tokens, len(tokens) + 1)
