"""Writes a typed request as the body of a chat completion, in the dialect that an upstream's kind understands."""

import json
from collections.abc import Iterator, Mapping, Set
from dataclasses import asdict, replace
from typing import Any

from preheat.api.openai.unsupported import KINDS_WITHOUT_ADAPTERS
from preheat.api.translator import Json
from preheat.backends.relay import DumpJson, PromptPart
from preheat.chat import Conversation, GenerationRequest, Message, OutputConstraint, Sampling, Tool
from preheat.config.settings import UpstreamKind
from preheat.errors import InvalidRequest
from preheat.text.message_order import Shape, fit_roles

# A strict server refuses a field that it does not know, so each of these extensions goes only to the kinds that do.
_KINDS_WITH_TEMPLATE_VARIABLES = {"vllm", "sglang", "preheat", "llama.cpp"}
_KINDS_WITH_CONTINUATION_FIELD = {"vllm", "sglang", "preheat"}
_KINDS_THAT_CONTINUE_UNASKED = {"llama.cpp", "ollama"}
_KINDS_WITH_ANY_ORDER_OF_ROLES = {"preheat", "openai"}
_VERBATIM_FIELDS = (
    "model",
    "chat_template_kwargs",
    "reasoning_effort",
    "prompt_cache_key",
    "prompt_cache_retention",
    "safety_identifier",
    "user",
    "min_tokens",
    "ignore_eos",
)
_SHAPES_THAT_TEMPLATES_REFUSE = (Shape.LATER_INSTRUCTION, Shape.USER_AFTER_USER)


def with_callable_tools_listed(request: GenerationRequest) -> GenerationRequest:
    """Lists the tools that a search has found too, since an upstream reads calls only of those that it is sent."""
    conversation = request.conversation
    listed = {tool.name for tool in conversation.tools}
    found = [tool for tool in request.constraint.tools if tool.name not in listed]
    return replace(request, prompts=[replace(conversation, tools=(*conversation.tools, *found))])


def chat_body(
    request: GenerationRequest, fields: Mapping[str, Any], kinds: Set[UpstreamKind], *, stream: bool
) -> tuple[Json, list[str]]:
    """Returns the body, and the names of the client's `fields` that upstreams of these kinds cannot be told of."""
    conversation = request.conversation
    body = {name: fields[name] for name in _VERBATIM_FIELDS if fields.get(name) is not None}
    skipped = []

    messages = conversation.messages
    if not kinds <= _KINDS_WITH_ANY_ORDER_OF_ROLES:
        messages = fit_roles(messages, lambda shape: shape not in _SHAPES_THAT_TEMPLATES_REFUSE)
    body["messages"] = [_message_json(message, kinds) for message in messages]
    if conversation.tools:
        body["tools"] = [_tool_json(tool, kinds) for tool in conversation.tools]
        body |= _tool_choice_fields(request.constraint, len(conversation.tools))
        is_named = request.constraint.must_call and len(request.constraint.tools) == 1
        if 0 < len(request.constraint.tools) < len(conversation.tools) and not is_named:
            skipped.append("tool_choice.tools")  # few servers can narrow the tools that a reply may call
    if request.constraint.schema is not None:
        json_schema = {"name": "response", "schema": request.constraint.schema, "strict": True}
        body["response_format"] = {"type": "json_schema", "json_schema": json_schema}
    if conversation.continues_final_message:
        body |= _continuation_fields(kinds)

    if conversation.variables and kinds <= _KINDS_WITH_TEMPLATE_VARIABLES:
        body["chat_template_kwargs"] = conversation.variables
    else:
        skipped += ["thinking"] if fields.get("thinking") else []
        skipped += ["output_config.effort"] if (fields.get("output_config") or {}).get("effort") else []
    if kinds == {"preheat"}:
        body |= {name: fields[name] for name in ("prompt_cache_options",) if fields.get(name)}
        body |= _breakpoint_fields(request.caching.ttl, kinds)
    elif request.caching.ttl or any(source.ttl for source in conversation.sources):
        skipped.append("cache_control")

    if request.adapters is not None and not kinds & KINDS_WITHOUT_ADAPTERS:
        body["lora"] = fields["lora"]
    neutral = asdict(Sampling())
    body |= {name: value for name, value in asdict(request.sampling).items() if value != neutral[name]}
    if request.max_tokens is not None:
        body["max_completion_tokens" if kinds == {"openai"} else "max_tokens"] = max(request.max_tokens, 1)
    if request.logprobs is not None:
        body |= {"logprobs": True, "top_logprobs": request.logprobs}
    if request.stop:
        body["stop"] = request.stop
    if stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return body, skipped


def conversation_parts(conversation: Conversation, dump: DumpJson) -> Iterator[PromptPart]:
    """Yields the prompt's parts as they are for a chat body, but with their places in the body that the client sent."""
    for tool in conversation.tools:
        yield PromptPart(tool.source.json_path, "", dump(tool.definition), is_text=False)
    for message in conversation.messages:
        for part in message.text_parts:
            if part.end > part.start:
                text = message.content[part.start : part.end]
                yield PromptPart(part.source.json_path, message.role, text, offset=part.source.offset)
        for call in message.tool_calls:
            yield PromptPart(call.source.json_path, message.role, dump([call.name, call.arguments]), is_text=False)


def _message_json(message: Message, kinds: Set[UpstreamKind]) -> Json:
    calls = [call.in_openai_form(json.dumps(call.arguments, ensure_ascii=False)) for call in message.tool_calls]
    fields: Json = {"role": message.role, "content": message.parts or message.content}
    if calls:
        fields["tool_calls"] = calls
    if message.role == "tool":
        fields["tool_call_id"] = message.tool_call_id
    if message.reasoning and "openai" not in kinds:
        fields["reasoning_content"] = message.reasoning
        if kinds <= {"vllm", "ollama"}:
            fields["reasoning"] = message.reasoning
    sources = [part.source for part in message.text_parts] + [call.source for call in message.tool_calls]
    return fields | _breakpoint_fields(max((source.ttl or 0 for source in sources), default=0), kinds)


def _tool_json(tool: Tool, kinds: Set[UpstreamKind]) -> Json:
    definition = tool.definition
    if tool.strict:
        definition["function"]["strict"] = True
    return definition | _breakpoint_fields(tool.source.ttl, kinds)


def _breakpoint_fields(ttl: float | None, kinds: Set[UpstreamKind]) -> Json:
    """Only another preheat server takes a cache breakpoint with its lifetime."""
    return {"cache_control": {"ttl": f"{ttl:f}s"}} if ttl and kinds == {"preheat"} else {}


def _tool_choice_fields(constraint: OutputConstraint, offered: int) -> Json:
    fields: Json = {} if constraint.parallel else {"parallel_tool_calls": False}
    if not constraint.tools:
        return {"tool_choice": "none"}
    if not constraint.must_call:
        return fields
    # llama-server takes no named tool, so this form is better where it will do.
    if len(constraint.tools) > 1 or offered == 1:
        return fields | {"tool_choice": "required"}
    return fields | {"tool_choice": {"type": "function", "function": {"name": constraint.tools[0].name}}}


def _continuation_fields(kinds: Set[UpstreamKind]) -> Json:
    if kinds <= _KINDS_WITH_CONTINUATION_FIELD:
        return {"continue_final_message": True, "add_generation_prompt": False}
    if kinds <= _KINDS_THAT_CONTINUE_UNASKED:
        return {}
    message = (
        "The last message is the assistant's, and this upstream is not known to continue one. End with a user's "
        "message, or set upstream_kind if it is vLLM, SGLang, llama.cpp or Ollama."
    )
    raise InvalidRequest(message, code="unsupported_parameter", param="messages")
