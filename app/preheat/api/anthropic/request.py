"""The body of `POST /v1/messages`, and its conversion into the typed request."""

import json
from collections.abc import Collection, Mapping, Sequence
from itertools import groupby
from typing import Annotated, Any, Literal

from pydantic import Field

from preheat.api.anthropic.blocks import DEFAULT_TTL_SECONDS, BlockReader, Blocks
from preheat.api.openai.fields import (
    FAIL_FAST,
    MAX_TOOLS,
    BreakpointHolder,
    ConversationBody,
    Envelope,
    JsonObject,
    Label,
    Stops,
    WireModel,
    invalid,
    missing,
)
from preheat.api.openai.tools import TextFormat, ToolName, read_constraint, refuse_hosted_tool, tool_choice
from preheat.api.openai.unsupported import Unsupported
from preheat.chat import Conversation, GenerationRequest, Message, OutputConstraint, Tool
from preheat.text.messages import join_messages

UNSUPPORTED_FIELDS: Unsupported = {
    "container": (),
    "mcp_servers": ([],),
    "compaction": (),
    "resumption": (),
    "thread": (),
}
SKIPPED_FIELDS = ("context_management", "diagnostics", "fallbacks")
"""Clients send these unasked, and can do without them."""

_HOSTED_TOOL_PREFIXES = ("web_search", "web_fetch", "code_execution", "tool_search", "advisor", "wait")
_CHOICE_TYPES = {"auto": "auto", "any": "required", "tool": "function", "none": "none"}


class _Turn(WireModel):
    """This is one turn of a conversation. Consecutive turns of the assistant count as one."""

    role: Literal["user", "assistant", "system"]
    content: Blocks


class _Tool(BreakpointHolder):
    """The model may call this tool. One with a `type` is Anthropic's own, and is skipped or refused."""

    type: str = "custom"
    name: ToolName = ""
    description: str | None = None
    input_schema: JsonObject | None = None
    input_examples: list[JsonObject] = []
    strict: bool = False
    defer_loading: bool = False

    @property
    def is_hosted(self) -> bool:
        return self.type.startswith(_HOSTED_TOOL_PREFIXES)

    def to_tool(self, json_path: str) -> Tool:
        if self.type != "custom":
            reason = f"only Anthropic's models know what {self.type[:40]!r} is. Describe the tool with an input_schema"
            raise invalid(f"{json_path}.type", reason)
        if not self.name:
            raise missing(f"{json_path}.name")
        description = self.description
        if self.input_examples:
            examples = json.dumps(self.input_examples, ensure_ascii=False)
            description = f"{description or ''}\nExamples of its input: {examples}".lstrip()
        return Tool(self.name, description, self.input_schema, self.strict, self.source(json_path, DEFAULT_TTL_SECONDS))


class _ToolChoice(WireModel):
    """The model decides whether to call a tool, must call any or the named one, or may call none."""

    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool = False


class _Thinking(WireModel):
    """This turns the model's reasoning on or off. With `omitted`, the reasoning is only in its block's signature."""

    type: Literal["enabled", "adaptive", "between_tools", "disabled"]
    budget_tokens: int | None = None
    display: str = "summarized"


class _OutputConfig(WireModel):
    """The effort is passed to the model's chat template, and the reply's text must have the format."""

    effort: str | None = None
    format: TextFormat | None = None


class _Metadata(WireModel):
    """`user_id` stands for `user`, where a tenant's cache is partitioned by that."""

    user_id: Label = ""


class MessagesEnvelope(Envelope):
    """The gateway reads these fields before the rest of the body."""

    metadata: _Metadata = _Metadata()

    @property
    def partition_fields(self) -> dict[str, str]:
        return super().partition_fields | {"user": self.user or self.metadata.user_id}


class CountTokensBody(ConversationBody, MessagesEnvelope):
    """This body asks how many tokens a conversation's prompt has."""

    messages: Annotated[list[_Turn], Field(fail_fast=True, min_length=1)]
    system: Blocks = []
    tools: Annotated[list[_Tool], FAIL_FAST, Field(max_length=MAX_TOOLS)] = []
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    reasoning_effort: str | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: TextFormat | None = None

    @property
    def default_ttl(self) -> float:
        return DEFAULT_TTL_SECONDS

    @property
    def variables(self) -> dict[str, Any]:
        """Returns the chat template's variables. Without `thinking`, the template decides whether the model reasons."""
        variables = self.template_variables(self.reasoning_effort, verbosity=None)
        if self.output_config.effort:
            variables["reasoning_effort"] = self.output_config.effort
        if self.thinking and self.thinking.type == "adaptive":  # this leaves the choice to the server
            variables.setdefault("enable_thinking", True)
        elif self.thinking:
            variables["enable_thinking"] = self.thinking.type != "disabled"
        return variables | self.chat_template_kwargs


class MessagesBody(CountTokensBody):
    """This body asks for the assistant's next message, or for the rest of it if the last message is the assistant's."""

    max_tokens: int | None = Field(None, ge=0)
    stop_sequences: Stops = []


def is_messages_body(fields: Mapping[str, Any]) -> bool:
    """Recognizes this API's body among those that are sent to /cache/explain, by what a chat's never has."""
    turns = fields.get("messages")
    if not isinstance(turns, list):
        return False
    if any(fields.get(name) is not None for name in ("system", "stop_sequences", "output_config")):
        return True
    tools = fields.get("tools")
    if isinstance(tools, list) and tools:
        return isinstance(tools[0], dict) and "name" in tools[0] and "function" not in tools[0]
    contents = (turn.get("content") for turn in turns if isinstance(turn, dict))
    blocks = (block for content in contents if isinstance(content, list) for block in content)
    return any(isinstance(block, dict) and block.get("type") in ("tool_use", "image", "document") for block in blocks)


def read_request(body: MessagesBody, media: Collection[str]) -> tuple[GenerationRequest, list[str]]:
    """Returns the typed request, and the JSON paths of what it leaves out."""
    skipped = []
    if body.thinking and body.thinking.budget_tokens is not None:
        skipped.append("thinking.budget_tokens")
    offered, deferred = _read_tools(body, skipped)

    reader = BlockReader(media, deferred)
    messages = reader.read_system(body.system)
    for index, turn in enumerate(body.messages):
        messages += reader.read_turn(turn.role, turn.content, f"messages[{index}].content")
    messages = _join_assistant_turns(messages)
    final = messages[-1]
    is_prefill = final.role == "assistant" and not final.tool_calls
    if is_prefill and not final.content and len(messages) > 1:
        if messages.pop().reasoning:  # thinking cannot be continued
            skipped.append(f"messages[{len(body.messages) - 1}]")
        is_prefill = False

    options = body.request_options(body.max_tokens)
    options["stop"] += tuple(stop for stop in body.stop_sequences if stop)
    request = GenerationRequest(
        [Conversation(tuple(messages), tuple(offered), body.variables, continues_final_message=is_prefill)],
        constraint=_read_constraint(body, [*offered, *reader.referred_tools.values()]),
        names_stop_string=True,
        **options,
    )
    return request, [*skipped, *reader.skipped]


def _read_tools(body: MessagesBody, skipped: list[str]) -> tuple[list[Tool], dict[str, Tool]]:
    """Returns the tools that the prompt lists, and by name those that wait until a tool search has found them."""
    # Anthropic's own tool search does not run here, so without a client's there is no way to find a deferred tool.
    can_search = not any(tool.type.startswith("tool_search") for tool in body.tools)
    can_search = can_search and any(not tool.defer_loading and not tool.is_hosted for tool in body.tools)
    offered: list[Tool] = []
    deferred: dict[str, Tool] = {}
    for index, tool in enumerate(body.tools):
        is_forced = body.tool_choice.type == "tool" and body.tool_choice.name == tool.name
        if tool.is_hosted and is_forced:
            raise refuse_hosted_tool(tool.type)
        if tool.is_hosted:
            skipped.append(f"tools[{index}]")
        elif tool.defer_loading and can_search and not is_forced:
            deferred[tool.name] = tool.to_tool(f"tools[{index}]")
        else:
            offered.append(tool.to_tool(f"tools[{index}]"))
    return offered, deferred


def _read_constraint(body: MessagesBody, tools: Sequence[Tool]) -> OutputConstraint:
    choice = body.tool_choice
    if choice.type == "tool" and choice.name is None:
        raise missing("tool_choice.name")
    return read_constraint(
        tools,
        tool_choice(_CHOICE_TYPES[choice.type], choice.name),
        parallel=body.parallel_tool_calls and not choice.disable_parallel_tool_use,
        text_format=body.output_config.format or body.output_format or TextFormat(),
        format_path="output_format" if body.output_format else "output_config.format",
    )


def _join_assistant_turns(messages: Sequence[Message]) -> list[Message]:
    """Joins consecutive turns of the assistant, since clients may replay each block of one reply as a turn."""
    joined: list[Message] = []
    for is_assistant, group in groupby(messages, lambda message: message.role == "assistant"):
        turns = list(group)
        joined += [join_messages(turns, "\n")] if is_assistant else turns
    return joined
