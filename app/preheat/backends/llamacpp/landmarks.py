"""Finds a prompt's landmarks, as frontend/landmarks.py does, with llama-server's own template and tokenizer."""

import json
from functools import partial

from blake3 import blake3

from preheat.backends.llamacpp.codec_jobs import JobMemory
from preheat.backends.llamacpp.http.bodies import AdapterScales, messages_body
from preheat.backends.llamacpp.prompt_codec import LlamaPromptCodec
from preheat.backends.llamacpp.slots.checkpoints import LAST_CHECKPOINT_LAG
from preheat.backends.llamacpp.slots.pool import MEDIA_MARK, SlotPrompt
from preheat.chat import Conversation
from preheat.errors import InvalidRequest
from preheat.frontend.engine_request import EngineRequest
from preheat.frontend.landmarks import count_transient_tokens, first_turn_like, new_conversation_like
from preheat.identity import Namespace
from preheat.utils.tokens import common_prefix

_MAX_REMEMBERED_LENGTHS = 4096
_MEDIA_DIGEST_BYTES = 8


class Landmarks:
    """Finds where a prompt's system text ends, and how much of the prompt the conversation's next turn will share.

    Rendering the made-up conversations takes llama-server tens of milliseconds, so the results are remembered. The
    methods block on the codec, and run on its threads.
    """

    def __init__(self, codec: LlamaPromptCodec, *, needs_checkpoints: bool) -> None:
        self._codec = codec
        self._needs_checkpoints = needs_checkpoints
        self._lengths: JobMemory[bytes, int] = JobMemory(_MAX_REMEMBERED_LENGTHS, codec.jobs)

    def slot_prompt(self, engine_request: EngineRequest, adapter_scales: AdapterScales) -> SlotPrompt:
        """Returns the prompt with its landmarks, and with stand-in tokens for any media."""
        conversation = engine_request.conversation
        tokens = list(engine_request.tokens)
        transient_tokens = 0
        shared_ends = []
        if conversation:
            transient_tokens = self._count_transient_tokens(engine_request.namespace, conversation)
            if self._needs_checkpoints:
                shared_ends = [self._system_length(engine_request, conversation), *engine_request.breakpoints]
            if conversation.has_media:
                tokens += self._media_stand_ins(engine_request, conversation)
        elif self._needs_checkpoints and (stable_length := engine_request.landmarks.system_length):
            shared_ends = [stable_length]  # an editor's next prompt shares this much, and nothing after its cursor
            transient_tokens = len(tokens) - stable_length

        # The history ends at least `LAST_CHECKPOINT_LAG - 1` tokens early. llama-server's own last checkpoint is
        # then one token before that end, which is just what going back to it takes.
        history_length = max(len(tokens) - max(transient_tokens, LAST_CHECKPOINT_LAG - 1), 1)
        text_length = len(engine_request.tokens)
        max_restorable = min(text_length, len(tokens) - 1)
        write_options = engine_request.write_options
        cacheable_ends = {min(end, max_restorable) for end in shared_ends if 0 < end <= write_options.max_cached_tokens}
        return SlotPrompt(
            namespace=engine_request.namespace,
            adapter_scales=adapter_scales,
            former_namespace=engine_request.former_namespace,
            tokens=tokens,
            text_length=text_length,
            write_options=write_options,
            history_length=history_length,
            shared_ends=tuple(sorted(cacheable_ends)),
        )

    def forget(self, tenant: str | None) -> None:
        """Drops what is remembered of one tenant's prompts, or with None of all."""
        self._codec.jobs.note_purge()
        self._lengths.forget(tenant)

    def _system_length(self, engine_request: EngineRequest, conversation: Conversation) -> int:
        """Returns how many tokens a new conversation with the same system prompt and tools would share."""
        namespace = engine_request.namespace
        new_conversation = engine_request.adapt(new_conversation_like(conversation))
        key = _length_key(namespace, b"system", new_conversation)
        length = self._lengths.get(namespace.tenant, key)
        if length is None:
            length = common_prefix(self._tokenize(namespace, new_conversation), engine_request.tokens)
            self._lengths.put(namespace.tenant, key, length)
        return length

    def _count_transient_tokens(self, namespace: Namespace, conversation: Conversation) -> int:
        """Returns how many of the generation prompt's tokens are gone once the reply is history, as `<think>` is."""
        first_turn = first_turn_like(conversation)
        key = _length_key(namespace, b"transient", first_turn)
        count = self._lengths.get(namespace.tenant, key)
        if count is None:
            count = count_transient_tokens(first_turn, partial(self._tokenize, namespace))
            self._lengths.put(namespace.tenant, key, count)
        return count

    def _media_stand_ins(self, engine_request: EngineRequest, conversation: Conversation) -> list[int]:
        """Returns tokens for the prompt from its first image or sound on, with each of those spelled as its hash."""
        rendered = engine_request.rendered
        for message in conversation.messages:
            for part in message.parts:
                if part["type"] != "text":
                    digest = blake3(json.dumps(part).encode()).hexdigest(_MEDIA_DIGEST_BYTES)
                    rendered = rendered.replace(self._codec.media_marker, digest, 1)
        tokens = self._codec.encode(rendered, engine_request.namespace)
        return [MEDIA_MARK, *tokens[common_prefix(tokens, engine_request.tokens) :]]

    def _tokenize(self, namespace: Namespace, conversation: Conversation) -> list[int]:
        """Returns a made-up conversation's tokens, or an empty list if the chat template refuses the conversation."""
        try:
            return self._codec.encode(self._codec.render(conversation), namespace)
        except InvalidRequest:
            return []


def _length_key(namespace: Namespace, measure: bytes, conversation: Conversation) -> bytes:
    """Returns the key under which one measure of a made-up conversation is remembered."""
    return blake3(namespace.key + measure + json.dumps(messages_body(conversation)).encode()).digest()
