"""What an upstream must know of OpenAI's APIs: where a body has its prompt, and where an answer has its usage."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from preheat.backends.relay import DumpJson, PromptPart, RelayRules, UsageReader
from preheat.errors import InvalidRequest
from preheat.events import UpstreamUsage
from preheat.utils.safe_json import load_json
from preheat.utils.sse import event_data

# Inside a JSON string these quotes would be escaped. So most events, which are only text, are never parsed.
_NOTABLE_EVENT = re.compile(rb'"finish_reason"\s*:\s*"|"(?:usage|response)"\s*:\s*\{|"error"')
_EVENT_NAME_BYTES = 64  # an event of the Responses API names its type within so many bytes
_LAST_RESPONSE_EVENTS = ("response.completed", "response.incomplete", "response.failed", "error")
_USAGE_FIELDS = (("prompt_tokens", "completion_tokens"), ("input_tokens", "output_tokens"))
_PROMPT_FIELDS = ("tools", "instructions", "messages", "input", "prompt")  # in the order in which templates put them


class OpenAIUsageReader(UsageReader):
    """Finds the usage, the response's id and the end in an upstream's answer to any of OpenAI's APIs."""

    def read_event(self, event: bytes) -> None:
        if b"[DONE]" in event and event_data(event) == b"[DONE]":
            self.has_ended = True
        elif _NOTABLE_EVENT.search(event) or b"response." in event[:_EVENT_NAME_BYTES]:
            self.read_body(event_data(event))

    def read_body(self, content: bytes) -> None:
        try:
            message = load_json(content)
        except (ValueError, RecursionError):
            return
        self.has_failed = bool(_get(message, "error"))
        if self.has_failed or _get(message, "type") in _LAST_RESPONSE_EVENTS:
            self._unfinished_choices = 0
            self.has_ended = True
        choices = _get(message, "choices")
        if isinstance(choices, list):
            self._unfinished_choices -= sum(1 for choice in choices if _get(choice, "finish_reason"))
        message = _get(message, "response") or message
        if _get(message, "object") == "response" and isinstance(message.get("id"), str):
            self.response_id = message["id"]
        usage = _get(message, "usage")
        for prompt_field, reply_field in _USAGE_FIELDS:
            prompt_tokens = _get_count(usage, prompt_field)
            if prompt_tokens is not None:
                cached_tokens = _get_count(usage, f"{prompt_field}_details", "cached_tokens")
                self.usage = UpstreamUsage(prompt_tokens, cached_tokens, _get_count(usage, reply_field))


def _get(value: Any, *path: str) -> Any:
    """Follows keys into JSON of any shape, and returns None where there is no such key."""
    for key in path:
        value = value.get(key) if isinstance(value, dict) else None
    return value


def _get_count(value: Any, *path: str) -> int | None:
    count = _get(value, *path)
    return count if isinstance(count, int) else None


def _prompt_parts(fields: Mapping[str, Any], dump: DumpJson) -> Iterator[PromptPart]:
    """Yields the prompt of a chat, completions or Responses body. The body has not been validated."""
    for name in _PROMPT_FIELDS:
        value = fields.get(name)
        if name == "prompt" or not isinstance(value, list):
            if value:
                yield _part(name, "", value, dump)
            continue
        for index, item in enumerate(value):
            json_path = f"{name}[{index}]"
            if name != "tools" and isinstance(item, dict) and "role" in item:
                yield from _message_parts(json_path, item, dump)
            else:
                yield _part(json_path, "", item, dump)


def _message_parts(json_path: str, message: Mapping[str, Any], dump: DumpJson) -> Iterator[PromptPart]:
    """Yields a message's content and tool calls. Clients add and drop its other keys from turn to turn."""
    role = str(message["role"])
    content = message.get("content")
    if isinstance(content, list):
        for index, content_part in enumerate(content):
            text = _get(content_part, "text")
            if text is None:
                yield _part(f"{json_path}.content[{index}]", role, content_part, dump)
            else:
                yield _part(f"{json_path}.content[{index}].text", role, text, dump)
    elif content:
        yield _part(f"{json_path}.content", role, content, dump)
    if message.get("tool_calls"):
        yield _part(f"{json_path}.tool_calls", role, message["tool_calls"], dump)


def _part(json_path: str, role: str, value: Any, dump: DumpJson) -> PromptPart:
    if isinstance(value, str):
        return PromptPart(json_path, role, value)
    return PromptPart(json_path, role, dump(value), is_text=False)


def _check_response_isolation(fields: Mapping[str, Any]) -> None:
    """Refuses the fields through which a tenant could reach what an upstream has stored for another tenant."""
    if fields.get("request_id") is not None:
        message = "request_id would choose the response's id, which could be another tenant's. Leave it out."
        raise InvalidRequest(message, param="request_id")
    if fields.get("conversation"):
        message = "A conversation cannot be bound to a tenant. Use previous_response_id."
        raise InvalidRequest(message, param="conversation")


COMPLETION_RULES = RelayRules(OpenAIUsageReader, _prompt_parts, takes_salt=True)
RESPONSES_RULES = replace(
    COMPLETION_RULES, check_isolation=_check_response_isolation, kinds_without_hit_counts=("ollama",)
)
TOKEN_COUNT_RULES = RelayRules(OpenAIUsageReader, check_isolation=_check_response_isolation)
POOLING_RULES = RelayRules(OpenAIUsageReader)
STORED_RESPONSE_RULES = RelayRules(OpenAIUsageReader, is_follow_up=True)
