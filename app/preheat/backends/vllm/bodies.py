"""Writes the bodies that vLLM is sent, and refuses the fields that could reach another tenant or preheat's module."""

from collections.abc import Iterator, Mapping
from typing import Any

from blake3 import blake3

from preheat.backends.relay import RawRequest
from preheat.backends.relaying.requests import check_isolation, dump_body
from preheat.backends.vllm.chunks import Ticket
from preheat.backends.vllm.server.client import ticket_fields
from preheat.errors import InvalidRequest

Fields = Mapping[str, Any]

_REFUSED_FIELDS = {
    "ec_transfer_params": "would reach vLLM's connectors, which serve every tenant",
    "request_id": "would choose the name under which vLLM knows the request, which could be another tenant's",
    "priority": "would let one tenant's requests hold back another's",
}
_LIMIT_FIELDS = ("max_completion_tokens", "max_tokens")
_UNLIMITED = -1
_MEDIA_URL_KEYS = ("image_url", "audio_url", "video_url")
_BREAKPOINT_KEYS = ("cache_control", "prompt_cache_breakpoint")
_PROMPT_FIELDS = (
    "messages",
    "prompt",
    "tools",
    "documents",
    "add_generation_prompt",
    "add_special_tokens",
    "continue_final_message",
    "chat_template_kwargs",
    "reasoning_effort",
    "response_format",
)


def check_request(request: RawRequest, *, fetches_media: bool) -> None:
    """Refuses a request that could reach what is not its tenant's.

    `fetches_media` says that the operator has given vLLM a list of the domains from which it may fetch.
    """
    check_isolation(request)
    fields = request.fields
    extra_arguments = fields.get("vllm_xargs")
    for name, reason in _REFUSED_FIELDS.items():
        if fields.get(name) or (isinstance(extra_arguments, dict) and extra_arguments.get(name)):
            raise InvalidRequest(f"{name} {reason}. Leave it out.", param=name)
    for json_path, part in _content_parts(fields):
        if part.get("uuid") is not None:
            message = f"{json_path}.uuid would name a medium in a cache that all tenants share. Leave it out."
            raise InvalidRequest(message, param=f"{json_path}.uuid")
        if not fetches_media and not all(url.startswith("data:") for url in _media_urls(part)):
            message = (
                f"{json_path} must hold its data itself, as a data: URL, unless vLLM's --allowed-media-domains is set."
            )
            raise InvalidRequest(message, param=json_path)


def engine_body(request: RawRequest, model: str, context: int, ticket: Ticket) -> bytes:
    """Returns the JSON to send. Fields that preheat does not know pass unchanged."""
    fields = {**request.fields, "model": model, **ticket_fields(ticket)}
    if any(_content_parts(fields)):
        fields["messages"] = [_with_engine_parts(message, ticket.cache_salt) for message in fields["messages"]]
    if fields.get("stream"):
        options = fields.get("stream_options") or {}
        fields["stream_options"] = {**options, "include_usage": True} if isinstance(options, dict) else options
    is_prewarm = bool(request.parsed and request.parsed.max_tokens == 0)
    return dump_body(_with_engine_limits(fields, context, is_prewarm=is_prewarm), is_large=request.is_large)


def wants_streamed_usage(fields: Fields) -> bool:
    options = fields.get("stream_options")
    return isinstance(options, dict) and bool(options.get("include_usage"))


def prompt_fields(fields: Fields) -> dict[str, Any]:
    """Returns the fields that decide a request's tokens, as /tokenize takes them."""
    chosen = {name: fields[name] for name in _PROMPT_FIELDS if fields.get(name) is not None}
    if isinstance(chosen.get("messages"), list):
        chosen["messages"] = [_with_reasoning(_with_engine_parts(message, salt="")) for message in chosen["messages"]]
    return chosen


def has_media(fields: Fields) -> bool:
    return any(_media_urls(part) or "input_audio" in part for _, part in _content_parts(fields))


def has_breakpoints(fields: Fields) -> bool:
    """Says whether a message, a part or a tool has a cache breakpoint, in a body that has not been validated."""
    holders = [*_objects(fields.get("messages")), *_objects(fields.get("tools"))]
    holders += [part for _, part in _content_parts(fields)]
    return any(holder.get(key) is not None for holder in holders for key in _BREAKPOINT_KEYS)


def _objects(value: object) -> list[dict[str, Any]]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def _content_parts(fields: Fields) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each part of the messages' content, with its JSON path."""
    messages = fields.get("messages")
    for index, message in enumerate(messages if isinstance(messages, list) else ()):
        content = message.get("content") if isinstance(message, dict) else None
        if isinstance(content, list):
            for position, part in enumerate(content):
                if isinstance(part, dict):
                    yield f"messages[{index}].content[{position}]", part


def _media_urls(part: Fields) -> list[str]:
    """Returns a part's URLs. vLLM takes each alone or in an object, and whatever the part's type."""
    values = [part[key] for key in _MEDIA_URL_KEYS if part.get(key) is not None]
    return [str(value.get("url") if isinstance(value, dict) else value) for value in values]


def _with_engine_limits(fields: Fields, context: int, *, is_prewarm: bool) -> Fields:
    """Replaces a limit on the reply that vLLM would refuse, though preheat's API takes it."""
    if is_prewarm or (fields.get("max_tokens") == 0 and "prompt" in fields and not fields.get("echo")):
        # Unless it is to echo a prompt, vLLM cannot compute one and generate nothing.
        kept = {name: value for name, value in fields.items() if name not in (*_LIMIT_FIELDS, "min_tokens")}
        return kept | {"max_tokens": 1}
    limits = {name: fields[name] for name in _LIMIT_FIELDS if isinstance(fields.get(name), int)}
    return {**fields, **{name: context for name, limit in limits.items() if limit == _UNLIMITED or limit > context}}


def _with_reasoning(message: Any) -> Any:
    """vLLM's chat route takes `reasoning_content` for `reasoning`, and its /tokenize does not."""
    if isinstance(message, dict) and message.get("reasoning") is None and message.get("reasoning_content") is not None:
        return {**message, "reasoning": message["reasoning_content"]}
    return message


def _with_engine_parts(message: Any, salt: str) -> Any:
    if not (isinstance(message, dict) and isinstance(message.get("content"), list)):
        return message
    parts = [_engine_part(part, salt) if isinstance(part, dict) else part for part in message["content"]]
    return {**message, "content": parts}


def _engine_part(part: Fields, salt: str) -> Fields:
    """Takes a part's breakpoint off, which vLLM would refuse or hand to the template, and names its medium.

    vLLM would name a medium by its data alone, in caches whose speed would show one tenant what another has sent.
    """
    part = {key: value for key, value in part.items() if key not in _BREAKPOINT_KEYS}
    urls = _media_urls(part)
    if urls and all(url.startswith("data:") for url in urls):  # what another URL leads to may change
        part["uuid"] = blake3("\n".join([salt, *urls]).encode()).hexdigest()
    return part
