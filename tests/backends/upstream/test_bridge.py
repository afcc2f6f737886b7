"""Tests /v1/messages in front of upstreams that speak only OpenAI's API."""

import socket
import subprocess

import httpx
import pytest

from tests.support.chat import payloads, user
from tests.support.messages import WEATHER_TOOL, count_tokens, create, prompt_length, refusal, send, stream
from tests.support.models import tiny_token
from tests.support.server import Server, wait_until
from tests.support.upstream import DONE, FINISH, RESET, TEXT, Upstream, event

KINDS = {"vllm": "vllm", "other": "someone"}  # by the `owned_by` that shows them


def delta(finish_reason=None, **fields):
    return event(choices=[{"index": 0, "delta": fields, "finish_reason": finish_reason}])


def call_piece(index, arguments, **start):
    function = {"arguments": arguments} | ({"name": "weather"} if start else {})
    return delta(tool_calls=[{"index": index, "function": function, **start}])


@pytest.fixture(scope="module")
def bare_llama_server(llama_server, gguf):
    """Runs llama-server by itself, and returns its URL."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [llama_server, "-m", gguf["llama"], "-t", "1", "-np", "1", "--port", str(port)]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:

        def is_up():
            try:
                return httpx.get(f"http://127.0.0.1:{port}/health", trust_env=False).is_success
            except httpx.TransportError:
                return False

        try:
            wait_until(is_up)
            yield f"http://127.0.0.1:{port}/v1"
        finally:
            process.kill()


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Serves a stand-in upstream of each kind, under the kind's name."""
    with Upstream(KINDS["vllm"]) as vllm, Upstream(KINDS["other"]) as other:
        config = tmp_path_factory.mktemp("bridge") / "config.toml"
        config.write_text(f"[models.vllm]\nsource = '{vllm.url}'\n[models.other]\nsource = '{other.url}'")
        with Server("--config", config) as server:
            yield server, {"vllm": vllm, "other": other}


@pytest.fixture
def server(pool):
    return pool[0]


@pytest.fixture
def upstreams(pool):
    for upstream in pool[1].values():
        upstream.reset()
    return pool[1]


@pytest.mark.parametrize("answer", [create, stream])
def test_a_real_llama_server_answers_counts_and_continues(bare_llama_server, answer):
    fields = {"system": "Be brief.", "logit_bias": {tiny_token("a"): 100}, "max_tokens": 3}
    with Server(bare_llama_server) as server:
        message = answer(server, **fields)
        assert (len(message.content[0].text), message.stop_reason, message.usage.output_tokens) == (3, "max_tokens", 3)
        assert count_tokens(server, **fields) == prompt_length(message)
        continued = answer(server, **fields, messages=[*user("Hello"), {"role": "assistant", "content": "Well"}])
        assert continued.content[0].text == message.content[0].text
        assert prompt_length(continued) == prompt_length(message) + len("Well")
        assert continued.usage.cache_read_input_tokens >= prompt_length(message) - 1
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
        result = {"type": "tool_result", "tool_use_id": "1", "content": [image]}
        response = send(
            server, **fields, messages=[*user("Look."), {"role": "assistant", "content": "Yes."}, *user([result])]
        )
        assert (response.status_code, response.headers["x-preheat-skipped"]) == (
            200,
            "messages[2].content[0].content[0]",
        )
        assert not send(server, **fields, messages=user([image])).is_success
        assert "prompt is too long" in refusal(send(server, messages=user("a" * 20_000))).message


@pytest.mark.parametrize("kind", KINDS)
def test_an_upstream_is_sent_only_what_its_kind_knows_and_a_header_names_the_rest(server, upstreams, kind):
    thinking = {"type": "thinking", "thinking": "Hm.", "signature": ""}
    call = {"type": "tool_use", "id": "c1", "name": "weather", "input": {"city": "東京"}}
    messages = [
        *user("Weather?"),
        {"role": "system", "content": "Be brief."},
        {"role": "assistant", "content": [thinking, call]},
        *user(
            [{"type": "tool_result", "tool_use_id": "c1", "content": "Rain", "cache_control": {"type": "ephemeral"}}]
        ),
    ]
    fields = {"tools": [WEATHER_TOOL], "tool_choice": {"type": "any"}, "thinking": {"type": "adaptive"}}
    response = send(server, "secret", model=kind, messages=messages, stop_sequences=["END"], **fields)
    [received] = upstreams[kind].received
    body = received.body
    assert (received.path, "secret" in str(received.headers)) == ("/v1/chat/completions", False)
    question, reply, result = body.pop("messages")
    assert question == {"role": "user", "content": "Weather?\n\nBe brief."}
    assert (reply["reasoning_content"], reply["tool_calls"][0]["function"]["arguments"]) == ("Hm.", '{"city": "東京"}')
    assert result == {"role": "tool", "content": "Rain", "tool_call_id": "c1"}
    assert body.pop("tools")[0]["function"]["parameters"] == WEATHER_TOOL["input_schema"]
    if kind == "vllm":
        assert (body.pop("chat_template_kwargs"), bool(body.pop("cache_salt"))) == ({"enable_thinking": True}, True)
    expected = {"model": "real-name", "tool_choice": "required", "temperature": 0, "max_tokens": 4, "stop": ["END"]}
    assert body == expected
    assert response.headers["x-preheat-skipped"] == ("cache_control" if kind == "vllm" else "thinking, cache_control")
    assert response.json()["usage"].items() >= {"input_tokens": 6, "cache_read_input_tokens": 4}.items()


def test_a_prefill_is_refused_where_the_upstream_would_start_a_new_turn(server, upstreams):
    messages = [*user("Hello"), {"role": "assistant", "content": "Well"}]
    upstreams["vllm"].answer = lambda _: (200, {"choices": [{"message": {"content": "Well"}, "finish_reason": "stop"}]})
    assert create(server, model="vllm", messages=messages).content[0].text == "Well"  # which is new text here
    assert upstreams["vllm"].received[0].body["continue_final_message"] is True
    assert "upstream_kind" in refusal(send(server, model="other", messages=messages)).message


@pytest.mark.parametrize(
    "calls",
    [
        [call_piece(0, '{"a"', id="x"), call_piece(1, '{"b"', id="y"), call_piece(0, ": 1}"), call_piece(1, ": 2}")],
        [call_piece(0, '{"a": 1}', id="x"), call_piece(0, '{"b"', id="y"), call_piece(0, ": 2}")],
        [call_piece(None, {"a": 1}, id="x"), call_piece(None, {"b": 2}, id="y")],
    ],
    ids=["in turns", "with one index", "with no index"],
)
def test_calls_become_blocks_however_the_upstream_streams_them(server, upstreams, calls):
    usage = event(choices=[], usage={"prompt_tokens": 9, "completion_tokens": 5, "prompt_tokens_details": None})
    steps = [b": hello\n\n", delta(reasoning="Hm."), delta(content="So:"), *calls, FINISH, usage, DONE]
    upstreams["other"].answer = lambda _: steps
    message = stream(server, model="other", tools=[WEATHER_TOOL])
    thinking, text, first, second = message.content
    assert (thinking.thinking, text.text, message.stop_reason) == ("Hm.", "So:", "tool_use")
    assert (first.id, first.input, second.id, second.input) == ("x", {"a": 1}, "y", {"b": 2})
    assert (message.usage.input_tokens, message.usage.output_tokens) == (9, 5)


def test_white_space_around_calls_makes_no_block_and_any_other_is_kept(server, upstreams):
    def blocks(*steps):
        upstreams["vllm"].answer = lambda _: [delta(content="\n"), *steps, FINISH, DONE]
        return [getattr(block, "text", block.type) for block in stream(server, model="vllm").content]

    calls = [call_piece(0, "{}", id="x"), delta(content="\n"), call_piece(1, "{}", id="y")]
    assert blocks(*calls) == ["tool_use", "tool_use"]
    assert blocks(delta(content="So"), delta(content=" "), calls[0]) == ["\nSo ", "tool_use"]
    assert blocks() == ["\n"]


@pytest.mark.parametrize(
    ("answer", "status", "error_type", "quoted"),
    [
        ((400, {"error": {"message": "No such field."}}), 400, "invalid_request_error", "No such field."),
        ((429, {"error": "Slow down"}), 429, "rate_limit_error", "Slow down"),
        ((500, "Oops"), 502, "api_error", "Oops"),
        ((200, ["Oops"]), 502, "api_error", "no chat completion"),
        ((200, {"choices": []}), 502, "api_error", "no finish reason"),
    ],
)
def test_an_upstreams_error_comes_in_anthropics_format(server, upstreams, answer, status, error_type, quoted):
    upstreams["other"].answer = lambda _: answer
    error = refusal(send(server, model="other"), status)
    assert (error.type, quoted in error.message) == (error_type, True)


@pytest.mark.parametrize("ending", [[RESET], [DONE], [event(error={"message": "Out of memory"})]])
def test_a_stream_that_breaks_off_ends_with_an_error_event(server, upstreams, ending):
    upstreams["vllm"].answer = lambda _: [TEXT, *ending]
    types = [each["type"] for each in payloads(send(server, model="vllm", stream=True).text.split("\n"))]
    assert (types[-1], "message_stop" in types) == ("error", False)


def test_a_limit_that_is_more_than_the_upstreams_room_is_left_out(server, upstreams):
    refused = (400, {"error": {"message": "This model's maximum context length is 32768 tokens."}})
    accepted = upstreams["vllm"].answer
    upstreams["vllm"].answer = lambda request: refused if "max_tokens" in request.body else accepted(request)
    assert create(server, model="vllm", max_tokens=32_000).stop_reason == "end_turn"
    upstreams["vllm"].answer = lambda _: refused
    assert refusal(send(server, model="vllm", max_tokens=32_000)).message.startswith("prompt is too long")
