"""Tests `[models.NAME.defaults]`, the fields that a request gets if its client leaves them out."""

import pytest

from preheat.api.defaults import with_defaults
from preheat.api.protocol import CHAT, COMPLETIONS, MESSAGES, RESPONSES
from preheat.api.translator import TranslatorInput
from tests.support.chat import user
from tests.support.models import tiny, tiny_token
from tests.support.server import Server

NO_THINKING = [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]


@pytest.fixture(scope="module")
def server(tmp_path_factory, tiny_server):
    defaults = f"max_tokens = 3\ntemperature = 0\nlogit_bias = {{ {tiny_token('a')} = 100 }}"
    sources = {"local": tiny("qwen3"), "relayed": f"{tiny_server.url}/v1"}
    config = tmp_path_factory.mktemp("defaults") / "config.toml"
    config.write_text(
        "\n".join(
            f"[models.{name}]\nsource = '{source}'\n[models.{name}.defaults]\n{defaults}"
            for name, source in sources.items()
        )
    )
    with Server("--device", "cpu", "--config", config) as server:
        yield server


@pytest.mark.parametrize("model", ["local", "relayed"])
@pytest.mark.parametrize(
    ("route", "prompt", "limit"),
    [
        ("chat/completions", {"messages": user("Hello"), "max_tokens": None}, "max_completion_tokens"),
        ("completions", {"prompt": "Hello"}, "max_tokens"),
        ("responses", {"input": "Hello"}, "max_output_tokens"),
        ("messages", {"messages": user("Hello")}, "max_tokens"),
    ],
)
def test_a_default_applies_on_every_api_unless_the_client_sets_the_field(server, model, route, prompt, limit):
    body = {"model": model, **prompt}
    assert '"aaa"' in server.http.post(f"/v1/{route}", json=body).text
    assert '"aaaaa"' in server.http.post(f"/v1/{route}", json=body | {limit: 5}).text


@pytest.mark.parametrize("defaults", NO_THINKING)
@pytest.mark.parametrize(
    ("protocol", "fields", "thinks"),
    [
        (CHAT, {}, False),
        (CHAT, {"chat_template_kwargs": {"other": 1}}, False),
        (CHAT, {"reasoning_effort": "high"}, True),
        (CHAT, {"chat_template_kwargs": {"enable_thinking": True}}, True),
        (MESSAGES, {"thinking": {"type": "adaptive"}, "output_config": {"effort": "high"}}, False),
        (MESSAGES, {"thinking": {"type": "enabled"}}, True),
    ],
)
def test_a_client_that_asks_for_thinking_in_any_spelling_overrules_the_default(defaults, protocol, fields, thinks):
    filled = with_defaults({"messages": user("Hello"), **fields}, defaults, protocol.default_paths)
    conversation = protocol.translator(TranslatorInput(filled, "any", 10)).request.prompts[0]
    assert conversation.variables["enable_thinking"] is thinks


def test_a_default_goes_where_the_api_has_the_field_and_leaves_the_body_as_it_was():
    body = {"reasoning": {"summary": "auto"}}
    filled = with_defaults(body, NO_THINKING[0], RESPONSES.default_paths)
    assert (filled, body) == ({"reasoning": {"summary": "auto", "effort": "none"}}, {"reasoning": {"summary": "auto"}})
    assert with_defaults({"reasoning": 7}, NO_THINKING[0], RESPONSES.default_paths) == {"reasoning": 7}
    assert with_defaults({}, NO_THINKING[0] | NO_THINKING[1], COMPLETIONS.default_paths) == {}


def test_a_messages_body_overrules_only_the_defaults_that_it_speaks_of():
    defaults = {"parallel_tool_calls": False, "chat_template_kwargs": {"reasoning_effort": "low"}}
    fields = {"messages": user("Hello"), "tool_choice": {"type": "auto"}, "output_config": {"effort": "high"}}
    request = MESSAGES.translator(
        TranslatorInput(with_defaults(fields, defaults, MESSAGES.default_paths), "any", 10)
    ).request
    assert (request.constraint.parallel, request.prompts[0].variables) == (False, {"reasoning_effort": "high"})
