"""One response, from its body to its place in the store."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import count
from typing import Any

from preheat.api.errors import OPENAI_ERRORS, error_body
from preheat.api.openai.content import check_arguments
from preheat.api.openai.fields import check_count, invalid, missing, refuse_unbuilt
from preheat.api.openai.responses.output import Output
from preheat.api.openai.responses.request import UNBUILT, Continuing, Item, ResponsesBody, read_items
from preheat.api.openai.responses.store import Fingerprint, Stored
from preheat.api.openai.tools import read_format
from preheat.api.translator import GenerationTranslator, Json, TranslatorInput
from preheat.chat import Conversation, GenerationRequest, OutputConstraint
from preheat.errors import NotFound, RequestError
from preheat.events import ChatEvent, ChoiceEnded, Finished, Started
from preheat.utils.safe_json import dump_large_json
from preheat.utils.units import MIB, format_size

MAX_REFERRED_BYTES = 16 * MIB

_NAMED_TTLS = {1800: "30m", 43200: "12h"}  # the only ones that clients can read back


def previous_response_id(fields: Mapping[str, Any]) -> str | None:
    return Continuing.read(fields).previous_response_id


def is_responses_body(fields: Mapping[str, Any]) -> bool:
    has_input = any(fields.get(name) is not None for name in ("input", "instructions", "previous_response_id"))
    return has_input and fields.get("messages") is None


def _error_event(error: RequestError) -> Json:
    """Writes an error that comes before `response.created`. Some clients read its top level, and some its `error`."""
    event = {"type": "error", "code": error.code, "message": str(error), "param": error.param}
    return event | error_body(error) | {"sequence_number": 0}


RESPONSES_ERRORS = replace(OPENAI_ERRORS, stream_event=_error_event)


class ResponsesTranslator(GenerationTranslator):
    ending = b""

    def __init__(self, source: TranslatorInput) -> None:
        super().__init__(source)
        assert source.history, "the route gives every request its history"
        self._history = history = source.history
        self._stored: Stored | None = None
        self._numbers = count()
        self._referred_bytes = 0
        self._response: Json = {}
        self._status = "completed"

        refuse_unbuilt(source.fields, UNBUILT)
        check_count(source.fields.get("input"), source.max_messages, "input")
        self._body = body = ResponsesBody.read(source.fields)
        is_plain = isinstance(source.fields.get("input"), str)
        previous = history.previous
        items = [("previous_response_id", item) for item in (*previous.inputs, *previous.outputs)] if previous else []
        for at, item in enumerate(body.input):
            items.append(("input" if is_plain else f"input[{at}]", self._resolved(item, f"input[{at}]")))
        self._inputs = [item for _, item in items]
        check_count(self._inputs, source.max_messages, "input")
        check_arguments((item.arguments for item in self._inputs), "input")
        self._size = history.body_bytes + self._referred_bytes + (previous.size if previous else 0)
        if body.instructions:
            items.insert(0, ("instructions", Item.read({"role": "system", "content": body.instructions})))
        if not items:
            raise missing("input")
        tools = tuple(wire.tool(f"tools[{at}]", body.ttl) for at, wire in enumerate(body.tools))
        self._format = read_format(
            tools, body.tool_choice, parallel=body.parallel_tool_calls, text=body.text.format, place="text.format"
        )
        variables = body.variables(body.reasoning.effort, body.text.verbosity)
        self.request = GenerationRequest(
            [Conversation(tuple(read_items(items, body.ttl, source.media)), tools, variables)],
            "input",
            logprobs=body.top_logprobs if body.has_logprobs else None,
            constraint=self._format,
            **body.shared(body.max_output_tokens),
        )

    def whole(self, events: Sequence[ChatEvent]) -> Json:
        for event in events:
            self._read(event)
        return self._response

    def chunks(self, event: ChatEvent) -> list[Json]:
        return self._numbered(self._read(event))

    def commit(self) -> None:
        if self._stored and self._history.purge_token.is_current:
            self._history.store.put(self._history.scope.tenant, self._response["id"], self._stored)

    def abort(self, error: RequestError) -> list[Json]:
        if not self._response:
            return []
        events = self._output.close("incomplete")
        failed = {
            "status": "failed",
            "output": self._output.items,
            "error": {"code": "server_error", "message": str(error)},
        }
        return self._numbered([*events, {"type": "response.failed", "response": self._response | failed}])

    def _numbered(self, events: list[Json]) -> list[Json]:
        return [event | {"sequence_number": next(self._numbers)} for event in events]

    def _resolved(self, item: Item, place: str) -> Item:
        found = self._history.store.item(self._history.scope.tenant, item.id or "") if item.is_reference else item
        if found is None:
            raise NotFound(f"{place} refers to an item that is not stored. Send the item itself.", param=place)
        if item.is_reference:
            self._referred_bytes += len(found.model_dump_json(exclude_unset=True))
            if self._referred_bytes > MAX_REFERRED_BYTES:
                raise invalid(place, f"the items referred to are over the limit of {format_size(MAX_REFERRED_BYTES)}")
        return found

    def _read(self, event: ChatEvent) -> list[Json]:
        match event:
            case Started():
                self._start(event)
                return [{"type": f"response.{name}", "response": self._response} for name in ("created", "in_progress")]
            case ChoiceEnded() if self._body.prewarm:
                return []
            case ChoiceEnded(reason="length"):
                self._status = "incomplete"
                return self._output.close(self._status)
            case ChoiceEnded():
                return self._output.ensure_answer() + self._output.close(self._status)
            case Finished():
                self._finish(event)
                return [{"type": f"response.{self._status}", "response": self._response}]
        return self._output.add(event)

    def _start(self, start: Started) -> None:
        body = self._body
        self._output = Output(self.id, {tool.name for tool in body.tools if tool.type == "custom"})
        head = {"id": f"resp_{self.id}", "object": "response", "created_at": self.created, "model": self.model}
        progress: Json = {
            "status": "in_progress",
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._response = head | progress | _echo(body, self._format)
        settings = {
            "model_changed": self.model,
            "tools_changed": self._response["tools"],
            "reasoning_effort_changed": body.reasoning.effort,
            "verbosity_changed": body.text.verbosity,
        }
        self._fingerprint = Fingerprint.of(self._history.scope, settings, start.prompt)
        if body.prompt_cache_options and (compared := body.prompt_cache_options.comparison_response_id):
            earlier = self._history.store.get(self._history.scope.tenant, compared)
            diagnosis = self._fingerprint.diagnose(earlier.fingerprint if earlier else None, start)
            self._response["prompt_cache_diagnostics"] = diagnosis

    def _finish(self, end: Finished) -> None:
        is_whole, items = self._status == "completed", self._output.items
        self._response = self._response | {
            "status": self._status,
            "completed_at": int(time.time()) if is_whole else None,
            "incomplete_details": None if is_whole else {"reason": "max_output_tokens"},
            "output": items,
            "usage": {
                "input_tokens": end.prompt.tokens,
                "input_tokens_details": {"cached_tokens": end.prompt.cached, "cache_write_tokens": end.prompt.written},
                "output_tokens": end.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": end.reasoning_tokens},
                "total_tokens": end.prompt.tokens + end.completion_tokens,
            },
        }
        self._stored = Stored(self._fingerprint)
        if self._body.store:
            outputs, size = list(map(Item.read, items)), self._size + len(dump_large_json(items))
            self._stored = Stored(self._fingerprint, self._response, self._inputs, outputs, size)


def _echo(body: ResponsesBody, format_: OutputConstraint) -> Json:
    """The settings that a response repeats, in the shapes that clients expect."""
    same = ("instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "previous_response_id")
    echo = {name: getattr(body, name) for name in (*same, "temperature", "top_p", "top_logprobs")}
    echo |= {name: value or None for name, value in body.labels.items()}
    echo["prompt_cache_retention"] = body.prompt_cache_retention and body.prompt_cache_retention.replace("-", "_")
    if (options := body.prompt_cache_options) and options.ttl in _NAMED_TTLS:
        named = {"mode": options.mode, "ttl": _NAMED_TTLS[int(options.ttl)]}
        echo["prompt_cache_options"] = named | {"comparison_response_id": options.comparison_response_id}

    echo["tools"] = []
    for tool in body.tools:
        grammar = tool.format.model_dump() if tool.format.type == "grammar" else {"type": "text"}
        own = {"format": grammar} if tool.type == "custom" else {"parameters": tool.parameters, "strict": tool.strict}
        echo["tools"].append({"type": tool.type, "name": tool.name, "description": tool.description} | own)
    kinds, choice = {tool.name: tool.type for tool in body.tools}, body.tool_choice.type
    named_tools = [{"type": kinds[tool.name], "name": tool.name} for tool in format_.tools]
    allowed = {"type": choice, "mode": "required" if format_.must_call else "auto", "tools": named_tools}
    is_named = choice in ("function", "custom")
    echo["tool_choice"] = named_tools[0] if is_named else allowed if choice == "allowed_tools" else choice

    text = body.text.format
    schema = {"name": text.name, "schema": format_.schema, "strict": text.strict, "description": text.description}
    shape = {"type": text.type} | (schema if text.type == "json_schema" else {})
    return echo | {
        "text": {"format": shape, "verbosity": body.text.verbosity},
        "reasoning": {"effort": body.reasoning.effort},
        "truncation": "disabled",
    }
