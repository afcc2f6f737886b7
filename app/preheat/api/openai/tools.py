"""Tools, the choice among them, and the format of a reply, in either API's spelling."""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from preheat.api.openai.fields import FAIL_FAST, Breakable, Object, Wire, invalid, missing
from preheat.chat import OutputConstraint, Schema, Tool
from preheat.text.grammar import ANY_OBJECT

Name = Annotated[str, Field(pattern=r'^[^\s"\\\[\x00-\x1f]{1,256}$')]


class Function(Wire):
    name: Name
    description: str | None = None
    parameters: Object | None = None
    strict: bool = False


class _Named(Wire):
    name: str | None = None


class _Reference(_Named):
    function: _Named | None = None

    @property
    def tool(self) -> str | None:
        return self.function.name if self.function else self.name


class _Allowed(Wire):
    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[_Reference], FAIL_FAST] = []


class _Choice(_Reference, _Allowed):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"] = "function"
    allowed_tools: _Allowed | None = None


ToolChoice = Annotated[
    _Choice,
    BeforeValidator(
        lambda value: {"type": value} if isinstance(value, str) else value,
        json_schema_input_type=Literal["none", "auto", "required"] | _Choice,
    ),
]
AUTO = _Choice(type="auto")


class _JsonSchema(Wire):
    name: str = "response"
    description: str | None = None
    schema_: Object | None = Field(default=None, alias="schema")
    strict: bool | None = None


class TextFormat(_JsonSchema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    json_schema: _JsonSchema | None = None

    def read_schema(self, place: str) -> Schema | None:
        if self.type != "json_schema":
            return ANY_OBJECT if self.type == "json_object" else None
        schema = (self.json_schema or self).schema_
        if schema is None and self.json_schema is None:
            raise missing(f"{place}.{'json_schema' if place == 'response_format' else 'schema'}")
        return ANY_OBJECT if schema is None else schema


class ChatTool(Breakable):
    type: Literal["function"] = "function"
    function: Function

    def tool(self, place: str, ttl: float) -> Tool:
        function = self.function
        return Tool(function.name, function.description, function.parameters, function.strict, self.source(place, ttl))


class _Grammar(Wire):
    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class ResponsesTool(Function, Breakable):
    type: Literal["function", "custom"] = "function"
    name: Name = ""
    format: _Grammar = _Grammar()

    def tool(self, place: str, ttl: float) -> Tool:
        """To the model, a custom tool is a function of one string."""
        if not self.name:
            raise missing(f"{place}.name")
        if self.type == "function":
            return Tool(self.name, self.description, self.parameters, self.strict, self.source(place, ttl))
        text: dict[str, Any] = {"type": "string"}
        if self.format.type == "grammar" and self.format.syntax == "regex":
            text["pattern"] = f"^(?:{self.format.definition.removeprefix('^').removesuffix('$')})$"
        elif self.format.type == "grammar":
            text["description"] = f"It must follow this Lark grammar:\n{self.format.definition}"
        parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
        return Tool(self.name, self.description, parameters, True, self.source(place, ttl))


def read_format(
    tools: Sequence[Tool], choice: _Choice, *, parallel: bool, text: TextFormat, place: str
) -> OutputConstraint:
    """`place` is that of `text`."""
    for name, count in Counter(tool.name for tool in tools).most_common(1):
        if count > 1:
            raise invalid("tools", f"{count} of them are named {name!r}")
    allowed = choice.allowed_tools or choice
    is_named = choice.type in ("function", "custom")
    names = [choice.tool] if is_named else [reference.tool for reference in allowed.tools]
    if unknown := set(names) - {tool.name for tool in tools}:
        raise invalid("tool_choice", f"tools has none named {str(unknown.pop())[:200]!r}")
    if choice.type not in ("auto", "required"):
        tools = [tool for tool in tools if tool.name in names]
    must_call = is_named or choice.type == "required" or allowed.mode == "required"
    if must_call and not tools:
        raise invalid("tool_choice", "it requires a call, and there are no tools")
    return OutputConstraint(tuple(tools), must_call, parallel and not is_named, text.read_schema(place), place)
