"""Defines sample tools, and builds tiny models whose chat templates write tool calls in each supported format."""

import json
import re

import ml_dtypes  # noqa: F401 (importing it registers bfloat16 with NumPy)
import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.models import altered

CITIES = ["Oslo", "Lima", "東京"]
PLACE = {
    "type": "object",
    "properties": {"city": {"enum": CITIES}, "metric": {"type": "boolean"}},
    "required": ["city", "metric"],
    "additionalProperties": False,
}
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Look up.", "parameters": PLACE}}
CLOCK = {"type": "function", "function": {"name": "clock"}}

# For each format, this is the Jinja that writes the tool calls of the message `m`.
_CALL_TEMPLATES = {
    "hermes": """{% for c in m.tool_calls %}{{ '\\n' if not loop.first }}<tool_call>{{ '\\n' }}\
{{ {'name': c.function.name, 'arguments': c.function.arguments} | tojson }}{{ '\\n' }}</tool_call>{% endfor %}""",
    "llama3": """{% if m.tool_calls | length > 1 %}{{ raise_exception('One call a turn.') }}{% endif %}\
{{ {'name': m.tool_calls[0].function.name, 'parameters': m.tool_calls[0].function.arguments} | tojson }}""",
    "mistral": """[TOOL_CALLS][{% for c in m.tool_calls %}{{ ', ' if not loop.first }}\
{% if c.id | length != 9 %}{{ raise_exception('An id has 9 characters.') }}{% endif %}\
{{ {'name': c.function.name, 'arguments': c.function.arguments, 'id': c.id} | tojson }}{% endfor %}]""",
    "mistral-args": """{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[ARGS]\
{{ c.function.arguments | tojson }}{% endfor %}""",
}
FORMATS = list(_CALL_TEMPLATES)

# The tiny Qwen3 already has the reasoning markers. `calling_model` appends the call markers to its vocabulary.
FIRST_ADDED_TOKEN = 294
_CALL_MARKERS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]"]
MARKERS = [*_CALL_MARKERS, "<think>", "</think>"]
TOKEN = {"<think>": 292, "</think>": 293}
TOKEN |= {marker: token for token, marker in enumerate(_CALL_MARKERS, start=FIRST_ADDED_TOKEN)}

_TINY_MARKERS = ("<|im_start|>", "<|im_end|>", "<think>", "</think>")
_MAKERS_MARKER = re.compile(
    r"""<\|[\w:"]+\|?>|<\w+\|>|<｜[\w▁]+｜>|｜DSML｜|\]<\]minimax\[>\[|\[/?[A-Z_]{4,}\]"""  # noqa: RUF001
    r"|</?(?:minimax:tool_call|mm:think|tool_call|arg_key|arg_value)>"
)

DECLARATION = {
    "start_anchor": "<|im_start|>assistant\n",
    "fields": {
        "thinking": {"open": "((", "close": "))"},
        "content": {"close": "<|im_end|>"},
        "tool_calls": {
            "open_pattern": r"@(?P<name>\w+)\n",
            "close": "@end",
            "repeats": True,
            "content": "kv-lines",
            "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}},
        },
    },
}
"""This `response_template` declares a format that no chat template has."""


def template(format_):
    """Returns a chat template that writes calls in this format. With `enable_thinking`, a prompt ends in <think>."""
    return (
        "{% if tools %}<|im_start|>tools{% for t in tools %}{{ '\\n' }}{{ t | tojson }}{% endfor %}"
        "<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        f"{{% if m.tool_calls %}}{_CALL_TEMPLATES[format_]}{{% endif %}}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{{ '<think>' if enable_thinking }}{% endif %}"
    )


def calling_model(format_, folder, *, special=True):
    """Writes a copy of the tiny Qwen3 that calls tools in this format, and returns its folder.

    `special` says whether the call markers are special tokens or plain ones.
    """
    return _model_with_tokens(template(format_), folder, _CALL_MARKERS, special=special)


def model_with_template(source, folder, *, special=True, more_tokens=(), **tokenizer_config):
    """Writes a copy of the tiny Qwen3 with a maker's template, and returns its folder.

    With `special`, each marker in the template is a special token. Without, it is ordinary text. `more_tokens` get
    the ids from `FIRST_ADDED_TOKEN` on.
    """
    markers = [marker for marker in _MAKERS_MARKER.findall(source) if marker not in _TINY_MARKERS] if special else []
    return _model_with_tokens(
        source, folder, list(dict.fromkeys([*more_tokens, *markers])), special=special, **tokenizer_config
    )


def _model_with_tokens(source, folder, markers, *, special, **tokenizer_config):
    added = {
        str(token): {"content": marker, "special": special} for token, marker in enumerate(markers, FIRST_ADDED_TOKEN)
    }
    altered("qwen3", folder, "tokenizer_config.json", added_tokens_decoder=added, **tokenizer_config)
    (folder / "chat_template.jinja").write_text(source)

    # Each new token needs an embedding of its own, and negated copies of the first rows will do.
    weights = load_file(folder / "model.safetensors")
    for name in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        weights[name] = np.concatenate([weights[name], -weights[name][: len(markers)]])
    save_file(weights, folder / "model.safetensors")

    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": FIRST_ADDED_TOKEN + len(markers)}))
    return folder
