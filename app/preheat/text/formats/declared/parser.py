"""This parser divides a streaming reply into the regions of a `response_template`."""

import json
import logging
from collections.abc import Iterator

from preheat.events import Delta
from preheat.text.formats.declared.contents import parse_calls
from preheat.text.formats.declared.patterns import Match, Pattern, SearchBudget
from preheat.text.formats.declared.template import Region, ResponseTemplate
from preheat.text.parser import ReplyParser, TrimmedText

logger = logging.getLogger(__name__)

_PROMPT_TAIL_CHARACTERS = 4096  # the start anchor is looked for in these
_CONTEXT_CHARACTERS = 64  # these are kept of the passed text, for patterns that look behind
_ALWAYS_SEARCHED_CHARACTERS = 256
_GROWTH_BETWEEN_SEARCHES = 1.25  # a longer undecided text waits until it has grown so much, which keeps time linear


class DeclaredParser:
    """A parser reads one reply. It gives the text to an ordinary parser, which finds any calls that we asked for."""

    def __init__(self, template: ResponseTemplate, prompt: str, text_parser: ReplyParser) -> None:
        """`prompt` is the rendered prompt, which may already have opened a region of the reply."""
        self._template = template
        self._text_parser = text_parser
        self._collector = text_parser.collector
        self._budget = SearchBudget()
        self._has_timed_out = False
        self._outside = next((region for region in template.regions if region.opener is None), None)
        self._filled: set[Region] = set()
        """These regions have had text, so that more of theirs comes after their `join`."""
        self._deltas: list[Delta] = []
        self._end_marker = ""
        self._arrived: list[str] = []
        self._arrived_length = 0
        self._text = ""
        """This is the end of the passed text, and from `_position` on the text that is undecided."""
        self._position = 0
        self._prompt_end = 0
        """The text up to this position came from the prompt, and is not reported."""
        self._enter(self._outside, "", {})
        self._read_prompt(template.spelled(prompt[-_PROMPT_TAIL_CHARACTERS:]))

    @property
    def is_in_reasoning(self) -> bool:
        return self._text_parser.is_in_reasoning or bool(self._region and self._region.purpose == "reasoning")

    @property
    def is_in_call(self) -> bool:
        return self._collector.is_in_call

    def push(self, text: str, *, is_last: bool = False) -> list[Delta]:
        """Takes the next piece of the reply, and returns the deltas that have become certain.

        The last piece is the spelling of the end token, if there is one. Patterns see it, but it is never text.
        """
        self._arrived.append(text)
        self._arrived_length += len(text)
        self._budget.earn(len(text))
        undecided = len(self._text) - self._position
        has_grown = undecided + self._arrived_length >= undecided * _GROWTH_BETWEEN_SEARCHES
        if is_last or has_grown or undecided <= _ALWAYS_SEARCHED_CHARACTERS:
            self._end_marker = text if is_last else ""
            self._advance(is_last=is_last)
        deltas = self._deltas + self._text_parser.push("", is_last=is_last)
        self._deltas = []
        return deltas

    def _read_prompt(self, prompt: str) -> None:
        try:
            anchors = list(self._template.start_anchor.find_all(prompt, self._budget))
        except TimeoutError:
            anchors = []
        self._text = prompt[anchors[-1].end() :] if anchors else ""
        self._prompt_end = len(self._text)
        self._advance(is_last=False)

    def _advance(self, *, is_last: bool) -> None:
        dropped = max(self._position - _CONTEXT_CHARACTERS, 0)
        self._text = "".join([self._text[dropped:], *self._arrived])
        self._position -= dropped
        self._prompt_end -= dropped
        self._arrived.clear()
        self._arrived_length = 0
        try:
            if not self._has_timed_out:
                self._read_regions(is_last=is_last)
        except TimeoutError:
            logger.warning("The patterns of the response_template took too long on a reply. The rest of it is text.")
            self._has_timed_out = True
            self._emit_text("".join(self._written))
        if self._has_timed_out:
            self._emit_text(self._take_reply(len(self._text)))

    def _read_regions(self, *, is_last: bool) -> None:
        entered_here: set[Region | None] = set()  # patterns that match no text must not take turns for ever
        while True:
            found, undecided_start = self._next_delimiter(entered_here, is_last=is_last)
            if found is None:
                break
            match, region = found
            if match.end() > self._position:
                entered_here.clear()
            if match.start() == match.end():
                entered_here.add(region)
            self._add(self._take_reply(match.start()))
            delimiter = self._take_reply(match.end())
            captures = {name: text for name, text in match.groupdict().items() if text is not None}
            is_opener = region is not self._outside
            self._leave("" if is_opener else delimiter, {} if is_opener else captures)
            self._enter(region, delimiter if is_opener else "", captures if is_opener else {})
        self._add(self._take_reply(undecided_start))
        if is_last:
            self._leave("", {})

    def _next_delimiter(
        self, entered_here: set[Region | None], *, is_last: bool
    ) -> tuple[tuple[Match, Region | None] | None, int]:
        """Returns the next certain delimiter with the region that it leads to, and where undecided text starts."""
        undecided_start = len(self._text)
        certain = []
        for pattern, region in self._watched():
            match = pattern.search(self._text, self._position, self._budget, partial=not is_last)
            if match and match.end() == self._position and not match.partial and region in entered_here:
                is_exhausted = self._position == len(self._text)
                start = self._position + 1
                match = None if is_exhausted else pattern.search(self._text, start, self._budget, partial=not is_last)
            if match is None:
                continue
            if not is_last and self._may_change(pattern, match):
                undecided_start = min(undecided_start, match.start())
            else:
                certain.append((match, region))
        first = min(certain, key=lambda found: (found[0].start(), -found[0].end()), default=None)
        if first is None or not (is_last or first[0].start() < undecided_start):
            return None, undecided_start
        return first, undecided_start

    def _may_change(self, pattern: Pattern, match: Match) -> bool:
        """Returns whether more text could change a match. `$` also matches before a line break at the end."""
        if match.partial or pattern.is_literal:
            return match.partial
        return self._text[match.end() : match.end() + 2] in ("", "\n")

    def _watched(self) -> Iterator[tuple[Pattern, Region | None]]:
        """Yields the patterns that may end the current region, each with the region that would follow."""
        if self._region is self._outside:
            yield from ((region.opener, region) for region in self._template.regions if region.opener)
        if self._region and self._region.closer:
            yield self._region.closer, self._outside

    def _take_reply(self, end: int) -> str:
        """Moves to a position, and returns the text passed, less what came from the prompt or the end token."""
        text = self._text[max(self._position, self._prompt_end) : min(end, len(self._text) - len(self._end_marker))]
        self._position = end
        return text

    def _enter(self, region: Region | None, opener: str, captures: dict[str, str]) -> None:
        self._region = region
        self._captures = captures
        self._written = [opener] if region and region.purpose == "calls" else []
        """A region of calls is kept here, with its opener, until it can be parsed."""
        self._has_text = False
        is_reasoning = region is not None and region.purpose == "reasoning"
        self._trimmed = TrimmedText(self._collector.emit_reasoning if is_reasoning else self._emit_text)

    def _add(self, text: str) -> None:
        region = self._region
        if region is None:  # a template with no field for such text declares that it is no part of the message
            return
        if region.purpose == "calls":
            self._written.append(text)
            return
        if not self._has_text and region.spec.content_args.get("strip", True):
            text = text.lstrip()
        if text and not self._has_text:
            text = (region.spec.join or "") * (region in self._filled) + text
            self._has_text = True
            self._filled.add(region)
        self._trimmed.push(text)

    def _leave(self, closer: str, captures: dict[str, str]) -> None:
        region = self._region
        if region and region.purpose != "calls" and not region.spec.content_args.get("strip", True):
            self._trimmed.flush()
        if region is None or region.purpose != "calls":
            return
        opener, *body = self._written
        calls = parse_calls(region, "".join(body), self._captures | captures, self._collector.tools, self._budget)
        for name, arguments in calls:
            self._collector.start_call(name)
            self._collector.emit_arguments(json.dumps(arguments, ensure_ascii=False))
            self._collector.end_call()
        if not calls:
            self._emit_text("".join([opener, *body, closer]))

    def _emit_text(self, text: str) -> None:
        self._deltas += self._text_parser.push(text)
