"""This module checks a request that is to be relayed, and writes its body and headers."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from preheat.backends.relay import RawRequest
from preheat.chat import sorted_keys
from preheat.errors import InvalidRequest
from preheat.utils.safe_json import dump_large_json

_RELAYED_REQUEST_HEADERS = ("accept", "openai-beta", "traceparent", "tracestate")


def relayed_headers(request: RawRequest) -> dict[str, str]:
    """Returns those of the client's headers that are sent on. Its key and its cookies are never among them."""
    return select_headers(request.headers, _RELAYED_REQUEST_HEADERS)


def dump_body(fields: Mapping[str, Any], *, is_large: bool) -> bytes:
    if is_large:
        return dump_large_json(fields)
    return json.dumps(fields, separators=(",", ":")).encode()


def with_sorted_tools(request: RawRequest) -> RawRequest:
    """Sorts the tools and their keys, so that the same tools make the same prefix."""
    tools = request.fields.get("tools")
    if not isinstance(tools, list):
        return request
    sorted_tools = sorted(sorted_keys(tools), key=_tool_sort_key)
    return replace(request, fields={**request.fields, "tools": sorted_tools})


def check_isolation(request: RawRequest) -> None:
    """Refuses a request with a field that could reach another tenant's state in the upstream."""
    fields = request.fields
    vllm_arguments = fields.get("vllm_xargs")
    has_nested_transfer = isinstance(vllm_arguments, dict) and vllm_arguments.get("kv_transfer_params")
    if fields.get("kv_transfer_params") or has_nested_transfer:
        message = "kv_transfer_params would reach the upstream's KV connector, which serves every tenant. Leave it out."
        raise InvalidRequest(message, param="kv_transfer_params")
    request.rules.check_isolation(fields)


def select_headers(headers: Mapping[str, str], names: Iterable[str]) -> dict[str, str]:
    """Returns those of the named headers that are present, and safe to send on because they are printable ASCII."""
    selected = {}
    for name in names:
        value = headers.get(name)
        if value is not None and value.isascii() and value.isprintable():
            selected[name] = value
    return selected


def _tool_sort_key(tool: object) -> str:
    """Orders tools by name, and then by their whole text. The body is not validated, so a tool can be any JSON."""
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    name = function.get("name") if isinstance(function, dict) else ""
    return f"{name}\0{tool}"
