"""Writes the request's settings that every response object repeats, in the shapes that clients validate."""

from collections.abc import Mapping

from preheat.api.openai.responses.request import ResponsesBody
from preheat.api.openai.responses.tools import ClientName, ResponsesTool
from preheat.api.openai.tools import CallableTool, TextFormat
from preheat.api.translator import Json
from preheat.chat import OutputConstraint

_VERBATIM_FIELDS = (
    "instructions",
    "max_output_tokens",
    "metadata",
    "parallel_tool_calls",
    "previous_response_id",
    "temperature",
    "top_p",
    "top_logprobs",
)
_TTL_NAMES = {1800: "30m", 43200: "12h"}  # by seconds; clients can read back no other TTL


def echo_settings(body: ResponsesBody, constraint: OutputConstraint, client_names: Mapping[str, ClientName]) -> Json:
    """Returns the fields of a response that only repeat its request."""
    settings = {name: getattr(body, name) for name in _VERBATIM_FIELDS}
    settings |= {name: value or None for name, value in body.partition_fields.items()}
    retention = body.prompt_cache_retention
    settings["prompt_cache_retention"] = "in_memory" if retention == "in-memory" else retention
    options = body.prompt_cache_options
    if options and options.ttl in _TTL_NAMES:
        settings["prompt_cache_options"] = {
            "mode": options.mode,
            "ttl": _TTL_NAMES[int(options.ttl)],
            "comparison_response_id": options.comparison_response_id,
        }
    return settings | {
        "tools": [_tool_json(tool) for tool in body.tools],
        "tool_choice": _tool_choice_json(body, constraint, client_names),
        "text": {"format": _format_json(body.text.format, constraint), "verbosity": body.text.verbosity},
        "reasoning": {"effort": body.reasoning.effort},
        "truncation": body.truncation,
    }


def _tool_json(tool: ResponsesTool) -> Json:
    if tool.type in ("function", "custom"):
        return _callable_json(tool)
    if tool.type == "namespace":
        members = list(map(_callable_json, tool.tools))
        return {"type": tool.type, "name": tool.name, "description": tool.description or "", "tools": members}
    return tool.model_dump(exclude_unset=True)


def _callable_json(tool: CallableTool) -> Json:
    header: Json = {"type": tool.type, "name": tool.name, "description": tool.description}
    if tool.type == "function":
        return header | {"parameters": tool.parameters, "strict": tool.strict}
    if tool.format.type == "grammar":
        return header | {"format": tool.format.model_dump(exclude={"grammar"})}
    return header | {"format": {"type": "text"}}


def _tool_choice_json(
    body: ResponsesBody, constraint: OutputConstraint, client_names: Mapping[str, ClientName]
) -> Json | str:
    """Writes the tool choice as the Responses API spells it, even if the client used the form of chat completions."""
    names = [client_names[tool.name] for tool in constraint.tools]
    callable_tools = [{"type": name.type, **name.fields} for name in names]
    if body.tool_choice.names_one_tool:
        return callable_tools[0]
    if body.tool_choice.type == "allowed_tools":
        mode = "required" if constraint.must_call else "auto"
        return {"type": "allowed_tools", "mode": mode, "tools": callable_tools}
    return body.tool_choice.type


def _format_json(text_format: TextFormat, constraint: OutputConstraint) -> Json:
    if text_format.type != "json_schema":
        return {"type": text_format.type}
    return {
        "type": "json_schema",
        "name": text_format.name,
        "schema": constraint.schema,
        "strict": text_format.strict,
        "description": text_format.description,
    }
