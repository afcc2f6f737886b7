"""Reads the tools of a Responses body. A namespace's tools are offered one by one, and hosted tools are skipped."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import ConfigDict, Field

from preheat.api.openai.fields import FAIL_FAST, MAX_TOOLS, invalid, missing
from preheat.api.openai.tools import CallableTool, HostedType, qualified_name
from preheat.chat import Tool


class ResponsesTool(CallableTool):
    """A tool is a function, a custom tool, a namespace of those, or a hosted tool, which is skipped."""

    model_config = ConfigDict(extra="allow")  # the response repeats a hosted tool as it came

    type: Literal["function", "custom", "namespace", HostedType] = "function"  # type: ignore[assignment]
    tools: Annotated[list[CallableTool], FAIL_FAST, Field(max_length=MAX_TOOLS)] = []


class ClientName(NamedTuple):
    """This is how the client knows a tool, and so how a call of it is written."""

    type: str
    name: str
    namespace: str | None = None

    @property
    def fields(self) -> dict[str, str]:
        return {"name": self.name} | ({"namespace": self.namespace} if self.namespace else {})


@dataclass
class OfferedTools:
    """Holds the tools as the model sees them, and the way back to the client's names."""

    tools: list[Tool] = field(default_factory=list)
    client_names: dict[str, ClientName] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)

    @classmethod
    def read(cls, entries: Sequence[ResponsesTool], ttl: float) -> Self:
        offered = cls()
        for index, entry in enumerate(entries):
            json_path = f"tools[{index}]"
            if entry.type in ("function", "custom"):
                offered._add(entry.to_tool(json_path, ttl), ClientName(entry.type, entry.name))
            elif entry.type == "namespace":
                offered._add_namespace(entry, json_path, ttl)
            else:
                offered.skipped.append(json_path)
        return offered

    def _add_namespace(self, namespace: ResponsesTool, json_path: str, ttl: float) -> None:
        """A template has no place for a namespace's description, so that opens the description of its first tool."""
        if not namespace.name:
            raise missing(f"{json_path}.name")
        for index, member in enumerate(namespace.tools):
            tool = member.to_tool(f"{json_path}.tools[{index}]", ttl)
            tool = replace(tool, name=qualified_name(namespace.name, member.name))
            if index == 0 and namespace.description:
                tool = replace(tool, description=f"{namespace.description}\n\n{tool.description or ''}".rstrip())
            self._add(tool, ClientName(member.type, member.name, namespace.name))

    def _add(self, tool: Tool, client_name: ClientName) -> None:
        if len(self.tools) == MAX_TOOLS:
            raise invalid("tools", f"with those in namespaces, there are over {MAX_TOOLS}")
        self.tools.append(tool)
        self.client_names[tool.name] = client_name
