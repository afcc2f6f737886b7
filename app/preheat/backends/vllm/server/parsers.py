"""Chooses the parsers with which vLLM finds tool calls and reasoning in a reply, where the chat template shows them."""

from collections.abc import Iterable
from typing import NamedTuple

# A template that has all of a row's markers writes calls as that parser reads them. The first such row counts.
_TOOL_PARSERS = (
    (("<seed:tool_call>",), "seed_oss"),
    (("<minimax:tool_call>",), "minimax_m2"),
    (("<tool_call>", "<function=", "<parameter="), "qwen3_xml"),
    (("<tool_call>", "<arg_key>", "<|observation|>"), "glm47"),
    (("<tool_call>", "<arg_key>", "<available_tools>"), "poolside_v1"),
    (("<tool_call>", '"arguments'), "hermes"),
    (("<tool_call>", "'arguments'"), "hermes"),
    (("<|tool_call>",), "gemma4"),
    (("<|tool_call_start|>",), "lfm2"),
    (("<|tool_list_start|>",), "lfm2"),
    (("<|tool_calls_section_begin|>",), "kimi_k2"),
    (("[TOOL_CALLS]",), "mistral"),
    (("<|channel|>", "<|call|>"), "openai"),
    (("<|start_header_id|>", "ipython", '"parameters"'), "llama3_json"),
    (("<function_calls>", "<functions>", "<|im_start|>environment"), "olmo3"),
    (("<atem:invoke", "<|eom|>"), "muse"),
    (("<|content_invoke_tool_json|>",), "inkling"),
)
# These parsers know a model's reasoning by markers that no other family has. They leave a plain reply alone.
_REASONING_PARSERS_BY_MARKERS = (
    (("<|channel>",), "gemma4"),
    (("[THINK]",), "mistral"),
    (("<atem:invoke", "<|eom|>"), "muse"),
    (("<|content_thinking|>",), "inkling"),
)
# These parsers are for a family's models that reason, and `model_type` starts with the family's name.
_REASONING_PARSERS = {
    "qwen3": "qwen3",
    "glm": "glm47",
    "deepseek_v3": "deepseek_r1",
    "minimax_m2": "minimax_m2",
    "nemotron_h": "nemotron_v3",
    "laguna": "poolside_v1",
    "olmo": "olmo3",  # its markers are no tokens, and vLLM does not start with a parser that needs them to be
}


class Parsers(NamedTuple):
    """These are vLLM's names for a model's parsers. None means that it has none, or that none is known."""

    tools: str | None
    reasoning: str | None


# vLLM renders these models' prompts with code of its own, or their templates look like another family's.
_PARSERS_BY_MODEL_TYPE = {
    "deepseek_v32": Parsers("deepseek_v32", "deepseek_v3"),
    "deepseek_v4": Parsers("deepseek_v4", "deepseek_v4"),
    "deepseek_v41": Parsers("deepseek_v41", "deepseek_v41"),
    "kimi_k3": Parsers("kimi_k3", "kimi_k3"),
    "muse_glimmer": Parsers("muse_glimmer", "muse_glimmer"),
}


def choose_parsers(template: str, model_type: str) -> Parsers:
    if model_type in _PARSERS_BY_MODEL_TYPE:
        return _PARSERS_BY_MODEL_TYPE[model_type]
    reasoning = _first_match(_REASONING_PARSERS_BY_MARKERS, template) or _reasoning_parser(template, model_type)
    return Parsers(_first_match(_TOOL_PARSERS, template), reasoning)


def _first_match(rows: Iterable[tuple[Iterable[str], str]], template: str) -> str | None:
    return next((name for markers, name in rows if all(marker in template for marker in markers)), None)


def _reasoning_parser(template: str, model_type: str) -> str | None:
    """Goes by the template's opening of a new turn, since a parser can take a plain model's whole reply for reasoning.

    A family's plain models often have the markers too, in the part of the template that renders earlier turns.
    """
    _, _, new_turn = template.rpartition("add_generation_prompt")
    if "<think>" not in new_turn:
        return None
    if model_type.startswith("deepseek") and "</think>" in new_turn:  # the request says whether it reasons
        return "deepseek_v3"
    for family, parser in _REASONING_PARSERS.items():
        if model_type.startswith(family):
            return parser
    return None if "</think>" in new_turn else "deepseek_r1"
