import json

import jsonschema
import openai
import pytest
from openai.types.responses import Response, ResponseItem, ResponseStreamEvent

from tests.support.chat import ask, cached, fresh_key, payloads, prompt_tokens, refusal, sdk, strictly, user, words
from tests.support.models import tiny
from tests.support.server import Server, bearer
from tests.support.tools import PLACE, TOKEN, WEATHER, calling_model

TOOL = {"type": "function", **WEATHER["function"], "strict": True}
CUSTOM = {"type": "custom", "name": "dial", "format": {"type": "grammar", "syntax": "regex", "definition": "[0-9]{3}"}}
LONG = {"max_output_tokens": 400, "parallel_tool_calls": False, "reasoning": {"effort": "none"}}


def send(server, key=None, **fields):
    fields = {"model": "any", "input": "Hello", "max_output_tokens": 4, "temperature": 0} | fields
    return server.http.post("/v1/responses", json=fields, headers=bearer(key))


def respond(server, key=None, **fields):
    return strictly(Response, send(server, key, **fields).raise_for_status().json())


def hit(response):
    return response.usage.input_tokens_details.cached_tokens


def stream(server, key=None, **fields):
    """Checks that the events are in order and add up to the last one's response, which it returns."""
    answer = send(server, key, stream=True, **fields).raise_for_status()
    events = [strictly(ResponseStreamEvent, event) for event in payloads(answer.text.split("\n"))]
    assert [line[7:] for line in answer.text.split("\n") if line.startswith("event: ")] == [e.type for e in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    response = events[-1].response
    assert (events[0].type, events[-1].type) == ("response.created", f"response.{response.status}")
    assert [event.item for event in events if event.type == "response.output_item.done"] == response.output
    for item in response.output:
        joined = "".join(event.delta for event in events if event.type.endswith(".delta") and event.item_id == item.id)
        field = {"function_call": "arguments", "custom_tool_call": "input"}.get(item.type)
        assert joined == (getattr(item, field) if field else item.content[0].text)
    return response


@pytest.fixture(params=[respond, stream])
def create(request):
    return request.param


def test_it_is_chats_prompt_with_chats_answer(local_server, create):
    key = fresh_key()
    chat = ask(local_server, key, messages=[{"role": "system", "content": "Be brief."}, *user("Hello")])
    response = create(local_server, key, instructions="Be brief.", top_logprobs=2)
    assert response.output_text == chat["choices"][0]["message"]["content"]
    assert hit(response) + 1 >= response.usage.input_tokens == prompt_tokens(chat)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert {len(entry.top_logprobs) for entry in response.output[0].content[0].logprobs} == {2}


@pytest.mark.parametrize("tool", [TOOL, CUSTOM], ids=["function", "custom"])
def test_a_call_is_answered_by_id_or_by_replaying_it_with_the_same_prompt(local_server, create, tool):
    key, fields = fresh_key(), {"tools": [TOOL, CUSTOM], **LONG}
    first = create(local_server, key, tool_choice={"type": tool["type"], "name": tool["name"]}, **fields)
    [call] = first.output
    if tool is TOOL:
        jsonschema.validate(json.loads(call.arguments), PLACE)
    else:
        assert (len(call.input), call.input.isdigit()) == (3, True)
    result, fields = (
        {"type": f"{call.type}_output", "call_id": call.call_id, "output": "Rain"},
        {"tools": fields["tools"]},
    )
    second = create(local_server, key, previous_response_id=first.id, input=[result], **fields)
    assert hit(second) >= first.usage.input_tokens
    for item in (call.model_dump(), {"type": "item_reference", "id": call.id}):
        replayed = create(local_server, key, input=[*user("Hello"), item, result], **fields)
        assert hit(replayed) + 1 >= replayed.usage.input_tokens == second.usage.input_tokens
    listed = sdk(local_server, key).responses.input_items.with_raw_response.list(second.id, order="asc")
    items = [strictly(ResponseItem, item) for item in json.loads(listed.content)["data"]]
    assert [item.type for item in items] == ["message", call.type, result["type"]]


def test_structured_output(local_server, create):
    response = create(local_server, text={"format": {"type": "json_schema", "name": "a", "schema": PLACE}}, **LONG)
    jsonschema.validate(json.loads(response.output_text), PLACE)


def test_reasoning_is_an_item_that_can_be_replayed(tmp_path):
    with Server(calling_model("hermes", tmp_path), "--device", "cpu") as server:
        letters = dict.fromkeys(range(64, 90), 30) | {TOKEN["</think>"]: 32}
        fields = {"reasoning": {"effort": "high"}, "tools": [TOOL], "logit_bias": letters}
        first = stream(server, tool_choice="required", temperature=2, seed=1, **LONG | fields)
        assert [item.type for item in first.output] == ["reasoning", "function_call"]
        second = respond(server, input=[*user("Hello"), *(item.model_dump() for item in first.output)], **fields)
        assert hit(second) > first.usage.input_tokens


def test_a_stored_response_is_its_tenants_until_it_is_deleted_or_purged(tiny_server):
    key = fresh_key()
    client, stranger = sdk(tiny_server, key).responses, sdk(tiny_server).responses
    kept, deleted, unstored = (respond(tiny_server, key, store=store) for store in (True, True, False))
    assert client.retrieve(kept.id).output_text == kept.output_text
    client.delete(deleted.id)

    def is_unknown(responses, id_):
        for use in (responses.retrieve, responses.delete, lambda id_: responses.create(previous_response_id=id_)):
            with pytest.raises(openai.NotFoundError):
                use(id_)

    is_unknown(stranger, kept.id)
    is_unknown(client, deleted.id)
    is_unknown(client, unstored.id)
    refusal(send(tiny_server, input=[{"id": kept.output[0].id}]), 404)
    tiny_server.http.delete("/cache").raise_for_status()
    is_unknown(client, kept.id)


def test_a_full_store_forgets_the_largest_tenants_oldest():
    with Server(tiny("qwen3"), "--device", "cpu", "--response-store", "32KiB") as server:
        made = [(key, respond(server, key).id) for key in ["quiet"] + ["loud"] * 20]
        statuses = [server.http.get(f"/v1/responses/{id_}", headers=bearer(key)).status_code for key, id_ in made]
    assert (statuses[0], statuses[1], statuses[-1]) == (200, 404, 200)


def test_a_comparison_says_what_changed(local_server):
    key, base = fresh_key(), {"instructions": words(200, 0), "tools": [TOOL]}
    first = respond(local_server, key, store=False, **base)

    def compared(key=key, **changes):
        options = {"comparison_response_id": first.id}
        return stream(local_server, key, prompt_cache_options=options, **base | changes).prompt_cache_diagnostics

    assert compared().type == "cache_hit"
    assert compared(tools=[CUSTOM]).reason == "tools_changed"
    changed = compared(instructions=words(200, 1))
    assert (changed.reason, changed.comparison_reusable_tokens) == ("input_changed", first.usage.input_tokens)
    assert 0 < first.usage.input_tokens - changed.cache_missed_tokens < 16
    assert compared(fresh_key()).type == compared(cache_salt="other").type == "comparison_response_not_found"


def test_prewarm_fills_the_cache_and_says_nothing(local_server, create):
    key, fields = fresh_key(), {"input": words(200, 0)}
    warmed = create(local_server, key, prompt_cache_options={"prewarm": True}, **fields)
    assert (warmed.output, warmed.usage.output_tokens, warmed.status) == ([], 0, "completed")
    assert warmed.usage.input_tokens_details.cache_write_tokens == warmed.usage.input_tokens
    assert cached(ask(local_server, key, messages=user(fields["input"]))) >= warmed.usage.input_tokens - 1


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"input": None}, "input"),
        ({"input": [{"role": "user"}]}, "input[0].content"),
        ({"input": user([{"type": "input_image", "image_url": "data:,"}])}, "input[0].content[0]"),
        ({"input": [{"type": "web_search_call"}]}, "input[0].type"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"background": True}, "background"),
        ({"conversation": "conv_1"}, "conversation"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_served_is_refused_by_name(tiny_server, fields, param):
    assert refusal(send(tiny_server, **fields))["param"] == param
