"""Decides how one model's replies are read: in which format, by whom, and from which state its prompt leaves."""

import logging
from dataclasses import replace
from functools import cached_property

from preheat.chat import Conversation, GenerationRequest
from preheat.errors import InvalidRequest
from preheat.frontend.prompt_codec import PromptCodec
from preheat.text.detection import Detection, detect
from preheat.text.tool_format import ToolFormat

logger = logging.getLogger(__name__)

_BANNING_BIAS = -100  # a token with this logit bias is never sampled
_PROMPT_TAIL_CHARACTERS = 200  # enough to hold the marker that opens the reasoning, and the white space after it


def spelled_end(codec: PromptCodec, rendered: str) -> str:
    """Returns the end of a rendered prompt, with its special tokens spelled out."""
    return codec.spelled(rendered[-_PROMPT_TAIL_CHARACTERS:])


class ReplyReading:
    """Knows one model's format of tool calls and reasoning. Its methods block on the codec."""

    def __init__(self, codec: PromptCodec, *, engine_parses_chat: bool) -> None:
        """`engine_parses_chat` says that the engine can find a reply's reasoning and tool calls by itself."""
        self._codec = codec
        self._engine_parses_chat = engine_parses_chat
        if not engine_parses_chat:  # the template runs in this process, so any warning can come at start-up
            self.tool_format = self._detect()

    @cached_property
    def tool_format(self) -> ToolFormat:
        return self._detect()

    def with_tool_calls_banned(self, request: GenerationRequest) -> GenerationRequest:
        """Bans the token that opens a call, for a prompt that lists tools which its reply may not call."""
        opener_token = self._codec.token_of(opener) if (opener := self.tool_format.opener) else None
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
        return self.tool_format.framing.is_reasoning_opened_by(spelled_end(self._codec, rendered))

    def _detect(self) -> ToolFormat:
        detection = detect(self._codec.template, self._render_probe, engine_reads_calls=self._engine_parses_chat)
        if self._engine_parses_chat:
            return detection.tool_format
        tool_format = self._with_response_template(detection)
        if (detection.lists_tools or detection.writes_calls) and not tool_format.is_native:
            logger.warning(
                "The chat template has tools, but the way in which this model calls them is not understood. Tools "
                "will be described in the system prompt instead, and the model asked for calls in <tool_call> tags."
            )
        return tool_format

    def _with_response_template(self, detection: Detection) -> ToolFormat:
        if self._codec.response_template is None:
            return detection.tool_format
        # Few checkpoints have one, so the others do not wait for its regular expression library to load.
        from preheat.text.formats.declared.agreement import with_declared_template
        from preheat.text.formats.declared.template import ResponseTemplate

        try:
            template = ResponseTemplate.load(self._codec.response_template, self._codec.spelled)
        except ValueError as error:
            logger.warning("The response_template cannot be followed, so the chat template decides: %s.", error)
            return detection.tool_format
        return with_declared_template(detection, template)

    def _render_probe(self, probe: Conversation) -> str:
        try:
            return self._codec.spelled(self._codec.render(probe))
        except InvalidRequest:
            return ""
