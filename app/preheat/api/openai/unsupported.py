"""Refuses, by name, the fields that preheat does not implement and cannot ignore without changing the answer."""

from collections.abc import Mapping
from typing import Any

from preheat.errors import InvalidRequest

Unsupported = Mapping[str, tuple[object, ...]]
"""Maps each such field to its harmless values, which ask for nothing and so are let through."""

_CONSTRAINT_FIELDS: Unsupported = {
    "guided_json": (),
    "guided_regex": ("",),
    "guided_choice": ([],),
    "guided_grammar": ("",),
    "structured_outputs": ({},),
    "structural_tag": (),
    "grammar": ("",),
    "json_schema": (),
    "regex": ("",),
    "ebnf": ("",),
}
_ENGINE_FIELDS: Unsupported = {
    **_CONSTRAINT_FIELDS,
    "stop_token_ids": ([],),
    "allowed_token_ids": (),
    "bad_words": ([],),
    "logits_processors": ([],),
    "custom_logit_processor": (),
    "use_beam_search": (False,),
    "truncate_prompt_tokens": (),
    "include_stop_str_in_output": (False,),
    "skip_special_tokens": (True,),
    "chat_template": (),
    "documents": ([],),
    "n_predict": (-1,),
    "mirostat": (0,),
    "typical_p": (1,),
    "top_n_sigma": (-1, 0),
    "dynatemp_range": (0,),
    "dry_multiplier": (0,),
    "xtc_probability": (0,),
}
"""These are the fields of vLLM, SGLang and llama.cpp, which clients that were written for those send on any API."""


KINDS_WITHOUT_ADAPTERS = frozenset({"vllm", "sglang", "openai", "ollama"})
"""These kinds of server are known not to apply `lora`. Most would answer as if it had not been sent."""


def refuse_unsupported(fields: Mapping[str, Any], unsupported: Unsupported) -> None:
    """Refuses a body with one of its API's `unsupported` fields, or with one of the other engines' fields."""
    for name, value in fields.items():
        harmless_values = unsupported.get(name, _ENGINE_FIELDS.get(name))
        if harmless_values is None or value is None or value in harmless_values:
            continue
        advice = "Ask for a JSON schema as the response's format." if name in _CONSTRAINT_FIELDS else "Leave it out."
        raise InvalidRequest(
            f"{name} is not supported, and ignoring it would change the answer. {advice}",
            code="unsupported_parameter",
            param=name,
        )


def without_engine_fields(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a body without the other engines' fields, for reading the prompt of a request that is relayed."""
    return {name: value for name, value in fields.items() if name not in _ENGINE_FIELDS}
