"""Tests that unmodified agent frameworks work against SmolLM2-135M-Instruct, and hit the cache on every later turn.

A model this small calls a tool only when it must, so the tests force each call with `tool_choice`.
"""

import asyncio
import json
from typing import Literal

import agents
import openai
import pytest
from langchain_core.messages import HumanMessage
from langchain_core.tools import tool
from langchain_openai import ChatOpenAI
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import BaseModel

from tests.support.chat import fresh_key, payloads, strictly, user

QUESTION = "What is the weather in Oslo?"
ONE_FORCED_CALL = {"tool_choice": "required", "parallel_tool_calls": False}
SDK_TYPE_BY_OBJECT = {
    "chat.completion": ChatCompletion,
    "chat.completion.chunk": ChatCompletionChunk,
    "response": Response,
}


# The frameworks put the names and docstrings of the next three definitions into the prompt.
class Weather(BaseModel):
    city: Literal["Oslo", "Lima"]


class Report(BaseModel):
    city: Literal["Oslo", "Lima"]
    is_raining: bool


def weather(city: Literal["Oslo", "Lima"]) -> str:
    """Look up the weather."""
    return f"It is raining in {city}."


class ResponseChecker:
    """Makes HTTP clients that check every body and chunk against the SDK's types, and record each cache hit."""

    def __init__(self, server):
        self.client_options = {"base_url": f"{server.url}/v1", "api_key": fresh_key(), "max_retries": 0}
        self.cached_tokens = []  # one entry for each request, in order

    def http_client(self):
        def check(response):
            self._check(response.read())

        return openai.DefaultHttpxClient(event_hooks={"response": [check]})

    def async_http_client(self):
        async def check(response):
            self._check(await response.aread())

        return openai.DefaultAsyncHttpxClient(event_hooks={"response": [check]})

    def _check(self, content):
        is_stream = not content.startswith(b"{")
        bodies = payloads(content.decode().split("\n")) if is_stream else [json.loads(content)]
        for body in bodies:
            if body == "[DONE]":
                continue
            strictly(SDK_TYPE_BY_OBJECT.get(body.get("object"), ResponseStreamEvent), body)
            usage = body.get("response", body).get("usage")
            if usage:
                details = usage.get("prompt_tokens_details") or usage["input_tokens_details"]
                self.cached_tokens.append(details["cached_tokens"])


@pytest.fixture
def checker(smollm2_server):
    """Gives a ResponseChecker, and afterwards checks that the test sent three turns with ever longer cache hits."""
    checker = ResponseChecker(smollm2_server)
    yield checker
    assert len(checker.cached_tokens) == 3
    first, second, third = checker.cached_tokens
    assert 0 == first < second < third


@pytest.mark.slow
def test_the_openai_sdk_creates_streams_and_parses_chat_completions(checker):
    chat = openai.OpenAI(**checker.client_options, http_client=checker.http_client()).chat.completions
    messages = user(QUESTION)
    fields = {"model": "any", "messages": messages, "tools": [openai.pydantic_function_tool(Weather)], "temperature": 0}

    def append_call_and_result(answer):
        message = answer.choices[0].message
        [call] = message.tool_calls
        result = weather(**json.loads(call.function.arguments))
        messages.extend([message, {"role": "tool", "tool_call_id": call.id, "content": result}])

    append_call_and_result(chat.create(**fields, **ONE_FORCED_CALL))

    with chat.stream(**fields, **ONE_FORCED_CALL, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    append_call_and_result(streamed)
    assert streamed.choices[0].message.tool_calls[0].function.parsed_arguments == Weather(city="Oslo")

    report = chat.parse(**fields, tool_choice="none", response_format=Report).choices[0].message.parsed
    assert report.city == "Oslo"


@pytest.mark.slow
def test_the_openai_sdk_streams_creates_and_parses_responses(checker):
    responses = openai.OpenAI(**checker.client_options, http_client=checker.http_client()).responses
    fields = {"model": "any", "tools": [openai.pydantic_function_tool(Weather)], "temperature": 0}

    def follow_up(response):
        """Returns the fields of the next turn, which gives the result of the response's tool call."""
        [call] = response.output
        output = weather(**json.loads(call.arguments))
        result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
        return {"previous_response_id": response.id, "input": [result]}

    with responses.stream(input=QUESTION, **fields, **ONE_FORCED_CALL) as stream:
        first = stream.get_final_response()
    echoed_tools = [definition.model_dump(exclude_none=True) for definition in first.tools]
    second = responses.create(**follow_up(first), **fields | {"tools": echoed_tools}, **ONE_FORCED_CALL)
    third = responses.parse(**follow_up(second), **fields, tool_choice="none", text_format=Report)
    assert third.output_parsed.city


@pytest.mark.slow
@pytest.mark.parametrize("model_class", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_the_agents_sdk_runs_a_tool_and_gets_structured_output(checker, model_class):
    settings = agents.ModelSettings(temperature=0, include_usage=True, **ONE_FORCED_CALL)

    class AnswerAfterTheTool(agents.AgentHooks):
        async def on_tool_end(self, *_):
            settings.tool_choice = "none"

    async def converse():
        client = openai.AsyncOpenAI(**checker.client_options, http_client=checker.async_http_client())
        agent = agents.Agent(
            name="Forecaster",
            instructions="Answer briefly.",
            model=model_class("any", client),
            model_settings=settings,
            tools=[agents.function_tool(weather)],
            output_type=Report,
            hooks=AnswerAfterTheTool(),
            reset_tool_choice=False,
        )
        first = await agents.Runner.run(agent, QUESTION)
        assert first.new_items[1].output == weather("Oslo")
        second = agents.Runner.run_streamed(agent, [*first.to_input_list(), *user("And in Lima?")])
        assert [event async for event in second.stream_events()]
        return second.final_output

    agents.set_tracing_disabled(True)  # otherwise the Agents SDK sends traces to OpenAI
    assert isinstance(asyncio.run(converse()), Report)


@pytest.mark.slow
def test_langchain_calls_tools_and_reports_the_cache_hit(checker):
    model = ChatOpenAI(
        **checker.client_options, http_client=checker.http_client(), temperature=0, max_tokens=60, stream_usage=True
    )
    weather_tool = tool(weather)
    calling_model = model.bind_tools([weather_tool], tool_choice="weather")
    messages = [HumanMessage(QUESTION)]

    first = calling_model.invoke(messages)
    messages += [first, weather_tool.invoke(first.tool_calls[0])]

    first_chunk, *later_chunks = calling_model.stream(messages)
    second = sum(later_chunks, start=first_chunk)
    messages += [second, weather_tool.invoke(second.tool_calls[0])]

    last = model.bind_tools([weather_tool], tool_choice="none").invoke(messages, max_tokens=8)
    assert messages[-1].content == weather("Oslo")
    assert last.content
    assert last.usage_metadata["input_token_details"]["cache_read"] == checker.cached_tokens[-1]
