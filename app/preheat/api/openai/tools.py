"""Reads tools, the choice among them, and the format of a reply.

Chat completions nest some of these fields one level deeper than the Responses API does. The models take either form.
"""

from collections import Counter
from collections.abc import Sequence
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, Field

from preheat.api.openai.fields import FAIL_FAST, BreakpointHolder, JsonObject, WireModel, invalid, missing
from preheat.chat import OutputConstraint, Schema, Tool
from preheat.errors import InvalidRequest
from preheat.text.schemas import ANY_OBJECT

ToolName = Annotated[str, Field(pattern=r'^[^\s"\\\[\x00-\x1f]{1,256}$')]
HostedType = Literal[
    "web_search",
    "web_search_2025_08_26",
    "web_search_preview",
    "web_search_preview_2025_03_11",
    "file_search",
    "code_interpreter",
    "image_generation",
    "mcp",
    "tool_search",
    "programmatic_tool_calling",
    "computer",
    "computer_use_preview",
    "local_shell",
    "shell",
    "apply_patch",
    "clock",
    "video_read",
]
"""OpenAI runs these tools itself, or has trained only its own models to call them."""


class Function(WireModel):
    """The model may call this function. `parameters` is the JSON schema of its arguments."""

    name: ToolName
    description: str | None = None
    parameters: JsonObject | None = None
    strict: bool = False


class _Named(WireModel):
    """This object holds the name of a tool."""

    name: str | None = None


class _Reference(_Named):
    """A reference names a tool, with `name`, `function.name` or `custom.name`."""

    type: str = "function"
    namespace: str | None = None
    function: _Named | None = None
    custom: _Named | None = None

    @property
    def tool_name(self) -> str:
        return qualified_name(self.namespace, (self.function or self.custom or self).name or "")


class _Allowed(WireModel):
    """The model may call only these tools, and must call one if the mode is `required`."""

    mode: Literal["auto", "required"] = "auto"
    tools: Annotated[list[_Reference], FAIL_FAST] = []


class _Choice(_Reference, _Allowed):
    """A tool choice allows no tool, any tool, one named tool, or a list of tools."""

    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools", HostedType] = "function"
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


def tool_choice(choice_type: str, name: str | None) -> _Choice:
    """Returns the choice that another API has spelled in its own way."""
    return _Choice.read({"type": choice_type, "name": name})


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


class _GrammarDefinition(WireModel):
    """This is a Lark grammar or a regular expression."""

    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""


class _Grammar(_GrammarDefinition):
    """A custom tool's input is free text, or follows the grammar that is given here or in `grammar`."""

    type: Literal["text", "grammar"] = "text"
    grammar: _GrammarDefinition | None = None

    @property
    def arguments_schema(self) -> dict[str, Any]:
        """Returns the schema of a function of one string. A regex is enforced, but a Lark grammar is only described."""
        grammar = self.grammar or self
        text: dict[str, Any] = {"type": "string"}
        if self.type == "grammar" and grammar.syntax == "regex":
            text["pattern"] = f"^(?:{grammar.definition.removeprefix('^').removesuffix('$')})$"
        elif self.type == "grammar":
            text["description"] = f"It must follow this Lark grammar:\n{grammar.definition}"
        return {"type": "object", "properties": {"input": text}, "required": ["input"]}


class _Custom(WireModel):
    """The model may call this tool with one string. To the model it is a strict function of `input`."""

    name: ToolName
    description: str | None = None
    format: _Grammar = _Grammar()


class ChatTool(BreakpointHolder):
    """A tool of chat completions is a function, or a custom tool whose input is one string."""

    type: Literal["function", "custom"] = "function"
    function: Function | None = None
    custom: _Custom | None = None

    def to_tool(self, json_path: str, ttl: float) -> Tool:
        source = self.source(json_path, ttl)
        if self.type == "function" and (function := self.function):
            return Tool(function.name, function.description, function.parameters, function.strict, source)
        if self.type == "custom" and (custom := self.custom):
            return Tool(custom.name, custom.description, custom.format.arguments_schema, strict=True, source=source)
        raise missing(f"{json_path}.{self.type}")


class CallableTool(Function, BreakpointHolder):
    """A tool of the Responses API is a function, or a custom tool whose input is one string."""

    type: Literal["function", "custom"] = "function"
    name: ToolName = ""
    format: _Grammar = _Grammar()

    def to_tool(self, json_path: str, ttl: float) -> Tool:
        if not self.name:
            raise missing(f"{json_path}.name")
        source = self.source(json_path, ttl)
        if self.type == "function":
            return Tool(self.name, self.description, self.parameters, self.strict, source)
        return Tool(self.name, self.description, self.format.arguments_schema, strict=True, source=source)


def qualified_name(namespace: str | None, name: str) -> str:
    """Returns the one name by which the model knows a tool in a namespace."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def refuse_hosted_tool(tool_type: str) -> InvalidRequest:
    """Returns the error for a request that forces a tool which its API's maker would run."""
    return invalid("tool_choice", f"it forces {tool_type[:40]}, and preheat runs no hosted tool")


def read_constraint(
    tools: Sequence[Tool], choice: _Choice, *, parallel: bool, text_format: TextFormat, format_path: str
) -> OutputConstraint:
    """Returns what a reply may be: which tools it may or must call, and the schema of its text.

    `format_path` is where `text_format` stands in the body.
    """
    _check_unique_names(tools)
    if choice.type in get_args(HostedType):
        raise refuse_hosted_tool(choice.type)
    allowed = choice.allowed_tools or choice
    references = [choice] if choice.names_one_tool else allowed.tools
    chosen_names = {reference.tool_name for reference in references if reference.type in ("function", "custom")}
    unknown_names = chosen_names - {tool.name for tool in tools}
    if unknown_names:
        raise invalid("tool_choice", f"tools has none named {unknown_names.pop()[:200]!r}")
    namespaces = tuple({qualified_name(each.name, "") for each in references if each.type == "namespace" and each.name})
    if choice.type not in ("auto", "required"):
        tools = [tool for tool in tools if tool.name in chosen_names or tool.name.startswith(namespaces)]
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
