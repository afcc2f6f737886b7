"""Builds the JSON bodies of requests to llama-server."""

import json
from collections.abc import Sequence
from typing import Any

from preheat.backends.llamacpp.schemas.rewrite import forced_reply_schema, tools_for_grammar
from preheat.chat import Conversation, Message
from preheat.frontend.engine_request import EngineRequest

AdapterScales = tuple[float, ...]
"""The scale of each LoRA adapter that llama-server has loaded, by its id. It is empty if there are none."""

_ASCII_GRAMMAR = "root ::= [ -~]+"
_ANY_TOKEN = "!<[2147483647]>"  # every token but one with an id that no model has
_MAX_REPETITIONS = 1000  # llama-server refuses twice as many in one term of a grammar
_FUNCTION_DEFAULTS = {"name": "", "description": "", "parameters": {}}  # for the fields that a tool leaves out
_MAX_TOP_K = 2**31 - 1
_RANDOM_SEED = 2**32 - 1  # llama-server takes this seed to mean a random one, so a client's must stay below it


def prefill_body(tokens: Sequence[int], slot: int) -> dict[str, Any]:
    """Returns a `/completion` request that leaves exactly these tokens in the slot.

    llama-server always samples one token, and fails if that is not UTF-8. So a grammar keeps it to ASCII.
    """
    return {
        "prompt": tokens,
        "id_slot": slot,
        "cache_prompt": True,
        "n_predict": 1,
        "temperature": 0,
        "grammar": _ASCII_GRAMMAR,
    }


def adapters_body(scales: AdapterScales) -> dict[str, Any]:
    """Returns the field that applies exactly these scales. It lists the zeros, since an empty list means defaults."""
    return {"lora": [{"id": adapter_id, "scale": scale} for adapter_id, scale in enumerate(scales)]} if scales else {}


def messages_body(conversation: Conversation) -> dict[str, Any]:
    """Returns the fields from which llama-server renders a chat's prompt.

    The tools go straight to the template, so the prompt is the same whichever of them the model may call.
    """
    variables = dict(conversation.variables)
    if conversation.tools:
        functions = (_FUNCTION_DEFAULTS | tool.definition["function"] for tool in conversation.tools)
        variables["tools"] = [{"type": "function", "function": function} for function in functions]
    messages = [_message_body(message) for message in conversation.messages]
    return {"messages": messages, "chat_template_kwargs": variables}


def prompt_body(engine_request: EngineRequest) -> dict[str, Any]:
    """Returns the fields that all of a request's choices share. Rewriting large schemas can take a while.

    A chat whose reply llama-server parses goes as messages, and any other prompt as tokens.
    """
    conversation = engine_request.conversation
    if not (engine_request.is_parsed_by_engine and conversation):
        tokens = list(engine_request.tokens)
        return {"prompt": tokens, "return_tokens": True, "preserved_tokens": engine_request.markers}
    constraint = engine_request.request.constraint
    body = messages_body(engine_request.adapt(conversation))
    body["timings_per_token"] = True  # only then does each chunk say how many tokens have been generated
    if constraint.is_forced:
        body["json_schema"] = forced_reply_schema(constraint)
    elif constraint.tools and engine_request.tool_format.is_native:
        body["tools"] = tools_for_grammar(constraint.tools)
        if not constraint.parallel:  # otherwise the template decides
            body["parallel_tool_calls"] = False
    return body


def sampling_body(engine_request: EngineRequest, choice: int, context: int) -> dict[str, Any]:
    """Returns the sampling fields of one choice.

    They are named one by one, so that no field of a client's can choose a slot, or an adapter that its namespace lacks.
    """
    request = engine_request.request
    sampling = engine_request.sampling(choice)
    max_tokens = engine_request.max_tokens(context)
    fields = {
        "n_predict": max_tokens,
        "stop": () if stops_of_our_own(engine_request) else request.stop,
        "ignore_eos": request.ignore_eos or None,
        "grammar": _min_tokens_grammar(min(request.min_tokens, max_tokens)) if request.min_tokens else None,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": None if sampling.top_k is None else min(sampling.top_k, _MAX_TOP_K),
        "min_p": sampling.min_p,
        "repeat_penalty": sampling.repetition_penalty,
        "presence_penalty": sampling.presence_penalty or None,
        "frequency_penalty": sampling.frequency_penalty or None,
        "logit_bias": list(sampling.logit_bias.items()),
        "seed": None if sampling.seed is None else sampling.seed % _RANDOM_SEED,
        "n_probs": None if request.logprobs is None else max(request.logprobs, 1),
    }
    return {name: value for name, value in fields.items() if value is not None}


def stops_of_our_own(engine_request: EngineRequest) -> tuple[str, ...]:
    """Returns the stop strings that preheat looks for itself, since in a chat llama-server does not name the one.

    A middle may end at a token that llama-server takes for no end, and the text that it held back would then be lost.
    """
    request = engine_request.request
    if engine_request.infill_end_tokens:
        return request.stop
    return request.stop if request.names_stop_string and engine_request.is_parsed_by_engine else ()


def _min_tokens_grammar(count: int) -> str:
    """Returns a grammar of at least so many tokens. llama-server bans its end tokens until a grammar is complete."""
    whole_runs, rest = divmod(count, _MAX_REPETITIONS)
    runs = [f"{_ANY_TOKEN}{{{length}}}" for length in [*[_MAX_REPETITIONS] * whole_runs, rest] if length]
    return f"root ::= {' '.join(runs)} {_ANY_TOKEN}*"


def _message_body(message: Message) -> dict[str, Any]:
    tool_calls = [call.in_openai_form(json.dumps(call.arguments)) for call in message.tool_calls]
    role = "system" if message.role == "developer" else message.role
    return {"role": role, "content": message.parts or message.content} | message.optional_fields(tool_calls)
