"""Tests the Responses API, /v1/responses: its events, tool calls, stored responses and cache diagnostics."""

import json

import jsonschema
import openai
import pytest
from openai.types.responses import Response, ResponseItem, ResponseStreamEvent

from tests.support.chat import ask, cached, fresh_key, payloads, prompt_tokens, refusal, sdk, strictly, user, words
from tests.support.models import tiny, tiny_token
from tests.support.server import Server, bearer
from tests.support.tools import PLACE, TOKEN, WEATHER, calling_model

FUNCTION_TOOL = {"type": "function", **WEATHER["function"], "strict": True}
CUSTOM_TOOL = {
    "type": "custom",
    "name": "dial",
    "format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}"},
}
# These fields leave a constrained reply enough room to finish.
ROOM_TO_FINISH = {"max_output_tokens": 400, "parallel_tool_calls": False, "reasoning": {"effort": "none"}}


def send(server, key=None, **fields):
    """Sends a short, greedy request to /v1/responses, and returns the HTTP response."""
    fields = {"model": "any", "input": "Hello", "max_output_tokens": 4, "temperature": 0} | fields
    return server.http.post("/v1/responses", json=fields, headers=bearer(key))


def respond(server, key=None, **fields):
    """Sends a request that must succeed, and returns the SDK's Response."""
    return strictly(Response, send(server, key, **fields).raise_for_status().json())


def cached_input(response):
    """Returns the number of input tokens that were read from the cache."""
    return response.usage.input_tokens_details.cached_tokens


def stream(server, key=None, **fields):
    """Streams a request, checks that the events are in order and add up to the final Response, and returns that."""
    lines = send(server, key, stream=True, **fields).raise_for_status().text.split("\n")
    events = [strictly(ResponseStreamEvent, event) for event in payloads(lines)]
    event_names = [line.removeprefix("event: ") for line in lines if line.startswith("event: ")]
    assert event_names == [event.type for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for item in response.output:
        joined = "".join(event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id)
        assert joined == generated_text(item)
    return response


def generated_text(item):
    """Returns the text of an output item that a stream sends as deltas."""
    if item.type == "function_call":
        return item.arguments
    if item.type == "custom_tool_call":
        return item.input
    return item.content[0].text


@pytest.fixture(params=[respond, stream])
def create(request):
    """Runs a test once with whole responses and once with streamed ones."""
    return request.param


def test_a_response_has_the_same_prompt_and_text_as_the_equivalent_chat(local_server, create):
    key = fresh_key()
    chat = ask(local_server, key, messages=[{"role": "system", "content": "Be brief."}, *user("Hello")])
    response = create(local_server, key, instructions="Be brief.", top_logprobs=2)
    assert response.output_text == chat["choices"][0]["message"]["content"]
    assert cached_input(response) + 1 >= response.usage.input_tokens == prompt_tokens(chat)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert {len(entry.top_logprobs) for entry in response.output[0].content[0].logprobs} == {2}


@pytest.mark.parametrize("tool", [FUNCTION_TOOL, CUSTOM_TOOL], ids=["function", "custom"])
def test_a_call_is_answered_by_id_or_by_replaying_it_with_the_same_prompt(local_server, create, tool):
    key = fresh_key()
    tools = [FUNCTION_TOOL, CUSTOM_TOOL]
    tool_choice = {"type": tool["type"], "name": tool["name"]}
    first = create(local_server, key, tools=tools, tool_choice=tool_choice, **ROOM_TO_FINISH)
    [call] = first.output
    if tool is FUNCTION_TOOL:
        jsonschema.validate(json.loads(call.arguments), PLACE)
    else:
        assert len(call.input) == 3
        assert call.input.isdigit()

    result = {"type": f"{call.type}_output", "call_id": call.call_id, "output": "Rain"}
    second = create(local_server, key, previous_response_id=first.id, input=[result], tools=tools)
    assert cached_input(second) >= first.usage.input_tokens

    for item in (call.model_dump(), {"type": "item_reference", "id": call.id}):
        replayed = create(local_server, key, input=[*user("Hello"), item, result], tools=tools)
        assert cached_input(replayed) + 1 >= replayed.usage.input_tokens == second.usage.input_tokens

    listed = sdk(local_server, key).responses.input_items.with_raw_response.list(second.id, order="asc")
    items = [strictly(ResponseItem, item) for item in json.loads(listed.content)["data"]]
    assert [item.type for item in items] == ["message", call.type, result["type"]]


def test_structured_output_follows_the_schema(local_server, create):
    response = create(
        local_server, text={"format": {"type": "json_schema", "name": "a", "schema": PLACE}}, **ROOM_TO_FINISH
    )
    jsonschema.validate(json.loads(response.output_text), PLACE)


def test_reasoning_is_an_item_that_can_be_replayed(tmp_path):
    with Server(calling_model("hermes", tmp_path), "--device", "cpu") as server:
        # The bias makes the reasoning a short run of letters.
        letters = range(tiny_token("a"), tiny_token("z") + 1)
        logit_bias = dict.fromkeys(letters, 30) | {TOKEN["</think>"]: 32}
        fields = {"reasoning": {"effort": "high"}, "tools": [FUNCTION_TOOL], "logit_bias": logit_bias}
        first = stream(server, tool_choice="required", temperature=2, seed=1, **ROOM_TO_FINISH | fields)
        assert [item.type for item in first.output] == ["reasoning", "function_call"]
        second = respond(server, input=[*user("Hello"), *(item.model_dump() for item in first.output)], **fields)
        assert cached_input(second) > first.usage.input_tokens


def test_only_its_tenant_can_use_a_stored_response_and_only_until_it_is_deleted_or_purged(tiny_server):
    key = fresh_key()
    client = sdk(tiny_server, key).responses
    stranger = sdk(tiny_server).responses
    kept, deleted, unstored = (respond(tiny_server, key, store=store) for store in (True, True, False))
    assert client.retrieve(kept.id).output_text == kept.output_text
    client.delete(deleted.id)

    def check_not_found(responses, response_id):
        def continue_from(previous_id):
            responses.create(previous_response_id=previous_id)

        for use in (responses.retrieve, responses.delete, continue_from):
            with pytest.raises(openai.NotFoundError):
                use(response_id)

    check_not_found(stranger, kept.id)
    check_not_found(client, deleted.id)
    check_not_found(client, unstored.id)
    refusal(send(tiny_server, input=[{"id": kept.output[0].id}]), 404)
    tiny_server.http.delete("/cache").raise_for_status()
    check_not_found(client, kept.id)


def test_a_full_store_evicts_the_oldest_response_of_the_tenant_that_stores_most():
    with Server(tiny("qwen3"), "--device", "cpu", "--response-store", "32KiB") as server:
        paths = [(key, f"/v1/responses/{respond(server, key).id}") for key in ["quiet"] + ["loud"] * 20]
        statuses = [server.http.get(path, headers=bearer(key)).status_code for key, path in paths]
    assert (statuses[0], statuses[1], statuses[-1]) == (200, 404, 200)


def test_a_comparison_with_an_earlier_response_says_what_changed(local_server):
    key = fresh_key()
    base = {"instructions": words(200, 0), "tools": [FUNCTION_TOOL]}
    first = respond(local_server, key, store=False, **base)

    def compared(key=key, **changes):
        """Sends the first request again with these changes, and returns the diagnostics that compare the two."""
        options = {"comparison_response_id": first.id}
        return stream(local_server, key, prompt_cache_options=options, **base | changes).prompt_cache_diagnostics

    assert compared().type == "cache_hit"
    assert compared(tools=[CUSTOM_TOOL]).reason == "tools_changed"
    changed = compared(instructions=words(200, 1))
    assert (changed.reason, changed.comparison_reusable_tokens) == ("input_changed", first.usage.input_tokens)
    assert 0 < first.usage.input_tokens - changed.cache_missed_tokens < 16
    assert compared(fresh_key()).type == compared(cache_salt="other").type == "comparison_response_not_found"


def test_prewarm_fills_the_cache_and_generates_nothing(local_server, create):
    key = fresh_key()
    prompt = words(200, 0)
    warmed = create(local_server, key, prompt_cache_options={"prewarm": True}, input=prompt)
    assert (warmed.output, warmed.usage.output_tokens, warmed.status) == ([], 0, "completed")
    assert warmed.usage.input_tokens_details.cache_write_tokens == warmed.usage.input_tokens
    assert cached(ask(local_server, key, messages=user(prompt))) >= warmed.usage.input_tokens - 1


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": user([{"type": "input_image", "image_url": "data:,"}])}, "input[0].content[0]"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ({"tools": [{"type": "web_serch"}]}, "tools[0].type"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_or_unsupported_field_is_refused_by_name(tiny_server, fields, param):
    assert refusal(send(tiny_server, **fields))["param"] == param


NAMESPACE = {"type": "namespace", "name": "mcp__maps__", "description": "Maps.", "tools": [FUNCTION_TOOL, CUSTOM_TOOL]}


@pytest.mark.parametrize(("tool", "item_type"), [(FUNCTION_TOOL, "function_call"), (CUSTOM_TOOL, "custom_tool_call")])
def test_a_tool_in_a_namespace_is_called_under_its_own_names_and_the_next_turn_hits(tiny_server, tool, item_type):
    key = fresh_key()
    fields = {"tools": [NAMESPACE, FUNCTION_TOOL], **ROOM_TO_FINISH}
    choice = {"type": tool["type"], "name": tool["name"], "namespace": "mcp__maps__"}
    first = stream(tiny_server, key, tool_choice=choice, **fields)
    [call] = first.output
    assert (call.type, call.namespace, call.name) == (item_type, "mcp__maps__", tool["name"])
    assert first.tools[0].tools[1].name == "dial"

    replayed = call.to_dict()
    result = {"type": f"{item_type}_output", "call_id": call.call_id, "output": "Rain"}
    second = respond(tiny_server, key, input=[*user("Hello"), replayed, result], **fields | {"max_output_tokens": 1})
    assert cached_input(second) >= first.usage.input_tokens
    del replayed["namespace"]  # the model knows the tool by one name, which has the namespace in it
    plain = respond(tiny_server, key, input=[*user("Hello"), replayed, result], **fields | {"max_output_tokens": 1})
    assert second.usage.input_tokens - plain.usage.input_tokens == len("mcp__maps__")


def test_a_hosted_tool_is_skipped_and_named_unless_it_is_forced(tiny_server):
    key = fresh_key()
    plain = respond(tiny_server, key, tools=[FUNCTION_TOOL])
    hosted = [{"type": "web_search", "external_web_access": False}, {"type": "file_search", "vector_store_ids": ["v"]}]
    management = [{"type": "compaction"}]
    response = send(tiny_server, key, tools=[hosted[0], FUNCTION_TOOL, hosted[1]], context_management=management)
    assert response.headers["x-preheat-skipped"] == "context_management, tools[0], tools[2]"
    assert cached_input(strictly(Response, response.json())) == plain.usage.input_tokens

    error = refusal(send(tiny_server, tools=hosted, tool_choice={"type": "file_search"}))
    assert (error["param"], "file_search" in error["message"]) == ("tool_choice", True)


def test_input_tokens_are_counted_with_no_prefill_and_beyond_the_context(any_server):
    client = sdk(any_server)
    fields = {"model": "any", "instructions": "Be brief.", "input": "Hello", "tools": [FUNCTION_TOOL]}
    counted = client.responses.input_tokens.count(**fields)
    response = client.responses.create(max_output_tokens=1, **fields)
    assert (counted.object, counted.input_tokens) == ("response.input_tokens", response.usage.input_tokens)
    assert cached_input(response) == 0
    continued = client.responses.input_tokens.count(**fields, previous_response_id=response.id)
    assert continued.input_tokens > counted.input_tokens
    assert client.responses.input_tokens.count(model="any", input="a" * 20_000).input_tokens > 20_000


def test_truncation_is_named_only_when_the_prompt_would_need_it(tiny_server):
    assert respond(tiny_server, truncation="auto").truncation == "auto"
    error = refusal(send(tiny_server, truncation="auto", input="a" * 5000))
    assert (error["param"], error["code"]) == ("truncation", "context_length_exceeded")


def test_what_a_model_cannot_read_in_the_history_is_skipped_and_named(tiny_server):
    reasoning = {"type": "reasoning", "summary": [], "encrypted_content": "AAAA"}
    call = {"type": "function_call", "call_id": "1", "name": "look", "arguments": "{}"}
    output = {
        "type": "function_call_output",
        "call_id": "1",
        "output": [{"type": "input_image", "image_url": "data:,"}],
    }
    response = send(tiny_server, input=[*user("Look."), reasoning, call, output]).raise_for_status()
    assert response.headers["x-preheat-skipped"] == "input[1].encrypted_content, input[3].output[0]"
