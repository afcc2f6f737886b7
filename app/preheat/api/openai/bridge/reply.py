"""Reads an upstream's chat completion, whole or streamed, back into typed events."""

import json
import re
import secrets
from typing import Annotated, Any

from pydantic import Field

from preheat import errors
from preheat.api.openai.fields import WireModel
from preheat.chat import GenerationRequest
from preheat.events import (
    MIN_LOGPROB,
    ArgumentsDelta,
    ChatEvent,
    ChoiceEnded,
    Finished,
    FinishReason,
    Logprob,
    PromptUsage,
    ReasoningDelta,
    RelayedBody,
    RelayedEvent,
    Started,
    TextDelta,
    ToolCallStarted,
)
from preheat.utils.safe_json import load_json
from preheat.utils.sse import event_data

_QUOTED_CHARACTERS = 2000
_OVERFLOW_WORDS = re.compile(r"context[ _](length|size|window)|maximum model length")
_ERRORS_BY_STATUS: dict[int, type[errors.RequestError]] = {
    400: errors.InvalidRequest,
    403: errors.Forbidden,
    404: errors.NotFound,
    413: errors.TooLarge,
    422: errors.InvalidRequest,
    429: errors.Overloaded,
    503: errors.Unavailable,
}


class _Function(WireModel):
    name: str = ""
    arguments: Any = ""


class _Call(WireModel):
    index: int | None = None
    id: str = ""
    function: _Function = _Function()


class _Delta(WireModel):
    """A whole message has the same fields as a piece of one."""

    content: str = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[_Call] = []


class _Logprob(WireModel):
    token: str = ""
    logprob: float = MIN_LOGPROB
    token_bytes: list[Annotated[int, Field(ge=0, le=255)]] | None = Field(None, alias="bytes")
    top_logprobs: list["_Logprob"] = []

    def to_logprob(self) -> Logprob:
        token = self.token.encode() if self.token_bytes is None else bytes(self.token_bytes)
        return Logprob(token, self.logprob, [alternative.to_logprob() for alternative in self.top_logprobs])


class _Logprobs(WireModel):
    content: list[_Logprob] = []


class _Choice(WireModel):
    logprobs: _Logprobs = _Logprobs()
    delta: _Delta | None = None
    message: _Delta = _Delta()
    finish_reason: str = ""
    stop_reason: Any = None
    """vLLM and preheat name the stop string here."""
    matched_stop: Any = None
    """SGLang names it here."""


class _Details(WireModel):
    cached_tokens: int = 0
    cache_write_tokens: int = 0
    reasoning_tokens: int = 0


class _Usage(WireModel):
    prompt_tokens: int = 0
    completion_tokens: int = 0
    prompt_tokens_details: _Details = _Details()
    completion_tokens_details: _Details = _Details()


class _Chunk(WireModel):
    choices: list[_Choice] = []
    usage: _Usage | None = None
    error: Any = None


class ChatReplyReader:
    """Reads one reply. It streams up to the first tool call, and holds back what follows that call's start.

    An upstream may send the pieces of several calls in turns, and the events must have each call in one run.
    """

    def __init__(self, request: GenerationRequest, *, repeats_prefill: bool) -> None:
        """`repeats_prefill` says that the reply starts with the text that it continues, as llama-server's does."""
        self.reported_start: Started | None = None
        """A backend that has seen the prompt's tokens sets this before the first piece."""
        self._request = request
        self._has_started = False
        self._usage = _Usage()
        self._last_choice = _Choice()
        self._call_indexes: dict[int, int] = {}  # by the upstream's own index
        self._call_ids: list[str] = []
        self._held_by_call: dict[int, list[ChatEvent]] = {}
        self._held_text: list[ChatEvent] = []
        self._blank_start: list[TextDelta] | None = []
        """This holds the text back until it has more than white space, and is None from then on."""
        conversation = request.conversation
        self._prefill = (
            conversation.messages[-1].content if conversation.continues_final_message and repeats_prefill else ""
        )

    def read(self, piece: RelayedBody | RelayedEvent) -> list[ChatEvent]:
        """Returns the events that are certain with this piece, or raises the error that the upstream has sent."""
        if isinstance(piece, RelayedBody) and piece.status != 200:
            raise _upstream_error(piece.content.decode(errors="replace"), piece.status)
        data = piece.content if isinstance(piece, RelayedBody) else event_data(piece.content)
        if data in (b"", b"[DONE]"):
            return []
        try:
            chunk = _Chunk.read(load_json(data))
        except (ValueError, RecursionError, errors.RequestError):
            quoted = data[:_QUOTED_CHARACTERS].decode(errors="replace")
            raise errors.BadGateway(f"The upstream's answer is no chat completion: {quoted}") from None
        if chunk.error:
            raise _upstream_error(json.dumps({"error": chunk.error}), status=None)
        self._usage = chunk.usage or self._usage
        events = self._start()
        for choice in chunk.choices[:1]:
            if choice.finish_reason:
                self._last_choice = choice
            if self._request.max_tokens != 0:
                events += self._read_delta(choice.delta or choice.message, choice.logprobs)
        return events

    def finish(self) -> list[ChatEvent]:
        """Returns the last events, once the upstream's answer has ended."""
        if not self._last_choice.finish_reason:
            raise errors.BadGateway("The upstream's answer has no finish reason.", code="upstream_failed")
        held = [event for events in self._held_by_call.values() for event in events] + self._held_text
        if not self._call_indexes:  # white space around calls is the template's, and would show as an empty message
            held += self._blank_start or []
        reason: FinishReason = "tool_calls" if self._call_indexes else "stop"
        if self._last_choice.finish_reason == "length" or self._request.max_tokens == 0:
            reason = "length"
        named = (self._last_choice.stop_reason, self._last_choice.matched_stop)
        stop_string = next((stop for stop in self._request.stop if stop in named), None)
        usage = self._usage
        finished = Finished(self._prompt, usage.completion_tokens, usage.completion_tokens_details.reasoning_tokens)
        return [*held, ChoiceEnded(0, reason, stop_string), finished]

    @property
    def _prompt(self) -> PromptUsage:
        if self.reported_start:
            return self.reported_start.usage
        details = self._usage.prompt_tokens_details
        return PromptUsage(self._usage.prompt_tokens, {"upstream": details.cached_tokens}, details.cache_write_tokens)

    def _start(self) -> list[ChatEvent]:
        if self._has_started:
            return []
        self._has_started = True
        return [self.reported_start or Started(self._prompt, lost={}, prompt=(), choices=1)]

    def _read_delta(self, delta: _Delta, logprobs: _Logprobs) -> list[ChatEvent]:
        events: list[ChatEvent] = []
        texts = self._held_text if self._call_indexes else events
        if reasoning := delta.reasoning_content or delta.reasoning:
            texts.append(ReasoningDelta(0, reasoning))
        if text := delta.content or delta.refusal:
            piece = TextDelta(0, text.removeprefix(self._prefill), [each.to_logprob() for each in logprobs.content])
            texts += self._release_text(piece)
            self._prefill = ""
        for position, call in enumerate(delta.tool_calls):
            events += self._read_call(call, position)
        return events

    def _release_text(self, piece: TextDelta) -> list[TextDelta]:
        if self._blank_start is None:
            return [piece]
        self._blank_start.append(piece)
        if not piece.text.strip():
            return []
        pieces, self._blank_start = self._blank_start, None
        return pieces

    def _read_call(self, call: _Call, position: int) -> list[ChatEvent]:
        """Takes a piece of a call. Some servers give calls no index, or give all of them the same one."""
        key = position if call.index is None else call.index
        is_new = key not in self._call_indexes or bool(call.id and call.function.name and call.id not in self._call_ids)
        events: list[ChatEvent] = []
        if is_new:
            self._call_indexes[key] = len(self._call_ids)
            self._call_ids.append(call.id or f"call_{secrets.token_hex(12)}")
            events.append(ToolCallStarted(0, self._call_indexes[key], self._call_ids[-1], call.function.name))
        index = self._call_indexes[key]
        if arguments := call.function.arguments:
            events.append(ArgumentsDelta(0, index, arguments if isinstance(arguments, str) else json.dumps(arguments)))
        if index == 0:
            return events
        self._held_by_call.setdefault(index, []).extend(events)
        return []


def _upstream_error(content: str, status: int | None) -> errors.RequestError:
    """Returns the error for an upstream's failure, with the upstream's own message if it has OpenAI's form."""
    try:
        message = str(json.loads(content)["error"]["message"])
    except (ValueError, LookupError, TypeError, RecursionError):
        message = content
    message = f"The upstream answered{f' {status}' if status else ''}: {message[:_QUOTED_CHARACTERS]}"
    if _OVERFLOW_WORDS.search(content[:_QUOTED_CHARACTERS]) and status in (400, None):
        return errors.InvalidRequest(message, code=errors.PromptTooLong.CODE, param="messages")
    return _ERRORS_BY_STATUS.get(status or 0, errors.BadGateway)(message, code="upstream_failed")
