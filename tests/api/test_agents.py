"""Agent frameworks, unchanged, against SmolLM2-135M-Instruct. So small a model calls a tool only when it must."""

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
TYPES = {"chat.completion": ChatCompletion, "chat.completion.chunk": ChatCompletionChunk, "response": Response}


class Weather(BaseModel):
    city: Literal["Oslo", "Lima"]


class Report(BaseModel):
    city: Literal["Oslo", "Lima"]
    is_raining: bool


def weather(city: Literal["Oslo", "Lima"]) -> str:
    """Look up the weather."""
    return f"It is raining in {city}."


class Watched:
    """A client's options, with which every body and chunk is checked against the SDK's types."""

    def __init__(self, server):
        self.options = {"base_url": f"{server.url}/v1", "api_key": fresh_key(), "max_retries": 0}
        self.hits = []

    def http(self):
        return openai.DefaultHttpxClient(event_hooks={"response": [lambda answer: self._check(answer.read())]})

    def async_http(self):
        async def check(answer):
            self._check(await answer.aread())

        return openai.DefaultAsyncHttpxClient(event_hooks={"response": [check]})

    def _check(self, content):
        bodies = [json.loads(content)] if content.startswith(b"{") else payloads(content.decode().split("\n"))
        for body in (body for body in bodies if body != "[DONE]"):
            strictly(TYPES.get(body.get("object"), ResponseStreamEvent), body)
            if usage := body.get("response", body).get("usage"):
                self.hits.append((usage.get("prompt_tokens_details") or usage["input_tokens_details"])["cached_tokens"])


@pytest.fixture
def watched(smollm2_server):
    yield (watched := Watched(smollm2_server))
    assert len(watched.hits) == 3
    assert 0 == watched.hits[0] < watched.hits[1] < watched.hits[2]


def test_the_sdks_create_stream_and_parse(watched):
    chat = openai.OpenAI(**watched.options, http_client=watched.http()).chat.completions
    messages = user(QUESTION)
    fields = {"model": "any", "messages": messages, "tools": [openai.pydantic_function_tool(Weather)], "temperature": 0}

    def run_tool(answer):
        [call] = answer.choices[0].message.tool_calls
        result = weather(**json.loads(call.function.arguments))
        messages.extend([answer.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": result}])

    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    run_tool(chat.create(**fields, **forced))
    with chat.stream(**fields, **forced, stream_options={"include_usage": True}) as stream:
        run_tool(answer := stream.get_final_completion())
    assert answer.choices[0].message.tool_calls[0].function.parsed_arguments == Weather(city="Oslo")
    report = chat.parse(**fields, tool_choice="none", response_format=Report).choices[0].message.parsed
    assert report.city == "Oslo"


def test_the_sdks_responses(watched):
    responses = openai.OpenAI(**watched.options, http_client=watched.http()).responses
    fields = {"model": "any", "tools": [openai.pydantic_function_tool(Weather)], "temperature": 0}

    def after(response):
        [call] = response.output
        output = weather(**json.loads(call.arguments))
        result = {"type": "function_call_output", "call_id": call.call_id, "output": output}
        return {"previous_response_id": response.id, "input": [result]}

    forced = {"tool_choice": "required", "parallel_tool_calls": False}
    with responses.stream(input=QUESTION, **fields, **forced) as stream:
        first = stream.get_final_response()
    tools = [own.model_dump(exclude_none=True) for own in first.tools]
    second = responses.create(**after(first), **fields | {"tools": tools}, **forced)
    assert responses.parse(**after(second), **fields, tool_choice="none", text_format=Report).output_parsed.city


@pytest.mark.parametrize("kind", [agents.OpenAIResponsesModel, agents.OpenAIChatCompletionsModel])
def test_the_agents_sdk(watched, kind):
    settings = agents.ModelSettings(
        temperature=0, parallel_tool_calls=False, include_usage=True, tool_choice="required"
    )

    class AnswerAfterTheTool(agents.AgentHooks):
        async def on_tool_end(self, *_):
            settings.tool_choice = "none"

    async def converse():
        agent = agents.Agent(
            name="Forecaster",
            instructions="Answer briefly.",
            model=kind("any", openai.AsyncOpenAI(**watched.options, http_client=watched.async_http())),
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

    agents.set_tracing_disabled(True)  # or it reports to OpenAI
    assert isinstance(asyncio.run(converse()), Report)


def test_langchain(watched):
    model = ChatOpenAI(**watched.options, http_client=watched.http(), temperature=0, max_tokens=60, stream_usage=True)
    look_up, messages = tool(weather), [HumanMessage(QUESTION)]
    forced = model.bind_tools([look_up], tool_choice="weather")
    first = forced.invoke(messages)
    messages += [first, look_up.invoke(first.tool_calls[0])]
    second, *chunks = forced.stream(messages)
    second = sum(chunks, second)
    messages += [second, look_up.invoke(second.tool_calls[0])]
    last = model.bind_tools([look_up], tool_choice="none").invoke(messages, max_tokens=8)
    assert (messages[-1].content, bool(last.content)) == (weather("Oslo"), True)
    assert last.usage_metadata["input_token_details"]["cache_read"] == watched.hits[-1]
