"""A task in llama-server's terms, and its logprobs in ours."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from preheat.backends.local.task import Task
from preheat.chat import Conversation, Format, Message, Schema
from preheat.events import Logprob
from preheat.text.grammar import ANY_OBJECT, arguments_schema, is_usable

_ASCII = "root ::= [ -~]+"
_UNSAID = {"name": "", "description": "", "parameters": {}}


def prefill_body(tokens: Sequence[int], slot: int) -> dict[str, Any]:
    """Leaves exactly these tokens in the slot. A token must be sampled, and one that is not UTF-8 is an error."""
    return {
        "prompt": tokens,
        "id_slot": slot,
        "cache_prompt": True,
        "n_predict": 1,
        "temperature": 0,
        "grammar": _ASCII,
    }


def messages_body(conversation: Conversation) -> dict[str, Any]:
    tools = [{"type": "function", "function": _UNSAID | tool.definition["function"]} for tool in conversation.tools]
    body = {"messages": list(map(_message, conversation.messages)), "chat_template_kwargs": conversation.variables}
    return body | ({"tools": tools} if tools else {})


def sampling_body(task: Task, choice: int, context: int) -> dict[str, Any]:
    """Built field by field, so that nothing of a client's can choose a slot or an adapter."""
    request, sampling = task.request, task.sampling(choice)
    fields = {
        "n_predict": task.max_tokens(context),
        "stop": request.stop,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": None if sampling.top_k is None else min(sampling.top_k, 2**31 - 1),
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty or None,
        "frequency_penalty": sampling.frequency_penalty or None,
        "logit_bias": list(sampling.logit_bias.items()),
        "seed": None if sampling.seed is None else sampling.seed % (2**32 - 1),  # which itself means random
        "n_probs": None if request.logprobs is None else max(request.logprobs, 1),
        "preserved_tokens": task.markers,
    }
    return {name: value for name, value in fields.items() if value is not None}


def reply_schema(format_: Format) -> Schema:
    """llama-server constrains a whole reply or none of it, so a forced call is plain JSON, with no markers."""
    parts = {f"tool{at}": arguments_schema(tool) for at, tool in enumerate(format_.tools)}
    parts = {name: schema if is_usable(schema) else ANY_OBJECT for name, schema in parts.items()}
    calls = [
        {
            "type": "object",
            "properties": {"name": {"const": tool.name}, "arguments": {"$ref": f"#/$defs/{name}"}},
            "required": ["name", "arguments"],
        }
        for name, tool in zip(parts, format_.tools, strict=True)
    ]
    answers: list[Schema] = list(calls)
    if calls and format_.parallel:
        answers.append({"type": "array", "items": {"anyOf": calls}, "minItems": 1})
    if format_.schema is not None and not format_.must_call:
        parts["text"] = format_.schema
        answers.append({"$ref": "#/$defs/text"})
    return {"anyOf": answers, "$defs": {name: _moved(schema, f"#/$defs/{name}") for name, schema in parts.items()}}


def read_logprobs(entries: Sequence[Mapping[str, Any]], alternatives: int) -> list[Logprob]:
    def read(entry: Mapping[str, Any]) -> Logprob:
        top = list(map(read, entry.get("top_logprobs", ())[:alternatives]))
        return Logprob(bytes(entry["bytes"]), -9999 if entry["logprob"] is None else max(entry["logprob"], -9999), top)

    return [read(entry) for entry in entries if entry["bytes"]]


def _moved(schema: Any, root: str) -> Any:
    if isinstance(schema, Mapping):
        moved = {key: _moved(value, root) for key, value in schema.items()}
        if isinstance(target := moved.get("$ref"), str):  # any other would be a URL, which llama-server might fetch
            moved["$ref"] = root + target.partition("#")[2]
        return moved
    return [_moved(item, root) for item in schema] if isinstance(schema, list) else schema


def _message(message: Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
        for call in message.tool_calls
    ]
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": message.parts or message.content} | message.optional_fields(calls)
