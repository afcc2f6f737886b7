"""Translates one request of `POST /v1/chat/completions`: reads its body, and writes its answer."""

from collections.abc import Sequence

from preheat.api.openai.chat_body import UNSUPPORTED_FIELDS, ChatBody
from preheat.api.openai.content import (
    check_arguments,
    custom_tool_input,
)
from preheat.api.openai.fields import (
    check_alternatives,
    check_message_count,
    invalid,
)
from preheat.api.openai.tools import read_constraint
from preheat.api.openai.unsupported import refuse_unsupported
from preheat.api.openai.usage import completion_usage, logprob_json
from preheat.api.translator import GenerationTranslator, Json, TranslatorInput
from preheat.chat import Conversation, GenerationRequest
from preheat.events import (
    ArgumentsDelta,
    ChatEvent,
    ChoiceEnded,
    Finished,
    ReasoningDelta,
    Started,
    TextDelta,
    ToolCallStarted,
)


class ChatTranslator(GenerationTranslator):
    """Reads a chat body, and writes the answer as one `chat.completion` or as a stream of `chat.completion.chunk`s."""

    def __init__(self, source: TranslatorInput) -> None:
        super().__init__(source)
        refuse_unsupported(source.fields, UNSUPPORTED_FIELDS)
        check_message_count(source.fields.get("messages"), source.max_messages, "messages")
        self._body = body = ChatBody.read(source.fields)
        check_alternatives(body.n, body.top_logprobs, "top_logprobs")
        tool_calls = (call for message in body.messages for call in message.all_tool_calls)
        check_arguments((call.function.arguments for call in tool_calls if call.function), "messages")
        self._wants_logprobs = body.logprobs or body.top_logprobs > 0

        ttl = body.default_ttl
        messages = tuple(
            message.to_message(f"messages[{index}]", ttl, source.media) for index, message in enumerate(body.messages)
        )
        tools = tuple(tool.to_tool(f"tools[{index}]", ttl) for index, tool in enumerate(body.tools))
        if not (body.add_generation_prompt or body.continue_final_message):
            raise invalid("add_generation_prompt", "it can be false only together with continue_final_message")
        if body.continue_final_message and messages[-1].tool_calls:
            raise invalid("continue_final_message", "the last message has tool calls, and only text can be continued")
        self._custom_tools = {tool.custom.name for tool in body.tools if tool.type == "custom" and tool.custom}
        self._custom_arguments: dict[int, dict[int, list[str]]] = {}  # of the calls being streamed, by choice and index
        self.request = GenerationRequest(
            [Conversation(messages, tools, body.variables, body.continue_final_message)],
            choices=body.n,
            logprobs=body.top_logprobs if self._wants_logprobs else None,
            constraint=read_constraint(
                tools,
                body.tool_choice,
                parallel=body.parallel_tool_calls,
                text_format=body.response_format,
                format_path="response_format",
            ),
            **body.request_options(body.max_completion_tokens or body.max_tokens),
        )

    def whole(self, events: Sequence[ChatEvent]) -> Json:
        *earlier_events, finished = events
        assert isinstance(finished, Finished)
        events_by_choice: list[list[ChatEvent]] = [[] for _ in range(self._body.n)]
        for event in earlier_events:
            if not isinstance(event, Started | Finished):
                events_by_choice[event.choice].append(event)
        choices = [self._whole_choice(choice, choice_events) for choice, choice_events in enumerate(events_by_choice)]
        return self._header("chat.completion") | {"choices": choices, "usage": completion_usage(finished)}

    def chunks(self, event: ChatEvent) -> list[Json]:
        match event:
            case Started(choices=choices):
                return [self._chunk(choice, {"role": "assistant", "content": ""}) for choice in range(choices)]
            case TextDelta(choice, text):
                return [self._chunk(choice, {"content": text}, logprobs=self._logprobs([event]))]
            case ReasoningDelta(choice, text):
                return [self._chunk(choice, {"reasoning_content": text})]
            case ToolCallStarted(choice, index, name=name):
                if name in self._custom_tools:
                    self._custom_arguments.setdefault(choice, {})[index] = []
                return [self._chunk(choice, {"tool_calls": [{"index": index} | self._tool_call_json(event, "")]})]
            case ArgumentsDelta(choice, index, text) if index in self._custom_arguments.get(choice, ()):
                self._custom_arguments[choice][index].append(text)
                return []  # the input is a string inside the JSON arguments, so it is sent whole, at the end
            case ArgumentsDelta(choice, index, text):
                return [self._chunk(choice, {"tool_calls": [{"index": index, "function": {"arguments": text}}]})]
            case ChoiceEnded(choice):
                inputs = [
                    {"index": index, "custom": {"input": custom_tool_input("".join(texts))}}
                    for index, texts in self._custom_arguments.pop(choice, {}).items()
                ]
                input_chunks = [self._chunk(choice, {"tool_calls": inputs})] if inputs else []
                return [*input_chunks, self._chunk(choice, {}, ended=event)]
            case Finished():
                if not self._body.stream_options.include_usage:
                    return []
                return [self._header("chat.completion.chunk") | {"choices": [], "usage": completion_usage(event)}]

    def _whole_choice(self, choice: int, events: list[ChatEvent]) -> Json:
        """Gathers one choice's deltas into a message. A message with tool calls and no text has null content."""
        *deltas, ended = events
        assert isinstance(ended, ChoiceEnded)
        text_deltas = [delta for delta in deltas if isinstance(delta, TextDelta)]
        text = "".join(delta.text for delta in text_deltas)
        reasoning = "".join(delta.text for delta in deltas if isinstance(delta, ReasoningDelta))
        starts = [delta for delta in deltas if isinstance(delta, ToolCallStarted)]
        arguments: list[list[str]] = [[] for _ in starts]
        for delta in deltas:
            if isinstance(delta, ArgumentsDelta):
                arguments[delta.index].append(delta.text)
        tool_calls = [self._tool_call_json(start, "".join(arguments[start.index])) for start in starts]

        message: Json = {"role": "assistant", "content": text, "refusal": None}
        if reasoning:
            message["reasoning_content"] = reasoning
        if tool_calls:
            message["content"] = text or None
            message["tool_calls"] = tool_calls
        logprobs = self._logprobs(text_deltas)
        return {"index": choice, "message": message, "logprobs": logprobs} | _ending_json(ended)

    def _tool_call_json(self, start: ToolCallStarted, arguments: str) -> Json:
        if start.name in self._custom_tools:
            return {
                "id": start.id,
                "type": "custom",
                "custom": {"name": start.name, "input": custom_tool_input(arguments)},
            }
        return {"id": start.id, "type": "function", "function": {"name": start.name, "arguments": arguments}}

    def _logprobs(self, text_deltas: Sequence[TextDelta]) -> Json | None:
        if not self._wants_logprobs:
            return None
        entries = [logprob_json(entry) for delta in text_deltas for entry in delta.logprobs]
        return {"content": entries, "refusal": None}

    def _chunk(self, choice: int, delta: Json, logprobs: Json | None = None, ended: ChoiceEnded | None = None) -> Json:
        """Returns a chunk for one choice. If the stream is to end with the usage, earlier chunks have a null one."""
        chunk = self._header("chat.completion.chunk")
        chunk["choices"] = [{"index": choice, "delta": delta, "logprobs": logprobs} | _ending_json(ended)]
        if self._body.stream_options.include_usage:
            chunk["usage"] = None
        return chunk

    def _header(self, object_type: str) -> Json:
        """Returns the fields that open the whole answer, and each of its chunks."""
        return {"id": f"chatcmpl-{self.id}", "object": object_type, "created": self.created, "model": self.model}


def _ending_json(ended: ChoiceEnded | None) -> Json:
    """Says why a choice has ended, if it has. A stop string is named in the field in which vLLM names it."""
    if ended and ended.stop_string is not None:
        return {"finish_reason": ended.reason, "stop_reason": ended.stop_string}
    return {"finish_reason": ended.reason if ended else None}
