"""Translates one request of Anthropic's Messages API: reads its body, and writes the message or its stream."""

from collections.abc import Mapping, Sequence

from preheat.api.anthropic.blocks import signature_for
from preheat.api.anthropic.request import SKIPPED_FIELDS, UNSUPPORTED_FIELDS, MessagesBody, read_request
from preheat.api.openai.content import read_arguments
from preheat.api.openai.fields import check_message_count
from preheat.api.openai.unsupported import refuse_unsupported
from preheat.api.translator import GenerationTranslator, Json, TranslatorInput
from preheat.events import (
    ArgumentsDelta,
    ChatEvent,
    ChoiceEnded,
    Finished,
    PromptFacts,
    PromptUsage,
    ReasoningDelta,
    Started,
    TextDelta,
    ToolCallStarted,
)

_LONG_TTL_SECONDS = 3600
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


def token_count_json(tokens: int) -> Json:
    return {"input_tokens": tokens}


class MessagesTranslator(GenerationTranslator):
    """Builds a message from the backend's events, with one content block open at a time."""

    ending = b""

    def __init__(self, source: TranslatorInput) -> None:
        super().__init__(source)
        refuse_unsupported(source.fields, UNSUPPORTED_FIELDS)
        check_message_count(source.fields.get("messages"), source.max_messages, "messages")
        body = MessagesBody.read(source.fields)
        self.request, skipped = read_request(body, source.media)
        self.skipped += [*(name for name in SKIPPED_FIELDS if source.fields.get(name)), *skipped]
        self._omits_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._context: int | None = None
        self._lifetimes: Mapping[int, float] = {}
        self._prompt = PromptUsage(0, {}, 0)  # as far as it is known yet
        self._has_started = False
        self._content: list[Json] = []  # the blocks that have been closed
        self._open_block: Json | None = None
        self._open_texts: list[str] = []
        self._ended = ChoiceEnded(0, "stop")

    def accept(self, accepted: PromptFacts) -> None:
        self._context = accepted.context
        self._lifetimes = accepted.lifetimes
        self._prompt = PromptUsage(accepted.prompt_tokens, {}, 0)

    def whole(self, events: Sequence[ChatEvent]) -> Json:
        *earlier_events, finished = events
        assert isinstance(finished, Finished)
        for event in earlier_events:
            self.chunks(event)
        usage = self._usage(finished.prompt) | _output_usage(finished)
        return self._message(self._content, usage) | self._stop_fields(finished)

    def keep_alive(self) -> list[Json]:
        return [*self._start(), {"type": "ping"}]

    def chunks(self, event: ChatEvent) -> list[Json]:
        match event:
            case Started():
                self._prompt = event.usage
                return self.keep_alive()
            case ReasoningDelta(text=text):
                events = self._ensure_open({"type": "thinking", "thinking": "", "signature": ""}, text)
                if self._omits_thinking:
                    return events
                return [*events, self._delta("thinking_delta", thinking=text)]
            case TextDelta(text=text):
                if not text:
                    return []
                return [*self._ensure_open({"type": "text", "text": ""}, text), self._delta("text_delta", text=text)]
            case ToolCallStarted(id=call_id, name=name):
                return self._open({"type": "tool_use", "id": call_id, "name": name, "input": {}})
            case ArgumentsDelta(text=text):
                self._open_texts.append(text)
                return [self._delta("input_json_delta", partial_json=text)]
            case ChoiceEnded():
                self._ended = event
                return self._close()
            case Finished():
                usage = _input_usage(event.prompt) | _output_usage(event)
                return [
                    {"type": "message_delta", "delta": self._stop_fields(event), "usage": usage},
                    {"type": "message_stop"},
                ]

    def _start(self) -> list[Json]:
        """Opens the stream, once. Before the prefill has ended, its usage is provisional, and the last one counts."""
        if self._has_started:
            return []
        self._has_started = True
        message = self._message([], self._usage(self._prompt) | {"output_tokens": 0})
        return [{"type": "message_start", "message": message | {"stop_reason": None, "stop_sequence": None}}]

    def _message(self, content: list[Json], usage: Json) -> Json:
        header = {"id": f"msg_{self.id}", "type": "message", "role": "assistant", "model": self.model}
        return header | {"content": content, "usage": usage}

    def _ensure_open(self, block: Json, text: str) -> list[Json]:
        """Adds text to the open block, after opening this one if the open one is of another type."""
        is_open = self._open_block is not None and self._open_block["type"] == block["type"]
        events = [] if is_open else self._open(block)
        self._open_texts.append(text)
        return events

    def _open(self, block: Json) -> list[Json]:
        events = self._close()
        self._open_block = block
        return [*events, {"type": "content_block_start", "index": len(self._content), "content_block": block}]

    def _close(self) -> list[Json]:
        block = self._open_block
        if block is None:
            return []
        text = "".join(self._open_texts)
        events = []
        if block["type"] == "thinking":
            signature = signature_for(text if self._omits_thinking else "")
            block = block | {"thinking": "" if self._omits_thinking else text, "signature": signature}
            events.append(self._delta("signature_delta", signature=signature))
        elif block["type"] == "tool_use":
            block = block | {"input": read_arguments(text)}
        else:
            block = block | {"text": text}
        events.append({"type": "content_block_stop", "index": len(self._content)})
        self._content.append(block)
        self._open_block = None
        self._open_texts = []
        return events

    def _delta(self, delta_type: str, **fields: str) -> Json:
        return {"type": "content_block_delta", "index": len(self._content), "delta": {"type": delta_type, **fields}}

    def _stop_fields(self, finished: Finished) -> Json:
        ended = self._ended
        if ended.stop_string is not None and ended.reason == "stop":
            return {"stop_reason": "stop_sequence", "stop_sequence": ended.stop_string}
        reason = _STOP_REASONS[ended.reason]
        has_filled_context = finished.prompt.tokens + finished.completion_tokens == self._context
        if reason == "max_tokens" and has_filled_context and finished.completion_tokens != self.request.max_tokens:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _usage(self, prompt: PromptUsage) -> Json:
        """Also shares the written tokens out by lifetime. They are the last of those that are cached."""
        usage = _input_usage(prompt)
        written = usage["cache_creation_input_tokens"]
        long_lived = max((length for length, ttl in self._lifetimes.items() if ttl >= _LONG_TTL_SECONDS), default=0)
        for_an_hour = min(max(long_lived - prompt.cached, 0), written)
        by_lifetime = {"ephemeral_1h_input_tokens": for_an_hour, "ephemeral_5m_input_tokens": written - for_an_hour}
        return usage | {"cache_creation": by_lifetime}


def _input_usage(prompt: PromptUsage) -> Json:
    """Writes a prompt's tokens as three counts that add up to its length."""
    written = max(min(prompt.written, prompt.tokens - prompt.cached), 0)
    return {
        "input_tokens": max(prompt.tokens - prompt.cached - written, 0),
        "cache_creation_input_tokens": written,
        "cache_read_input_tokens": prompt.cached,
    }


def _output_usage(finished: Finished) -> Json:
    details = {"thinking_tokens": finished.reasoning_tokens}
    return {"output_tokens": finished.completion_tokens, "output_tokens_details": details}
