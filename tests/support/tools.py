"""Tools, and tiny models whose templates write calls in each of the formats."""

import json

import ml_dtypes  # noqa: F401 (NumPy then knows bfloat16)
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

_CALLS = {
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
FORMATS = list(_CALLS)
MARKERS = ["<tool_call>", "</tool_call>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "<think>", "</think>"]
TOKEN = {"<think>": 292, "</think>": 293} | {marker: 294 + at for at, marker in enumerate(MARKERS[:-2])}


def template(format_):
    """With `enable_thinking`, its prompt opens the reasoning."""
    return (
        "{% if tools %}<|im_start|>tools{% for t in tools %}{{ '\\n' }}{{ t | tojson }}{% endfor %}"
        "<|im_end|>{% endif %}"
        "{% for m in messages %}<|im_start|>{{ m.role + '\\n' }}"
        "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        f"{{% if m.tool_calls %}}{_CALLS[format_]}{{% endif %}}<|im_end|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|im_start|>{{ 'assistant\\n' }}{{ '<think>' if enable_thinking }}{% endif %}"
    )


def calling_model(format_, folder, *, special=True):
    """The markers of its calls are special tokens, or plain ones."""
    added = {str(294 + at): {"content": marker, "special": special} for at, marker in enumerate(MARKERS[:-2])}
    altered("qwen3", folder, "tokenizer_config.json", added_tokens_decoder=added)
    (folder / "chat_template.jinja").write_text(template(format_))
    config, weights = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    for name in weights.keys() & {"model.embed_tokens.weight", "lm_head.weight"}:
        weights[name] = np.concatenate([weights[name], -weights[name][: len(MARKERS)]])
    save_file(weights, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 294 + len(MARKERS)}))
    return folder
