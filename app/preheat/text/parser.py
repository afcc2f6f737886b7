"""Tells a reply's reasoning, text and tool calls apart, as it comes."""

import json
import re
from collections.abc import Collection
from contextlib import suppress

from preheat.events import ArgumentsDelta, Delta, ReasoningDelta, TextDelta, ToolCallStarted
from preheat.text.scanner import Reading, Scanner
from preheat.text.tool_format import ToolFormat
from preheat.utils.safe_json import parse_json

_NAME = re.compile(r'[^\s"\\\[]{0,256}')


class ReplyParser:
    """What looks like a call and is none, such as one of an unknown tool, stays text."""

    def __init__(
        self,
        tool_format: ToolFormat,
        choice: int = 0,
        tools: Collection[str] = (),
        *,
        parallel: bool = True,
        thinking: bool = False,
        bare: bool = False,
        is_json: bool = False,
    ) -> None:
        """`thinking`: the prompt has opened the reasoning. `bare`: calls may come as plain JSON, with no marker.

        `is_json`: its text follows a schema, so a marker inside that is text.
        """
        self.calls = 0
        self.is_in_call = False
        self.is_thinking = thinking
        self._tool_format = tool_format
        self._choice = choice
        self._tools = tools
        self._parallel = parallel
        self._is_json = is_json
        self._bare = bare or tool_format.calls == "llama3"
        self._deltas: list[Delta] = []
        self._scanner = Scanner()
        self._reading = self._reply()

    def push(self, text: str, *, is_last: bool = False) -> list[Delta]:
        self._scanner.text += text
        self._scanner.ended = is_last
        next(self._reading, None)
        deltas, self._deltas = self._deltas, []
        return deltas

    def _reply(self) -> Reading[None]:
        scanner, thinking = self._scanner, self._tool_format.thinking
        if thinking and (self.is_thinking or (yield from scanner.accept(thinking[0]))):
            self.is_thinking = True
            yield from scanner.peek()
            if not (yield from scanner.until(thinking[1], self._reason)):
                return
            self.is_thinking = False
            yield from scanner.peek()
        if not self._tools:
            return (yield from scanner.rest(self._say))
        if self._bare:
            yield from self._calls(is_marked=False)
        while self._is_json and (yield from scanner.accept(self._tool_format.opener)):
            yield from self._calls(is_marked=True)
        if self._is_json:
            return (yield from scanner.rest(self._say))
        while True:
            start = scanner.at
            if not (yield from scanner.until(self._tool_format.opener, self._say)):
                return
            after = scanner.at
            if not (yield from self._calls(is_marked=True)):
                said = len(scanner.text[start : after - len(self._tool_format.opener)].rstrip())
                self._say(scanner.text[start + said : after])

    def _calls(self, *, is_marked: bool) -> Reading[bool]:
        """One call, several, or a list of them. If there is none, it passes nothing."""
        scanner, start = self._scanner, self._scanner.at
        is_list = yield from scanner.accept("[")
        if not (yield from self._call(is_marked)):
            scanner.at = start
            return False
        while True:
            _ = (yield from scanner.accept(",")) or (yield from scanner.accept(";"))
            if not (yield from self._call(is_marked)):
                break
        if is_list:
            yield from scanner.accept("]")
        if self._tool_format.calls == "hermes" and not (yield from scanner.accept("</tool_call>")):
            yield from scanner.peek()
            if scanner.ended and "</tool_call>".startswith(scanner.text[scanner.at :]):  # it was cut short
                scanner.at = len(scanner.text)
        yield from scanner.peek()
        return True

    def _call(self, is_marked: bool) -> Reading[bool]:
        scanner, start = self._scanner, self._scanner.at
        name, depth = (yield from self._json_head()), 1
        if name is None and is_marked and self._tool_format.calls.startswith("mistral"):
            scanner.at = start
            name, depth = (yield from self._marked_head()), 0
        if name is not None and name in self._tools and (yield from scanner.peek()) == "{":
            self._begin(name)
            self.is_in_call = not (yield from scanner.brackets(self._argue))
            if depth:
                yield from scanner.brackets(len, depth)
            return True
        scanner.at = start
        if is_marked and (yield from scanner.peek()) == "{" and (yield from self._whole_call()):
            return True
        scanner.at = start
        return False

    def _json_head(self) -> Reading[str | None]:
        """The usual start, up to the arguments, which can then be passed on as they come."""
        scanner = self._scanner
        if not (yield from scanner.accept("{")):
            return None
        yield from scanner.accept('"type"', ":", '"function"', ",")
        if not (yield from scanner.accept('"name"', ":", '"')):
            return None
        name = yield from scanner.run_of(_NAME)
        for key in ('"arguments"', '"parameters"'):
            if (yield from scanner.accept('"', ",", key, ":")):
                return name
        return None

    def _marked_head(self) -> Reading[str | None]:
        yield from self._scanner.peek()
        name = yield from self._scanner.run_of(_NAME)
        if (yield from self._scanner.accept("[CALL_ID]")):
            yield from self._scanner.run_of(_NAME)
        return name if (yield from self._scanner.accept("[ARGS]")) else None

    def _whole_call(self) -> Reading[bool]:
        """One with its keys in another order, with no arguments, or with them in a string."""
        pieces: list[str] = []
        yield from self._scanner.brackets(pieces.append)
        with suppress(ValueError):
            call = parse_json("".join(pieces))
            arguments = call.get("arguments", call.get("parameters")) or {}
            if isinstance(name := call.get("name"), str) and name in self._tools:
                self._begin(name)
                self._argue(arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
                return True
        return False

    def _begin(self, name: str) -> None:
        self.calls += 1
        if self._parallel or self.calls == 1:
            self._deltas.append(ToolCallStarted(self._choice, self.calls - 1, self._tool_format.new_call_id(), name))

    def _argue(self, text: str) -> None:
        if text and (self._parallel or self.calls == 1):
            self._deltas.append(ArgumentsDelta(self._choice, self.calls - 1, text))

    def _say(self, text: str) -> None:
        if text:
            self._deltas.append(TextDelta(self._choice, text))

    def _reason(self, text: str) -> None:
        if text:
            self._deltas.append(ReasoningDelta(self._choice, text))
