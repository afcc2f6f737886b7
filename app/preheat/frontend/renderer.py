"""Makes a prompt's text of a conversation as a client sent it, whatever the model's chat template accepts."""

import secrets
from dataclasses import replace
from typing import get_args

from preheat.chat import Conversation, Message
from preheat.config.settings import ReasoningEffort
from preheat.errors import InvalidRequest
from preheat.frontend.prompt_codec import PromptCodec
from preheat.frontend.reply_reading import ReplyReading
from preheat.text.message_order import Accepts, ShapeProbes, fit_roles, join_unanswered_calls, unrendered_texts
from preheat.text.messages import with_messages

_EFFORT = "reasoning_effort"
_END_MARK = f"{secrets.token_hex(12)}end"  # letters and digits, which no template escapes


class Renderer:
    """Adapts conversations to one model's chat template, and applies it. Its methods block on the codec."""

    def __init__(self, codec: PromptCodec, reply_reading: ReplyReading) -> None:
        self._codec = codec
        self._reply_reading = reply_reading
        self._probes_without_tools = ShapeProbes(self._render_probe, with_tools=False)
        self._probes_with_tools = ShapeProbes(self._render_probe, with_tools=True)
        self._refused_by_effort: dict[object, bool] = {}

    def adapt(self, conversation: Conversation) -> Conversation:
        """Returns the conversation with its tools and its order of roles in a shape that the template accepts."""
        conversation = with_messages(conversation, join_unanswered_calls(conversation.messages))
        conversation = self._reply_reading.tool_format.adapt(conversation)
        if self._refuses_effort(conversation):
            variables = {name: value for name, value in conversation.variables.items() if name != _EFFORT}
            conversation = replace(conversation, variables=variables)
        return with_messages(conversation, fit_roles(conversation.messages, self._accepts(conversation)))

    def render(self, conversation: Conversation) -> str:
        """Returns the prompt. It ends with the opening of a new turn, or inside a message that is to be continued."""
        adapted = self.adapt(conversation)
        if not conversation.continues_final_message:
            return self._codec.render(adapted)
        *earlier, final = adapted.messages
        marked_final = replace(final, content=final.content + _END_MARK)
        prompt, mark, _ = self._codec.render(replace(adapted, messages=(*earlier, marked_final))).partition(_END_MARK)
        if not mark:
            message = "The model's chat template leaves out the last message, so that cannot be continued."
            raise InvalidRequest(message, param="messages")
        return prompt

    def unrendered(self, conversation: Conversation) -> list[str]:
        """Returns the JSON paths of the texts and options for which the template has no place."""
        skipped = [_EFFORT] if self._refuses_effort(conversation) else []
        if self._reply_reading.tool_format.is_native:  # otherwise calls are text themselves
            skipped += unrendered_texts(conversation.messages, self._accepts(conversation))
        return skipped

    def _refuses_effort(self, conversation: Conversation) -> bool:
        """Says whether the template fails on the request's reasoning effort, which agents send whatever the model."""
        effort = conversation.variables.get(_EFFORT)
        if effort not in get_args(ReasoningEffort) or _EFFORT not in self._codec.template:
            return False
        if effort not in self._refused_by_effort:
            try:
                self._codec.render(Conversation((Message("user", "?"),), variables={_EFFORT: effort}))
                self._refused_by_effort[effort] = False
            except InvalidRequest:
                self._refused_by_effort[effort] = True
        return self._refused_by_effort[effort]

    def _accepts(self, conversation: Conversation) -> Accepts:
        has_tools = conversation.tools or any(message.tool_calls for message in conversation.messages)
        return (self._probes_with_tools if has_tools else self._probes_without_tools).accepts

    def _render_probe(self, probe: Conversation) -> str:
        """Renders a probe with its roles as they are, and its tool calls as the template wants them."""
        return self._codec.render(self._reply_reading.tool_format.adapt(probe))
