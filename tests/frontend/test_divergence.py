"""Tests that a difference between two prompts is blamed on the right field, with the makers' own templates."""

import json

import pytest

from preheat.api.openai.chat import ChatTranslator
from preheat.api.translator import TranslatorInput
from preheat.cache import LookupResult
from preheat.frontend.divergence import locate
from preheat.frontend.input_processor import InputProcessor
from preheat.frontend.text_model import read_text_model
from preheat.identity import CacheScope, ModelIdentity
from preheat.utils.tokens import common_prefix
from tests.support.chat import user
from tests.support.models import altered
from tests.support.templates import makers_template

TEMPLATES = ["qwen3", "qwen3_5_think", "qwen3_coder", "gemma4", "llama3_1", "mistral_medium_3_5", "glm5", "gemma3"]
RULES = "\n".join(f"Rule {number}: answer with care." for number in range(20))
CALL = {"id": "abcdefgh1", "function": {"name": "read_file", "arguments": '{"path": "alpha.txt"}'}}
MESSAGES = [
    {"role": "system", "content": f"Time: 09:41\n{RULES}"},
    *user("A question about ☃."),
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefgh1", "content": 'Line "one"\nis long.'},
    {"role": "assistant", "content": "The answer is four."},
    *user("Thanks, friend."),
]


def body(tool_names=("read_file", "write_file", "list_folder")):
    parameters = {"type": "object", "properties": {"path": {"type": "string", "description": "A path."}}}
    functions = [{"name": name, "description": "A tool.", "parameters": parameters} for name in tool_names]
    return {"messages": MESSAGES, "tools": [{"type": "function", "function": function} for function in functions]}


def edited(old, new):
    return json.loads(json.dumps(body(), ensure_ascii=False).replace(old, new))


EDITS = [
    (edited("09:41", "09:57"), "messages[0].content", "changing_line"),
    (edited("☃", "☄"), "messages[1].content", None),
    (edited("alpha.txt", "alpha.md"), "messages[2].tool_calls[0]", None),
    (edited("is long", "is short"), "messages[3].content", None),
    (edited("friend", "all"), "messages[5].content", None),
    (body(["read_file", "write_file"]), "tools", None),
    (body(["read_file", "write_file"]) | {"messages": MESSAGES[:2]}, "tools", None),
    (body(["read_file", "list_folder", "write_file"]), "tools[1]", "tool_order"),
    (body(["read_file", "write_file", "list_files"]), "tools[2]", None),
]


@pytest.mark.parametrize("name", TEMPLATES)
def test_each_kind_of_edit_is_placed(tmp_path, name):
    folder = altered("qwen3", tmp_path)
    (folder / "chat_template.jinja").write_text(makers_template(name))
    processor = InputProcessor(read_text_model(folder), ModelIdentity(bytes(32), 1, "f16", range(1), ""), 10**6)

    def tokenized(fields):
        return processor.process(ChatTranslator(TranslatorInput(fields, "", 100)).request, CacheScope("a"))[0]

    cached = tokenized(body())
    found = []
    for fields, _, _ in EDITS:
        sent = tokenized(fields)
        shared = common_prefix(sent.tokens, cached.tokens)
        other_tokens = tuple(cached.tokens[shared : shared + LookupResult.OTHER_TOKENS])
        divergence = locate(processor, sent, LookupResult({}, shared, other_continuation=other_tokens))
        found.append((divergence.place, divergence.finding.kind if divergence.finding else None))
    assert found == [(place, finding) for _, place, finding in EDITS]
