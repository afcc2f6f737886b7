"""Translates one request of the Responses API: reads its body, writes its events, and stores the response."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from preheat.api.errors import OPENAI_ERRORS, error_body
from preheat.api.openai.content import check_arguments
from preheat.api.openai.fields import check_message_count, invalid, missing
from preheat.api.openai.responses.echo import echo_settings
from preheat.api.openai.responses.fingerprint import PromptFingerprint
from preheat.api.openai.responses.output import OutputBuilder
from preheat.api.openai.responses.request import (
    SKIPPED_FIELDS,
    UNSUPPORTED_FIELDS,
    ContinuationFields,
    Item,
    ResponsesBody,
    read_items,
    without_unreadable,
)
from preheat.api.openai.responses.store import StoredResponse
from preheat.api.openai.responses.tools import OfferedTools
from preheat.api.openai.tools import read_constraint
from preheat.api.openai.unsupported import refuse_unsupported
from preheat.api.translator import GenerationTranslator, Json, TranslatorInput
from preheat.chat import Conversation, GenerationRequest
from preheat.errors import InvalidRequest, NotFound, PromptTooLong, RequestError
from preheat.events import ChatEvent, ChoiceEnded, Finished, Started
from preheat.utils.safe_json import dump_large_json
from preheat.utils.units import MIB, format_size

MAX_REFERRED_BYTES = 16 * MIB
"""A short body can refer to stored items many times, so their total size has a limit of its own."""


def previous_response_id(fields: Mapping[str, Any]) -> str | None:
    return ContinuationFields.read(fields).previous_response_id


def is_responses_body(fields: Mapping[str, Any]) -> bool:
    """Recognizes this API's body among those that are sent to /cache/explain."""
    has_input = any(fields.get(name) is not None for name in ("input", "instructions", "previous_response_id"))
    return has_input and fields.get("messages") is None


def token_count_json(tokens: int) -> Json:
    return {"object": "response.input_tokens", "input_tokens": tokens}


def _error_event(error: RequestError) -> Json:
    """Writes an error that comes before `response.created`. Some clients read its top level, and some its `error`."""
    event = {"type": "error", "code": error.code, "message": str(error), "param": error.param}
    return event | error_body(error) | {"sequence_number": 0}


RESPONSES_ERRORS = replace(OPENAI_ERRORS, stream_event=_error_event)


class ResponsesTranslator(GenerationTranslator):
    """Builds a response object from the backend's events. A stream also tells of each step, in numbered events."""

    ending = b""

    def __init__(self, source: TranslatorInput) -> None:
        super().__init__(source)
        assert source.history, "the route gives every request its history"
        self._history = source.history
        self._response: Json = {}  # empty until the backend's first event, or the stream's first keep-alive
        self._final_status = "completed"
        self._to_store: StoredResponse | None = None
        self._sequence_numbers = count()
        self._referred_bytes = 0

        refuse_unsupported(source.fields, UNSUPPORTED_FIELDS)
        check_message_count(source.fields.get("input"), source.max_messages, "input")
        self._body = body = ResponsesBody.read(source.fields)
        items = self._gather_items(input_is_string=isinstance(source.fields.get("input"), str))
        self._inputs = [item for _, item in items]
        check_message_count(self._inputs, source.max_messages, "input")
        check_arguments((item.arguments for item in self._inputs), "input")
        # The instructions are not among the stored inputs, so a later response does not inherit them.
        if body.instructions:
            items.insert(0, ("instructions", Item.read({"role": "system", "content": body.instructions})))
        if not items:
            raise missing("input")

        for index, (json_path, item) in enumerate(items):
            readable, lost = without_unreadable(json_path, item, source.media)
            items[index] = (json_path, readable)
            self.skipped += lost

        ttl = body.default_ttl
        self._offered = OfferedTools.read(body.tools, ttl)
        self.skipped += [*(name for name in SKIPPED_FIELDS if source.fields.get(name)), *self._offered.skipped]
        tools = tuple(self._offered.tools)
        self._constraint = read_constraint(
            tools,
            body.tool_choice,
            parallel=body.parallel_tool_calls,
            text_format=body.text.format,
            format_path="text.format",
        )
        variables = body.template_variables(body.reasoning.effort, body.text.verbosity)
        self.request = GenerationRequest(
            [Conversation(tuple(read_items(items, ttl, source.media)), tools, variables)],
            "input",
            logprobs=body.top_logprobs if body.wants_logprobs else None,
            constraint=self._constraint,
            **body.request_options(body.max_output_tokens),
        )
        self._output = OutputBuilder(self.id, self._offered.client_names)

    def whole(self, events: Sequence[ChatEvent]) -> Json:
        for event in events:
            self._apply(event)
        return self._response

    def chunks(self, event: ChatEvent) -> list[Json]:
        return self._numbered(self._apply(event))

    def keep_alive(self) -> list[Json]:
        """Sends real events during a long prefill, since Codex pays no heed to comments and would time out."""
        return self._numbered(self._in_progress_events())

    def explain_overflow(self, error: PromptTooLong) -> RequestError:
        if self._body.truncation != "auto":
            return error
        message = (
            f'{error} truncation "auto" is not supported, since dropping early turns would miss the cache in each.'
        )
        return InvalidRequest(message, code=error.code, param="truncation")

    def commit(self) -> None:
        if self._to_store and self._history.purge_token.is_current:
            self._history.store.put(self._history.scope.tenant, self._response["id"], self._to_store)

    def abort(self, error: RequestError) -> list[Json]:
        if not self._response:
            return []
        events = self._output.close_item("incomplete")
        failed = self._response | {
            "status": "failed",
            "output": self._output.items,
            "error": {"code": "server_error", "message": str(error)},
        }
        return self._numbered([*events, {"type": "response.failed", "response": failed}])

    def _gather_items(self, *, input_is_string: bool) -> list[tuple[str, Item]]:
        """Returns the previous response's items and then the body's, each with the JSON path that it came from."""
        items = []
        previous = self._history.previous
        if previous:
            items += [("previous_response_id", item) for item in (*previous.inputs, *previous.outputs)]
        for index, item in enumerate(self._body.input):
            json_path = "input" if input_is_string else f"input[{index}]"
            if item.is_reference:
                item = self._follow_reference(item, json_path)
            items.append((json_path, item))
        return items

    def _follow_reference(self, reference: Item, json_path: str) -> Item:
        """Returns the stored output item that a reference names, and counts its size against the limit."""
        item = self._history.store.output_item(self._history.scope.tenant, reference.id or "")
        if item is None:
            raise NotFound(f"{json_path} refers to an item that is not stored. Send the item itself.", param=json_path)
        self._referred_bytes += len(item.model_dump_json(exclude_unset=True))
        if self._referred_bytes > MAX_REFERRED_BYTES:
            raise invalid(json_path, f"the items referred to are over the limit of {format_size(MAX_REFERRED_BYTES)}")
        return item

    def _numbered(self, events: list[Json]) -> list[Json]:
        return [event | {"sequence_number": next(self._sequence_numbers)} for event in events]

    def _apply(self, event: ChatEvent) -> list[Json]:
        """Updates the response with one of the backend's events, and returns the stream's events that tell of it."""
        match event:
            case Started():
                return self._in_progress_events(self._diagnose(event))
            case ChoiceEnded() if self._body.prewarm:
                return []
            case ChoiceEnded(reason="length"):
                self._final_status = "incomplete"
                return self._output.close_item(self._final_status)
            case ChoiceEnded():
                return self._output.ensure_answer() + self._output.close_item(self._final_status)
            case Finished():
                self._finish(event)
                return [{"type": f"response.{self._final_status}", "response": self._response}]
        return self._output.add(event)

    def _in_progress_events(self, diagnostics: Json | None = None) -> list[Json]:
        """Says that the response is in progress, after creating it if this is the first time."""
        stages = ("in_progress",) if self._response else ("created", "in_progress")
        self._response = (self._response or self._new_response()) | (diagnostics or {})
        return [{"type": f"response.{stage}", "response": self._response} for stage in stages]

    def _new_response(self) -> Json:
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self.created,
            "model": self.model,
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
            **echo_settings(self._body, self._constraint, self._offered.client_names),
        }

    def _diagnose(self, started: Started) -> Json:
        """Takes the prompt's fingerprint, and compares it with an earlier response's if the client has named one."""
        body, history = self._body, self._history
        settings_by_miss_reason = {
            "model_changed": self.model,
            "tools_changed": [(tool.definition, tool.strict) for tool in self._offered.tools],
            "reasoning_effort_changed": body.reasoning.effort,
            "verbosity_changed": body.text.verbosity,
        }
        self._fingerprint = PromptFingerprint.of(history.scope, settings_by_miss_reason, started.prompt)
        options = body.prompt_cache_options
        if not (options and options.comparison_response_id):
            return {}
        earlier = history.store.get(history.scope.tenant, options.comparison_response_id)
        return {
            "prompt_cache_diagnostics": self._fingerprint.diagnose(earlier.fingerprint if earlier else None, started)
        }

    def _finish(self, finished: Finished) -> None:
        """Completes the response, and prepares what `commit` stores."""
        is_complete = self._final_status == "completed"
        # This makes a new dict, because the stream's first events hold the old one.
        self._response = self._response | {
            "status": self._final_status,
            "completed_at": int(time.time()) if is_complete else None,
            "incomplete_details": None if is_complete else {"reason": "max_output_tokens"},
            "output": self._output.items,
            "usage": _usage(finished),
        }
        if self._body.store:
            outputs = [Item.read(item) for item in self._output.items]
            self._to_store = StoredResponse(self._fingerprint, self._response, self._inputs, outputs, self._size())
        else:
            self._to_store = StoredResponse(self._fingerprint)

    def _size(self) -> int:
        """Returns the bytes of JSON that the response holds, with those of the responses that it continues."""
        previous = self._history.previous
        inherited_bytes = previous.size if previous else 0
        output_bytes = len(dump_large_json(self._output.items))
        return inherited_bytes + self._history.body_bytes + self._referred_bytes + output_bytes


def _usage(finished: Finished) -> Json:
    prompt = finished.prompt
    return {
        "input_tokens": prompt.tokens,
        "input_tokens_details": {"cached_tokens": prompt.cached, "cache_write_tokens": prompt.written},
        "output_tokens": finished.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": finished.reasoning_tokens},
        "total_tokens": prompt.tokens + finished.completion_tokens,
    }
