"""Defines a coding agent's turns: many tools, and hundreds of calls whose results are source code."""

import json
import random
from pathlib import Path
from typing import Any

import preheat
from benchmarks.streaming import Stream
from benchmarks.workloads import Workloads

_CHARACTERS_PER_TOKEN = 4  # roughly, so a prompt's length is not exact
_TOOLS = 24
_SYSTEM_CHARACTERS = 12_000
_DESCRIPTION_CHARACTERS = 700
_RESULT_CHARACTERS = 1400
_LINE_CHARACTERS = 80

Json = dict[str, Any]


class AgentWorkloads(Workloads):
    """Its `turns` are an agent's. Their texts are seeded excerpts of preheat's own source."""

    has_breakpoints = False
    """If true, cache breakpoints follow the system text and the last two results, where Claude Code puts them."""

    async def turns(self, count: int, length: int | None = None) -> list[Stream]:
        excerpts = _Excerpts()
        tools = [excerpts.tool(f"tool{number}") for number in range(_TOOLS)]
        messages: list[Json] = [
            {"role": "system", "content": excerpts.text(_SYSTEM_CHARACTERS)},
            {"role": "user", "content": "Mend the failing test."},
        ]
        while len(json.dumps([tools, messages])) < _CHARACTERS_PER_TOKEN * (length or self._length):
            messages += excerpts.call_and_result(f"call{len(messages):05}")
        streams = []
        for _ in range(count + 1):
            messages += excerpts.call_and_result(f"call{len(messages):05}")
            sent = messages.copy()
            if self.has_breakpoints:
                for index in (0, -3, -1):
                    sent[index] = sent[index] | {"cache_control": {"type": "ephemeral"}}
            streams.append(await self._ask(sent, tools=tools))
        return streams[1:]  # the first fills the cache


class _Excerpts:
    def __init__(self) -> None:
        self._source = "".join(path.read_text() for path in sorted(Path(preheat.__file__).parent.rglob("*.py")))
        self._random = random.Random(0)

    def text(self, characters: int) -> str:
        start = self._random.randrange(len(self._source) - characters)
        return self._source[start : start + characters]

    def tool(self, name: str) -> Json:
        properties = {key: {"type": "string", "description": self.text(_LINE_CHARACTERS)} for key in "abcd"}
        parameters = {"type": "object", "properties": properties}
        function = {"name": name, "description": self.text(_DESCRIPTION_CHARACTERS), "parameters": parameters}
        return {"type": "function", "function": function}

    def call_and_result(self, call_id: str) -> list[Json]:
        function = {"name": "tool0", "arguments": json.dumps({"a": self.text(_LINE_CHARACTERS)})}
        call = {"id": call_id, "type": "function", "function": function}
        return [
            {"role": "assistant", "content": self.text(_LINE_CHARACTERS), "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call_id, "content": self.text(_RESULT_CHARACTERS)},
        ]
