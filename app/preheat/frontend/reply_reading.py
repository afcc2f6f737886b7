"""Decides how one model's replies are read: in which format, by whom, and from which state its prompt leaves."""

from dataclasses import replace
from functools import cached_property

from preheat.chat import Conversation, GenerationRequest
from preheat.errors import InvalidRequest
from preheat.frontend.prompt_codec import PromptCodec
from preheat.text.tool_format import PROBE, ToolFormat

_BANNING_BIAS = -100  # a token with this logit bias is never sampled
_PROMPT_TAIL_CHARACTERS = 200  # enough to hold the marker that opens the reasoning, and the white space after it


class ReplyReading:
    """Knows one model's format of tool calls and reasoning. Its methods block on the codec."""

    def __init__(self, codec: PromptCodec, *, engine_parses_chat: bool) -> None:
        """`engine_parses_chat` says that the engine can find a reply's reasoning and tool calls by itself."""
        self._codec = codec
        self._engine_parses_chat = engine_parses_chat

    @cached_property
    def tool_format(self) -> ToolFormat:
        try:
            probe = self._codec.spelled(self._codec.render(PROBE))
        except InvalidRequest:  # a template that refuses tools has no format of its own for them
            probe = ""
        return ToolFormat.detect(self._codec.template, probe, engine_reads_calls=self._engine_parses_chat)

    def with_tool_calls_banned(self, request: GenerationRequest) -> GenerationRequest:
        """Bans the token that opens a call, for a prompt that lists tools which its reply may not call."""
        opener_token = self._codec.token_of(self.tool_format.opener)
        if opener_token is None:
            return request
        logit_bias = {**request.sampling.logit_bias, opener_token: _BANNING_BIAS}
        return replace(request, sampling=replace(request.sampling, logit_bias=logit_bias))

    def is_parsed_by_engine(self, request: GenerationRequest, conversation: Conversation) -> bool:
        """Says whether the engine is sent the messages, and parses the reply. Otherwise it is sent tokens."""
        if not self._engine_parses_chat:
            return False
        if conversation.has_media:  # media reach the engine only as parts of messages
            return True
        constraint = request.constraint
        if conversation.continues_final_message or (request.min_tokens and constraint.tools):
            return False  # the engine can do neither of these for a chat
        # A model that was told of its tools in the system prompt may write markers which the engine would drop.
        may_write_our_markers = bool(constraint.tools) and not self.tool_format.is_native and not constraint.is_forced
        return not may_write_our_markers

    def opens_reasoning(self, rendered: str) -> bool:
        """Says whether the prompt ends with the marker that opens the reasoning, as some templates' prompts do."""
        if self.tool_format.reasoning_markers is None:
            return False
        opener, _ = self.tool_format.reasoning_markers
        return self._codec.spelled(rendered[-_PROMPT_TAIL_CHARACTERS:]).rstrip().endswith(opener)
