"""Writes the bodies of requests to llama-server."""

import json
from collections.abc import Sequence
from typing import Any

from preheat.backends.llamacpp.schemas import grammar_tool, reply_schema
from preheat.chat import Conversation, Message
from preheat.frontend.engine_request import EngineRequest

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
    """The tools go straight to the template, so the prompt is the same whichever of them the model may call."""
    variables = dict(conversation.variables)
    if conversation.tools:
        functions = (_UNSAID | tool.definition["function"] for tool in conversation.tools)
        variables["tools"] = [{"type": "function", "function": function} for function in functions]
    return {"messages": list(map(_message, conversation.messages)), "chat_template_kwargs": variables}


def prompt_body(task: EngineRequest) -> dict[str, Any]:
    """Returns the fields that all of a task's choices share. It can take a while over large schemas."""
    if not (task.is_parsed_by_engine and task.conversation):
        return {"prompt": task.tokens, "return_tokens": True, "preserved_tokens": task.markers}
    format_ = task.request.constraint
    body = messages_body(task.tool_format.adapt(task.conversation)) | {"timings_per_token": True}
    if format_.is_forced:
        body["json_schema"] = reply_schema(format_)
    elif format_.tools and task.tool_format.is_native:
        body["tools"] = list(map(grammar_tool, format_.tools))
        if not format_.parallel:  # otherwise the template decides
            body["parallel_tool_calls"] = False
    return body


def sampling_body(task: EngineRequest, choice: int, context: int) -> dict[str, Any]:
    """It is built field by field, so that nothing of a client's can choose a slot or an adapter."""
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
    }
    return {name: value for name, value in fields.items() if value is not None}


def _message(message: Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
        for call in message.tool_calls
    ]
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": message.parts or message.content} | message.optional_fields(calls)
