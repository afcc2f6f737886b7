"""A chat request in llama-server's terms."""

import json
from collections.abc import Sequence
from typing import Any

from preheat.chat import ChatRequest, Message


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


_ASCII = "root ::= [ -~]+"


def messages_body(request: ChatRequest) -> dict[str, Any]:
    return {"messages": [_message(message) for message in request.messages]}


def sampling_body(request: ChatRequest, room: int) -> dict[str, Any]:
    """Built field by field, so that nothing of a client's can choose a slot or an adapter."""
    sampling = request.sampling
    fields = {
        "n_predict": min(request.max_tokens or room, room),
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
    }
    return {name: value for name, value in fields.items() if value is not None}


def _message(message: Message) -> dict[str, Any]:
    calls = [
        {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": json.dumps(call.arguments)}}
        for call in message.tool_calls
    ]
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": message.parts or message.content} | message.optional_fields(calls)
