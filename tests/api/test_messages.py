"""Tests Anthropic's Messages API, /v1/messages, on every kind of backend."""

import json

import anthropic
import jsonschema
import pytest
from anthropic.types import ModelInfo

from preheat.api.anthropic.translator import MessagesTranslator
from preheat.api.translator import TranslatorInput
from tests.support.chat import ask, cached, explain, fresh_key, prompt_tokens, strictly, text, user, words
from tests.support.messages import WEATHER_TOOL, count_tokens, create, prompt_length, refusal, sdk, send, stream
from tests.support.models import TINY_END, tiny_token
from tests.support.server import Server, bearer
from tests.support.tools import PLACE, TOKEN, WEATHER, calling_model

RULES = words(200, "rules")
NO_THINKING = {"thinking": {"type": "disabled"}}
CALL = {"type": "tool_use", "id": "call_1", "name": "weather", "input": {"city": "Oslo", "metric": True}}


def text_block(content, **fields):
    return {"type": "text", "text": content, **fields}


def assistant(content):
    return [{"role": "assistant", "content": content}]


def translate(**fields):
    """Returns the translator that has read a body."""
    return MessagesTranslator(TranslatorInput({"messages": user("Hello")} | fields, "any", 100))


def conversation(**fields):
    return translate(**fields).request.prompts[0]


@pytest.fixture(params=[create, stream])
def answer(request):
    """Runs a test once with whole messages and once with streamed ones."""
    return request.param


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Serves a model whose template writes reasoning and tool calls."""
    with Server(calling_model("hermes", tmp_path_factory.mktemp("thinker")), "--device", "cpu") as server:
        yield server


def test_the_sdk_runs_a_streamed_tool_loop_and_each_turn_hits(any_server):
    client = sdk(any_server)
    fields = {"model": "any", "system": RULES, "tools": [WEATHER_TOOL], "max_tokens": 300, **NO_THINKING}
    messages = user("Weather?")
    previous_length = 0
    for choice in ({"type": "any", "disable_parallel_tool_use": True}, {"type": "tool", "name": "weather"}):
        with client.messages.stream(messages=messages, tool_choice=choice, **fields) as events:
            partial_json = "".join(event.partial_json for event in events if event.type == "input_json")
            message = events.get_final_message()
        [call] = message.content
        assert (message.stop_reason, call.name, call.input) == ("tool_use", "weather", json.loads(partial_json))
        jsonschema.validate(call.input, PLACE)
        assert message.usage.cache_read_input_tokens >= previous_length
        previous_length = prompt_length(message)
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
        messages = [*messages, *assistant([call.to_dict()]), *user([result])]

    last = stream(
        any_server, client.api_key, messages=messages, tool_choice={"type": "none"}, **fields | {"max_tokens": 3}
    )
    assert last.usage.cache_read_input_tokens >= previous_length
    assert "tool_use" not in [block.type for block in last.content]


def test_a_forced_call_is_strictly_valid_whole_and_streamed(any_server, answer):
    choice = {"type": "tool", "name": "weather"}
    message = answer(any_server, tools=[WEATHER_TOOL], tool_choice=choice, max_tokens=300, **NO_THINKING)
    jsonschema.validate(message.content[0].input, PLACE)


def test_one_conversation_shares_one_cache_over_all_three_apis(any_server, answer):
    key = fresh_key()
    arguments = json.dumps(CALL["input"])
    tool_call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": arguments}}
    chat_messages = [
        {"role": "system", "content": RULES},
        *user("Weather?"),
        {"role": "assistant", "content": "Let me see.", "tool_calls": [tool_call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Rain"},
    ]
    chat = ask(any_server, key, messages=chat_messages, tools=[WEATHER])

    result = {"type": "tool_result", "tool_use_id": "call_1", "content": [text_block("Rain")]}
    messages = [*user("Weather?"), *assistant([text_block("Let me see."), CALL]), *user([result])]
    message = answer(any_server, key, system=[text_block(RULES)], messages=messages, tools=[WEATHER_TOOL])
    assert prompt_length(message) == prompt_tokens(chat)
    assert message.usage.cache_read_input_tokens >= prompt_tokens(chat) - 1
    assert "".join(block.text for block in message.content) == text(chat)

    items = [
        *user("Weather?"),
        *assistant("Let me see."),
        {"type": "function_call", "call_id": "call_1", "name": "weather", "arguments": arguments},
        {"type": "function_call_output", "call_id": "call_1", "output": "Rain"},
    ]
    body = {"instructions": RULES, "input": items, "tools": [WEATHER["function"]], "max_output_tokens": 1}
    usage = any_server.http.post("/v1/responses", json=body, headers=bearer(key)).json()["usage"]
    assert usage["input_tokens_details"]["cached_tokens"] >= prompt_tokens(chat) - 1 == usage["input_tokens"] - 1


def test_the_billing_line_is_skipped_and_does_not_spoil_the_prefix(any_server):
    key = fresh_key()
    for nonce in ("a1", "b2"):
        system = [text_block(f"x-anthropic-billing-header: cc_version=2.1; cch={nonce};"), text_block(RULES)]
        response = send(any_server, key, system=system, context_management={"edits": []})
    assert response.headers["x-preheat-skipped"] == "context_management, system[0]"
    assert response.json()["usage"]["cache_read_input_tokens"] > len(RULES)
    assert conversation(system=f"x-anthropic-billing-header: cch=1\n{RULES}").messages[0].content == RULES


def test_tokens_are_counted_as_a_message_would_count_them(any_server):
    fields = {"system": RULES, "tools": [WEATHER_TOOL], "messages": [*user("Hello"), *assistant("Well,")]}
    assert count_tokens(any_server, **fields) == prompt_length(create(any_server, **fields))


def test_counting_computes_nothing_and_may_pass_the_context(local_server):
    key = fresh_key()
    client = sdk(local_server, key)
    assert client.messages.count_tokens(model="any", messages=user("a" * 20_000)).input_tokens > 20_000
    assert explain(local_server, key, messages=user("a" * 100))["cached_tokens"] == 0


def test_a_last_assistant_message_is_continued(any_server, answer):
    key = fresh_key()
    fields = {"max_tokens": 6, "logit_bias": {tiny_token(letter): 30 for letter in "abc"}}
    prefilled = answer(any_server, key, messages=[*user("Hello"), *assistant("Well, ")], **fields)
    raw = {"prompt": "<|im_start|>user\nHello<|im_end|>\n<|im_start|>assistant\nWell, ", "temperature": 0, **fields}
    completion = any_server.http.post("/v1/completions", json=raw, headers=bearer(key)).json()
    assert prompt_length(prefilled) == completion["usage"]["prompt_tokens"]
    assert prefilled.content[0].text == completion["choices"][0]["text"]


def test_the_stop_sequence_that_matched_is_named(any_server, answer):
    schema = {"type": "object", "properties": {"a": {"const": "one STOP two"}}, "required": ["a"]}
    fields = {"output_config": {"format": {"type": "json_schema", "schema": schema}}, "max_tokens": 200, **NO_THINKING}
    whole = answer(any_server, **fields, stop_sequences=["two!"])
    assert (json.loads(whole.content[0].text), whole.stop_reason) == ({"a": "one STOP two"}, "end_turn")
    cut = answer(any_server, **fields, stop_sequences=["never", "STOP"])
    assert (cut.content[0].text.endswith('"one '), cut.stop_reason, cut.stop_sequence) == (
        True,
        "stop_sequence",
        "STOP",
    )


def test_a_reply_that_is_cut_says_by_which_limit(tiny_server, answer):
    endless = {"logit_bias": {TINY_END: -100}, "messages": user("a" * 4070)}
    assert answer(tiny_server, "cut", **endless, max_tokens=2).stop_reason == "max_tokens"
    assert answer(tiny_server, "cut", **endless, max_tokens=32_000).stop_reason == "model_context_window_exceeded"


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_thinking_comes_as_a_block_and_is_read_back(thinker, answer, display):
    key = fresh_key()
    bias = {TOKEN["</think>"]: 26, **{tiny_token(letter): 28 for letter in "abc"}}
    fields = {"thinking": {"type": "adaptive", "display": display}, "tools": [WEATHER_TOOL], "logit_bias": bias}
    choice = {"type": "tool", "name": "weather"}
    first = answer(thinker, key, **fields, tool_choice=choice, max_tokens=900, temperature=2, seed=1)
    thinking, call = first.content
    assert (thinking.type, bool(thinking.thinking)) == ("thinking", display == "summarized")
    assert 0 < first.usage.output_tokens_details.thinking_tokens < first.usage.output_tokens

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Rain"}
    messages = [*user("Hello"), *assistant([thinking.to_dict(), call.to_dict()]), *user([result])]
    second = create(thinker, key, **fields, messages=messages)
    thinking_tokens = first.usage.output_tokens_details.thinking_tokens
    assert second.usage.cache_read_input_tokens >= prompt_length(first) + thinking_tokens


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({}, {}),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, {"enable_thinking": True}),
        ({**NO_THINKING, "output_config": {"effort": "max"}}, {"enable_thinking": False, "reasoning_effort": "max"}),
    ],
)
def test_thinking_and_effort_reach_the_template(fields, variables):
    assert conversation(**fields).variables == variables


def test_usage_adds_up_and_shares_what_was_written_out_by_lifetime(local_server, answer):
    key = fresh_key()
    system = [text_block(RULES, cache_control={"type": "ephemeral", "ttl": "1h"})]
    messages = user([text_block("Hello", cache_control={"type": "ephemeral"})])
    cold = answer(local_server, key, system=system, messages=messages)
    written = cold.usage.cache_creation
    assert (cold.usage.cache_read_input_tokens, cold.usage.cache_creation_input_tokens) == (0, prompt_length(cold))
    assert abs(written.ephemeral_1h_input_tokens - len(RULES)) < 10  # most tokens are one character
    assert written.ephemeral_1h_input_tokens + written.ephemeral_5m_input_tokens == prompt_length(cold)
    warm = answer(local_server, key, system=system, messages=messages)
    assert warm.usage.input_tokens <= 1
    assert (warm.usage.cache_creation_input_tokens, prompt_length(warm)) <= (1, prompt_length(cold))
    assert send(local_server, key, messages=messages).headers["x-preheat-cache-ttl"] == "300"


def test_no_tokens_only_fills_the_cache(any_server, answer):
    key = fresh_key()
    assert answer(any_server, key, system=RULES, max_tokens=0).content == []
    assert create(any_server, key, system=RULES).usage.cache_read_input_tokens > len(RULES)


def test_x_api_key_is_a_key_on_every_route(tiny_server):
    key = fresh_key()
    first = ask(tiny_server, key, messages=user(RULES))
    body = {"messages": user(RULES), "max_tokens": 1}
    for headers, expected in [
        ({"x-api-key": key}, prompt_tokens(first)),
        ({"x-api-key": key, "Authorization": "Basic cHJveHk6cHc="}, prompt_tokens(first)),
        ({"x-api-key": fresh_key()}, 0),
        ({"x-api-key": key, **bearer(fresh_key())}, 0),
    ]:
        assert cached(tiny_server.http.post("/v1/chat/completions", json=body, headers=headers).json()) == expected


def test_the_sdk_lists_the_models_and_raises_its_own_errors(tiny_server):
    client = sdk(tiny_server)
    [model] = client.models.list()
    assert strictly(ModelInfo, model.to_dict(mode="json")).max_input_tokens == 4096
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: 50\d\d tokens > 4095 maximum") as caught:
        client.messages.create(model="any", max_tokens=1, messages=user("a" * 5000))
    assert caught.value.request_id.startswith("req_")
    assert "must not end in /v1" in refusal(tiny_server.http.post("/v1/v1/messages"), 404).message


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        ({"messages": user([{"type": "text"}])}, "messages[0].content[0].text"),
        ({"messages": user([{"type": "image", "source": {}}])}, "messages[0].content[0]"),
        ({"messages": user([{"type": "document", "source": {"type": "base64"}}])}, "not text"),
        ({"messages": user([CALL])}, "tool_use"),
        ({"messages": [*user("a"), *assistant([{"type": "tool_use"}])]}, "messages[1].content[0].name"),
        ({"system": [{"type": "image"}]}, "system[0]"),
        ({"max_tokens": -1}, "max_tokens"),
        ({"mcp_servers": [{"name": "a"}]}, "mcp_servers"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, "tools[0].type"),
        ({"tools": [WEATHER_TOOL], "tool_choice": {"type": "tool", "name": "other"}}, "other"),
        ({"tools": [WEATHER_TOOL], "tool_choice": {"type": "tool"}}, "tool_choice.name"),
        (
            {"tools": [{"type": "web_search_20250305", "name": "s"}], "tool_choice": {"type": "tool", "name": "s"}},
            "hosted",
        ),
        ({"system": [text_block("a", cache_control={"ttl": "soon"})]}, "system[0].cache_control.ttl"),
        (
            {"tools": [WEATHER_TOOL], "tool_choice": {"type": "any"}, "messages": [*user("a"), *assistant("b")]},
            "continued",
        ),
    ],
)
def test_a_bad_request_is_refused_in_anthropics_format_and_by_name(tiny_server, fields, named):
    for is_streamed in (False, True):
        error = refusal(send(tiny_server, stream=is_streamed, **fields))
        assert (error.type, named in error.message) == ("invalid_request_error", True), error.message


def test_what_the_model_cannot_get_is_named_and_the_rest_is_kept():
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
    document = {"type": "document", "title": "Notes", "source": {"type": "text", "data": "Rain."}}
    found = {"type": "search_result", "title": "News", "source": "paper", "content": [text_block("Sun.")]}
    result = {"type": "tool_result", "tool_use_id": "call_1", "is_error": True, "content": [text_block("No."), image]}
    translator = translate(
        messages=[
            *user([document, found]),
            *assistant([{"type": "redacted_thinking", "data": "x"}]),
            *assistant([CALL]),
            *user([result, text_block("Try again.")]),
        ],
        tools=[{"type": "web_search_20250305", "name": "web_search"}, WEATHER_TOOL],
        thinking={"type": "enabled", "budget_tokens": 1024},
    )
    question, call, failure, follow_up = translator.request.prompts[0].messages
    assert question.content == "Notes\nRain.\nNews\npaper\nSun."
    assert (call.tool_calls[0].name, failure.tool_call_id, follow_up.content) == ("weather", "call_1", "Try again.")
    assert failure.content.startswith("Error: No.\n[An image or a file was left out")
    skipped = ["thinking.budget_tokens", "tools[0]", "messages[1].content[0]", "messages[3].content[0].content[1]"]
    assert translator.skipped == skipped


def test_a_deferred_tool_enters_the_prompt_where_it_is_found_and_may_then_be_called():
    tools = [{"name": "search", "input_schema": {}}, WEATHER_TOOL | {"defer_loading": True}]
    assert [tool.name for tool in translate(tools=tools).request.constraint.tools] == ["search"]
    reference = {"type": "tool_result", "content": [{"type": "tool_reference", "tool_name": "weather"}]}
    request = translate(tools=tools, messages=user([reference])).request
    assert [tool.name for tool in request.prompts[0].tools] == ["search"]
    assert [tool.name for tool in request.constraint.tools] == ["search", "weather"]
    assert json.dumps(PLACE, ensure_ascii=False) in request.prompts[0].messages[0].content
    assert [tool.name for tool in conversation(tools=tools[1:]).tools] == ["weather"]  # nothing could find it


def test_explain_takes_a_messages_body(any_server):
    key = fresh_key()
    create(any_server, key, system=[text_block(RULES), text_block("It is 09:41.")])
    report = explain(any_server, key, system=[text_block(RULES), text_block("It is 09:57.")], messages=user("Hello"))
    assert (report["divergence"]["place"], report["divergence"]["character"]) == ("system[1].text", 9)
    named = any_server.http.post("/cache/explain?api=chat", json={"messages": user("Hello")})
    assert (named.status_code, named.json()["error"]["param"]) == (400, "api")
