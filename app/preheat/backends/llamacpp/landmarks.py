"""Finds the places in a prompt where others will branch off it, which are where checkpoints belong."""

import json
from contextlib import suppress
from dataclasses import replace
from itertools import takewhile

from blake3 import blake3

from preheat.backends.llamacpp.locked_lru import LockedLRU
from preheat.backends.llamacpp.prompt_codec import LlamaPromptCodec
from preheat.backends.llamacpp.rewinds import LAG
from preheat.backends.llamacpp.slots import MEDIA_MARK, SlotPrompt
from preheat.backends.llamacpp.wire import messages_body
from preheat.chat import Conversation, Message
from preheat.errors import InvalidRequest
from preheat.frontend.engine_request import EngineRequest
from preheat.utils.tokens import common_prefix

_REMEMBERED = 4096
_QUESTION = Message("user", "\ue000")  # a private-use character, with which no real question starts
_NEXT_TURN = (Message("assistant", "A reply."), Message("user", "A question."))


class Landmarks:
    """A template is a program, so this asks it. That takes llama-server tens of milliseconds, so answers are kept.

    The methods block on the codec, and run on its threads.
    """

    def __init__(self, codec: LlamaPromptCodec, *, needs_checkpoints: bool) -> None:
        self._codec = codec
        self._needs_checkpoints = needs_checkpoints
        self._lengths: LockedLRU[bytes, int] = LockedLRU(_REMEMBERED)
        self.forget = self._lengths.forget

    def slot_prompt(self, task: EngineRequest) -> SlotPrompt:
        tokens, conversation = list(task.tokens), task.conversation
        shared_ends, changing = [], 0
        if conversation:
            changing = self._changing_tokens(task, conversation)
            if self._needs_checkpoints:
                shared_ends = [self._system_length(task, conversation), *task.breakpoints]
            if conversation.has_media:
                tokens += self._media_stand_ins(task, conversation)
        # llama-server's own last checkpoint is one token before this, which is just what going back to it takes.
        history_length = max(len(tokens) - max(changing, LAG - 1), 1)
        ends = {
            min(end, len(task.tokens), len(tokens) - 1)
            for end in shared_ends
            if 0 < end <= task.write_options.max_cached_tokens
        }
        return SlotPrompt(
            task.namespace,
            task.former_namespace,
            tokens,
            len(task.tokens),
            task.write_options,
            history_length,
            tuple(sorted(ends)),
        )

    def _system_length(self, task: EngineRequest, conversation: Conversation) -> int:
        """Returns how many tokens a new conversation with the same system prompt and tools would share."""
        opening = takewhile(lambda message: message.role in ("system", "developer"), conversation.messages)
        new_conversation = task.tool_format.adapt(replace(conversation, messages=(*opening, _QUESTION)))
        key = self._key(task, b"system", new_conversation)
        if (length := self._lengths.get(task.namespace.tenant, key)) is None:
            length = common_prefix(self._tokens(task, new_conversation), task.tokens)
            self._lengths.put(task.namespace.tenant, key, length)
        return length

    def _changing_tokens(self, task: EngineRequest, conversation: Conversation) -> int:
        """Returns how many of the generation prompt's tokens are gone once the reply is history, as `<think>` is."""
        first_turn = Conversation((_QUESTION,), (), conversation.variables)
        key = self._key(task, b"changing", first_turn)
        if (count := self._lengths.get(task.namespace.tenant, key)) is None:
            asked = self._tokens(task, first_turn)
            later = self._tokens(task, replace(first_turn, messages=(_QUESTION, *_NEXT_TURN)))
            count = len(asked) - common_prefix(asked, later) if later else 0
            self._lengths.put(task.namespace.tenant, key, count)
        return count

    def _media_stand_ins(self, task: EngineRequest, conversation: Conversation) -> list[int]:
        """Returns tokens for all that follows the text, in which each medium is spelled as its hash."""
        parts = (part for message in conversation.messages for part in message.parts if part["type"] != "text")
        rendered = task.rendered
        for part in parts:
            digest = blake3(json.dumps(part).encode()).hexdigest(8)
            rendered = rendered.replace(self._codec.media_marker, digest, 1)
        tokens = self._codec.encode(rendered, task.namespace)
        return [MEDIA_MARK, *tokens[common_prefix(tokens, task.tokens) :]]

    def _tokens(self, task: EngineRequest, conversation: Conversation) -> list[int]:
        """Returns none if the template refuses such a conversation."""
        with suppress(InvalidRequest):
            return self._codec.encode(self._codec.render(conversation), task.namespace)
        return []

    @staticmethod
    def _key(task: EngineRequest, question: bytes, conversation: Conversation) -> bytes:
        return blake3(task.namespace.key + question + json.dumps(messages_body(conversation)).encode()).digest()
