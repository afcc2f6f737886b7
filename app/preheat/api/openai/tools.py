"""Reads tools, the choice among them, and the format of a reply.

Chat completions nest some of these fields one level deeper than the Responses API does. The models take either form.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from preheat.api.openai.fields import FAIL_FAST, BreakpointHolder, JsonObject, WireModel, invalid, missing
from preheat.chat import OutputConstraint, Schema, Tool
from preheat.text.schemas import ANY_OBJECT

_ToolName = Annotated[str, Field(pattern=r'^[^\s"\\\[\x00-\x1f]{1,256}$')]


class Function(WireModel):
    """The model may call this function. `parameters` is the JSON schema of its arguments."""

    name: _ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False


class _Named(WireModel):
    """This object holds the name of a tool."""

    name: str | None = None


class _Reference(_Named):
    """A reference names a tool, either with `name` or with `function.name`."""

    function: _Named | None = None

    @property
    def tool_name(self) -> str | None:
        return self.function.name if self.function else self.name


class _Allowed(WireModel):
    """The model may call only these tools, and must call one if the mode is `required`."""

    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[_Reference], FAIL_FAST] = []


class _Choice(_Reference, _Allowed):
    """A tool choice allows no tool, any tool, one named tool, or a list of tools."""

    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"] = "function"
    allowed_tools: _Allowed | None = None

    @property
    def names_one_tool(self) -> bool:
        return self.type in ("function", "custom")


ToolChoice = Annotated[
    _Choice,
    BeforeValidator(
        lambda value: {"type": value} if isinstance(value, str) else value,
        json_schema_input_type=Literal["none", "auto", "required"] | _Choice,
    ),
]
AUTO_TOOL_CHOICE = _Choice(type="auto")


class _JsonSchema(WireModel):
    """The reply's text must match this JSON schema."""

    name: str = "response"
    description: str | None = None
    schema_: JsonObject | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextFormat(_JsonSchema):
    """A reply is free text, any JSON object, or JSON that matches the schema given here or in `json_schema`."""

    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    def read_schema(self, json_path: str) -> Schema | None:
        """Returns the schema that the reply must match, or None for free text."""
        if self.type == "text":
            return None
        if self.type == "json_object":
            return ANY_OBJECT
        schema = (self.json_schema or self).schema_
        if schema is None and self.json_schema is None:
            field_name = "json_schema" if json_path == "response_format" else "schema"  # as the client's API has it
            raise missing(f"{json_path}.{field_name}")
        return ANY_OBJECT if schema is None else schema


class ChatTool(BreakpointHolder):
    """A tool of chat completions is always a function."""

    type: Literal["function"] = "function"
    function: Function

    def to_tool(self, json_path: str, ttl: float) -> Tool:
        function = self.function
        source = self.source(json_path, ttl)
        return Tool(function.name, function.description, function.parameters, function.strict, source)


class _Grammar(WireModel):
    """A custom tool's input is free text, or follows a grammar."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class ResponsesTool(Function, BreakpointHolder):
    """A tool of the Responses API is a function, or a custom tool whose input is one string."""

    type: Literal["function", "custom"] = "function"
    name: _ToolName = ""
    format: _Grammar = _Grammar()

    def to_tool(self, json_path: str, ttl: float) -> Tool:
        """Returns the tool as the model sees it. A custom tool becomes a strict function of one string, `input`."""
        if not self.name:
            raise missing(f"{json_path}.name")
        source = self.source(json_path, ttl)
        if self.type == "function":
            return Tool(self.name, self.description, self.parameters, self.strict, source)
        parameters = {"type": "object", "properties": {"input": self._input_schema()}, "required": ["input"]}
        return Tool(self.name, self.description, parameters, strict=True, source=source)

    def _input_schema(self) -> dict[str, Any]:
        """Returns the schema of a custom tool's input. A regex is enforced, but a Lark grammar is only described."""
        grammar = self.format
        if grammar.type == "text":
            return {"type": "string"}
        if grammar.syntax == "regex":
            unanchored = grammar.definition.removeprefix("^").removesuffix("$")
            return {"type": "string", "pattern": f"^(?:{unanchored})$"}
        return {"type": "string", "description": f"It must follow this Lark grammar:\n{grammar.definition}"}


def read_constraint(
    tools: Sequence[Tool], choice: _Choice, *, parallel: bool, text_format: TextFormat, format_path: str
) -> OutputConstraint:
    """Returns what a reply may be: which tools it may or must call, and the schema of its text.

    `format_path` is where `text_format` stands in the body.
    """
    _check_unique_names(tools)
    allowed = choice.allowed_tools or choice
    references = [choice] if choice.names_one_tool else allowed.tools
    chosen_names = {reference.tool_name for reference in references}
    unknown_names = chosen_names - {tool.name for tool in tools}
    if unknown_names:
        raise invalid("tool_choice", f"tools has none named {str(unknown_names.pop())[:200]!r}")
    if choice.type not in ("auto", "required"):
        tools = [tool for tool in tools if tool.name in chosen_names]
    must_call = choice.names_one_tool or choice.type == "required" or allowed.mode == "required"
    if must_call and not tools:
        raise invalid("tool_choice", "it requires a call, and there are no tools")
    return OutputConstraint(
        tuple(tools),
        must_call=must_call,
        parallel=parallel and not choice.names_one_tool,
        schema=text_format.read_schema(format_path),
        schema_path=format_path,
    )


def _check_unique_names(tools: Sequence[Tool]) -> None:
    if not tools:
        return
    [(name, count)] = Counter(tool.name for tool in tools).most_common(1)
    if count > 1:
        raise invalid("tools", f"{count} of them are named {name!r}")
