"""Renders and tokenizes prompts with a GGUF's own chat template and tokenizer, by asking llama-server."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import chain, pairwise
from typing import Any

from blake3 import blake3

from preheat.backends.llamacpp.codec_jobs import CodecJobs, JobMemory
from preheat.backends.llamacpp.http.bodies import messages_body
from preheat.backends.llamacpp.http.client import BlockingLlamaClient
from preheat.chat import Conversation
from preheat.errors import EngineLost, InvalidRequest, RequestError, Unavailable
from preheat.frontend.blocking import Arguments, Result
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
        self.jobs = CodecJobs(client.executor)
        self._client = client
        self._end_spelling: str = props["eos_token"]
        self._tokens_by_spelling: dict[str, int | None] = {}
        self._segment_tokens: JobMemory[bytes, list[int]] = JobMemory(_MAX_REMEMBERED_TOKENS, self.jobs)

    async def run(
        self, work: Callable[[*Arguments], Result], *arguments: *Arguments, may_block: bool = False
    ) -> Result:
        """Always uses a thread of this llama-server's own, so that a stall there holds up no other model."""
        return await self.jobs.run(partial(work, *arguments))

    def render(self, conversation: Conversation) -> str:
        self._raise_if_abandoned()  # outside the `try`, or a probe would take it for the template's refusal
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
        known = self._recall(namespace.tenant, keys)
        tokens = list(chain.from_iterable(known))
        if len(known) < len(segments):
            is_prompt_start = not known
            body = {"content": "".join(segments[len(known) :]), "add_special": is_prompt_start, "parse_special": True}
            new_tokens: list[int] = self._call("/tokenize", body)["tokens"]
            tokens += new_tokens
            starts = [position for position, token in enumerate(new_tokens) if token == end_token]
            if is_prompt_start:  # only the first segment opens with no end token
                starts.insert(0, 0)
            if len(known) + len(starts) == len(segments):  # otherwise the tokens cannot be matched with the segments
                known += [new_tokens[start:end] for start, end in pairwise([*starts, len(new_tokens)])]
        self._remember(namespace.tenant, keys, known)
        return tokens

    def encode_raw(self, text: str, namespace: Namespace) -> list[int]:
        return self.encode(text, namespace)

    def encode_text(self, text: str) -> list[int]:
        return list(self._call("/tokenize", {"content": text, "add_special": False, "parse_special": False})["tokens"])

    def decode(self, tokens: Sequence[int]) -> str:
        return str(self._call("/detokenize", {"tokens": list(tokens)})["content"])

    def token_of(self, spelling: str) -> int | None:
        if spelling not in self._tokens_by_spelling:
            tokens = self._call("/tokenize", {"content": spelling, "parse_special": True})["tokens"]
            self._tokens_by_spelling[spelling] = tokens[0] if len(tokens) == 1 else None
        return self._tokens_by_spelling[spelling]

    def forget(self, tenant: str | None) -> None:
        """Drops the remembered tokens of one tenant, or with None those of all."""
        self.jobs.note_purge()
        self._segment_tokens.forget(tenant)

    def _call(self, path: str, body: Mapping[str, Any]) -> Any:
        self._raise_if_abandoned()
        return self._client.call(path, body)

    def _raise_if_abandoned(self) -> None:
        if self.jobs.current.is_abandoned:
            raise Unavailable("The request has ended.")

    def _recall(self, tenant: str, keys: Sequence[bytes]) -> list[list[int]]:
        """Returns the tokens of each of a prompt's leading segments, as far as those are remembered."""
        known = []
        for key in keys:
            segment_tokens = self._segment_tokens.get(tenant, key)
            if segment_tokens is None:
                break
            known.append(segment_tokens)
        return known

    def _remember(self, tenant: str, keys: Sequence[bytes], segments: Sequence[list[int]]) -> None:
        """Stores the leading segments from the last to the first, so that a prompt loses its end before its start."""
        for key, tokens in reversed(list(zip(keys, segments, strict=False))):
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
