"""Tests what vLLM is sent of a client's body, and what is refused."""

import json
from types import SimpleNamespace

import pytest

from preheat.api.openai.relay import COMPLETION_RULES
from preheat.backends.relay import RawRequest
from preheat.backends.vllm.bodies import check_request, engine_body, prompt_fields
from preheat.errors import InvalidRequest

CONTEXT = 4096
PIXEL = {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}
REMOTE = "https://example.invalid/a.png"


def request(**fields):
    return RawRequest("POST", "chat/completions", fields, {}, COMPLETION_RULES)


def with_part(part):
    return {"messages": [{"role": "user", "content": ["Look.", part]}]}


def sent(salt="ours", **fields):
    ticket = SimpleNamespace(cache_salt=salt, transfer_params={"ticket": 1})
    return json.loads(engine_body(request(**fields), "served", CONTEXT, ticket))


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"kv_transfer_params": {"prompt_token_ids": [1]}}, "kv_transfer_params"),
        ({"vllm_xargs": {"kv_transfer_params": "x"}}, "kv_transfer_params"),
        ({"vllm_xargs": {"ec_transfer_params": "x"}}, "ec_transfer_params"),
        ({"request_id": "theirs"}, "request_id"),
        ({"priority": -1}, "priority"),
        (with_part(PIXEL | {"uuid": "theirs"}), "messages[0].content[1].uuid"),
        (with_part({"type": "image_url", "image_url": {"url": REMOTE}}), "messages[0].content[1]"),
        (with_part({"video_url": REMOTE}), "messages[0].content[1]"),
    ],
)
def test_a_field_that_could_reach_beyond_its_tenant_is_refused(fields, param):
    with pytest.raises(InvalidRequest) as refusal:
        check_request(request(**fields), fetches_media=False)
    assert refusal.value.param == param


def test_a_url_is_left_to_vllm_if_the_operator_has_listed_domains():
    fields = with_part({"image_url": REMOTE})
    check_request(request(**fields), fetches_media=True)
    assert sent(**fields)["messages"] == fields["messages"]


def test_the_salt_the_ticket_and_the_model_are_replaced_and_unknown_fields_pass():
    body = sent(model="adapter", cache_salt="theirs", kv_transfer_params={}, bad_words=["a"])
    assert body == {"model": "served", "cache_salt": "ours", "kv_transfer_params": {"ticket": 1}, "bad_words": ["a"]}


def test_the_same_image_has_another_name_under_another_salt():
    first, again, other = (sent(salt, **with_part(PIXEL))["messages"][0]["content"][1]["uuid"] for salt in "aab")
    assert first == again != other


@pytest.mark.parametrize("name", ["max_tokens", "max_completion_tokens"])
def test_a_limit_that_is_none_or_more_than_the_context_becomes_the_context(name):
    limits = [sent(**{name: limit})[name] for limit in (-1, 32000, 7, -2, "many")]
    assert limits == [CONTEXT, CONTEXT, 7, -2, "many"]


def test_a_prompt_that_is_only_to_be_echoed_gets_no_token_added():
    assert sent(prompt="Hello", max_tokens=0, echo=True)["max_tokens"] == 0
    assert sent(prompt="Hello", max_tokens=0)["max_tokens"] == 1


def test_reasoning_is_counted_under_either_of_its_names():
    messages = [{"reasoning_content": "Old."}, {"reasoning_content": "Old.", "reasoning": "New."}, {"content": "Hi"}]
    counted = prompt_fields({"messages": messages})["messages"]
    assert [message.get("reasoning") for message in counted] == ["Old.", "New.", None]
