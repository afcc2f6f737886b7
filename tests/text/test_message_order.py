"""Tests that no message is lost, whatever orders of roles a chat template accepts."""

import json
from contextlib import suppress

import pytest

from preheat.api.openai.chat import ChatTranslator
from preheat.api.translator import TranslatorInput
from preheat.chat import Conversation
from preheat.errors import InvalidRequest, StartupError
from preheat.frontend.renderer import Renderer
from preheat.frontend.reply_reading import ReplyReading
from preheat.frontend.text_model import read_text_model
from preheat.text.formats.history import HistoryShape
from preheat.text.message_order import Shape, fit_roles
from preheat.text.template import ChatTemplate
from tests.support.chat import ask, cached, fresh_key, prompt_tokens
from tests.support.gguf_files import write_tiny
from tests.support.models import altered, tiny
from tests.support.server import Server
from tests.support.templates import makers_template, makers_templates
from tests.support.tools import WEATHER

ROLES = {"s": "system", "d": "developer", "u": "user", "a": "assistant", "t": "tool", "c": "assistant"}
ORDERS = [
    "su",
    "du",
    "sdu",
    "ddsuu",
    "uu",
    "sau",
    "uaau",
    "sus",
    "suasu",
    "usauds",
    "suct",
    "suctu",
    "suscts",
    "ducctt",
    "uctct",
]
"""Each letter is the first of a role. A `c` is a call with text beside it, which also brings in tools."""
SPECIAL_TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}


def fields_for(order):
    messages = [{"role": ROLES[letter], "content": f"Text{index}x"} for index, letter in enumerate(order)]
    calls = [message for message, letter in zip(messages, order, strict=True) if letter == "c"]
    results = [message for message in messages if message["role"] == "tool"]
    for number, (message, result) in enumerate(zip(calls, results, strict=True)):
        function = {"name": "weather", "arguments": json.dumps({"city": f"City{number}x"})}
        message["tool_calls"] = [{"id": f"call0000{number}", "function": function}]
        result["tool_call_id"] = f"call0000{number}"
    return {"messages": messages, "tools": [WEATHER] if calls else []}


def conversation_for(order, **fields):
    return ChatTranslator(TranslatorInput(fields_for(order) | fields, "", 100)).request.prompts[0]


@pytest.fixture(scope="module")
def renderer_with():
    """Returns a function that makes a renderer of a template's source."""
    text_model = read_text_model(tiny("qwen3"))

    def make(source):
        text_model.tokenizer.template = ChatTemplate(source, SPECIAL_TOKENS)
        text_model.template = source
        return Renderer(text_model, ReplyReading(text_model, engine_parses_chat=False))

    return make


@pytest.mark.parametrize("package", ["trl", pytest.param("llama.cpp", marks=pytest.mark.slow)])
def test_every_real_template_gets_every_message_or_a_header_names_it(renderer_with, package):
    faults = []
    tried = 0
    for name, source in makers_templates(package).items():
        renderer = None
        with suppress(InvalidRequest, StartupError):  # some templates are for other kinds of input than a chat
            candidate = renderer_with(source)
            renderer = candidate if "Text0x" in candidate.render(conversation_for("u")) else None
        tried += renderer is not None
        for order in ORDERS if renderer else ():
            conversation = conversation_for(order)
            try:
                prompt = renderer.render(conversation)
            except InvalidRequest as error:
                faults.append((name, order, str(error)))
                continue
            named = renderer.unrendered(conversation)
            texts = [f"Text{index}x" for index in range(len(order)) if f"messages[{index}].content" not in named]
            texts += [f"City{number}x" for number in range(order.count("c"))]
            faults += [(name, order, text) for text in texts if text not in prompt]
    assert tried > 40
    assert not faults, "\n".join(map(str, faults))


@pytest.mark.parametrize("name", ["qwen3", "qwen3_5_think", "gptoss", "gemma3", "llama3_1", "deepseekv3"])
@pytest.mark.parametrize(("order", "later_order"), [("sus", "susau"), ("ddu", "dduasu"), ("suscts", "susctscts")])
def test_a_later_system_message_leaves_the_earlier_turns_as_they_were(renderer_with, name, order, later_order):
    renderer = renderer_with(makers_template(name))
    earlier = renderer.render(conversation_for(order))
    through_last_text = earlier[: earlier.index(f"Text{len(order) - 1}x")]
    assert renderer.render(conversation_for(later_order)).startswith(through_last_text)


@pytest.mark.parametrize("order", ["ssuu", "suasu", "au", "uaau"])
def test_messages_stay_as_they_are_for_a_template_that_takes_them(renderer_with, order):
    conversation = conversation_for(order)
    assert renderer_with(makers_template("qwen3")).adapt(conversation) == conversation


@pytest.mark.parametrize("order", ["uaau", "uact"])
def test_joined_replies_keep_the_shape_in_which_the_template_takes_reasoning_and_calls(order):
    shape = HistoryShape(reasoning_field="thinking", has_text_arguments=True)
    messages = fields_for(order)["messages"]
    messages[1]["reasoning_content"] = "Hmm"
    shaped = shape.adapt(conversation_for(order, messages=messages).messages)
    joined = fit_roles(shaped, lambda tried: tried is not Shape.ASSISTANT_AFTER_ASSISTANT)
    reply = ChatTemplate("", {}).variables(Conversation(joined))["messages"][1]
    assert (reply["content"], reply["thinking"]) == ("Text1x\n\nText2x", "Hmm")
    arguments = [call["function"]["arguments"] for call in reply.get("tool_calls", ())]
    assert arguments == order.count("c") * ['{"city": "City0x"}']


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "llama3_1"])
def test_a_continued_message_ends_the_prompt_with_its_white_space(renderer_with, name):
    messages = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Well, "}]
    conversation = conversation_for("u", messages=messages, continue_final_message=True)
    assert renderer_with(makers_template(name)).render(conversation).endswith("Well, ")


@pytest.mark.parametrize("is_in_files", [False, True])
def test_the_template_for_tools_is_taken_when_there_are_tools(tmp_path, is_in_files):
    sources = {"default": "plain", "rag": "rag", "tool_use": "tools"}
    listed = [{"name": name, "template": source} for name, source in sources.items()]
    folder = altered("qwen2", tmp_path, "tokenizer_config.json", chat_template="old" if is_in_files else listed)
    if is_in_files:
        (folder / "chat_template.jinja").write_text("plain")
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates" / "tool_use.jinja").write_text("tools")
    text_model = read_text_model(folder)
    assert text_model.render(conversation_for("u")) == "plain"
    assert text_model.render(conversation_for("u", tools=[WEATHER])) == "tools"
    assert text_model.render(conversation_for("uct", tools=[])) == "tools"


@pytest.mark.parametrize("name", ["gemma", "qwen3_5_think"])
def test_llama_server_answers_every_order_of_roles_and_the_next_turn_hits(llama_server, tmp_path, name):
    model = write_tiny(tmp_path / "model.gguf", template=makers_template(name))
    with Server(model, "--llama-args", "-np 1 -t 1") as server:
        for order in ("ddsuu", "sau", "suctu"):
            ask(server, **fields_for(order), max_tokens=1)
        key = fresh_key()
        first = ask(server, key, **fields_for("suscts"), max_tokens=1)
        generation_prompt = 40
        assert (
            cached(ask(server, key, **fields_for("susctscts"), max_tokens=1)) > prompt_tokens(first) - generation_prompt
        )


def test_an_effort_that_the_template_refuses_is_skipped_and_named(renderer_with):
    renderer = renderer_with(makers_template("deepseekv4_1_flash"))
    for effort, skipped in [("none", ["reasoning_effort"]), ("high", [])]:
        conversation = conversation_for("u", reasoning_effort=effort)
        assert ("Text0x" in renderer.render(conversation), renderer.unrendered(conversation)) == (True, skipped)
