"""Finds the field and the character at which a prompt first differs from a cached one. All of it blocks on the codec.

This runs for a warm request too, whenever its last turn differs from what was cached. So it decodes only one side of
the difference, and finds a place near the prompt's end with no second rendering.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import islice, takewhile
from typing import get_args

from preheat.cache import LookupResult
from preheat.chat import Conversation, Role, Source
from preheat.events import Divergence, Finding
from preheat.frontend.engine_request import EngineRequest
from preheat.frontend.input_processor import InputProcessor
from preheat.frontend.prompt_codec import PromptCodec
from preheat.text.edits import is_edit
from preheat.text.findings import find_changing_line, find_reordered_tools
from preheat.text.line_patterns import line_around
from preheat.text.message_order import PROBE_TOOL
from preheat.text.messages import count_leading_instructions
from preheat.text.overlap import common_prefix_length
from preheat.text.source_map import PromptSpan
from preheat.utils.tokens import TOKEN_BYTES, pack_tokens

_MAX_PREAMBLE_TOKENS = 256  # a template is taken to write no more than this before any of the request's text
_MAX_PREAMBLE_CHARACTERS = 4 * _MAX_PREAMBLE_TOKENS
_CONTEXT_TOKENS = 64  # this many tokens before the difference are decoded, to be quoted
_ANCHOR_CHARACTERS = 12  # the text on each side of the difference, by which it is found in the rendered prompt
_SAMPLE_OFFSET_TOKENS = 16  # the sample that tells an edited prompt from a new one starts this far past the difference
_SAMPLE_TOKENS = 32
_NEXT_TOOL_CHARACTERS = 2  # a template may write little more than this of a tool before the tool's own text
_MAX_SEARCHED_PARTS = 32
_MAX_TRIES_FOR_A_PART = 8
_ROLE_NAMES = (*get_args(Role), "model")


@dataclass(frozen=True)
class _Difference:
    """Holds the decoded text of two prompts around their first difference, which is at `index` in both."""

    sent: str
    cached: str
    index: int
    is_from_start: bool
    """Says whether `sent` starts where the prompt does. Otherwise it ends where the prompt does."""

    @classmethod
    def decode(cls, codec: PromptCodec, tokens: Sequence[int], lookup: LookupResult) -> "_Difference":
        known = lookup.known_tokens
        is_from_start = 3 * known < len(tokens) or known <= _CONTEXT_TOKENS
        start = 0 if is_from_start else known - _CONTEXT_TOKENS
        sent = codec.decode(tokens[: known + LookupResult.OTHER_TOKENS] if is_from_start else tokens[start:])
        cached = codec.decode([*tokens[start:known], *lookup.other_continuation])
        return cls(sent, cached, common_prefix_length(sent, cached), is_from_start)

    @property
    def cached_rest(self) -> str:
        return self.cached[self.index :]

    def offset_in(self, text: str) -> int:
        """Returns where the difference is in the text that was tokenized. Decoding may add or drop a little of it."""
        estimate = self.index if self.is_from_start else len(text) - len(self.sent) + self.index
        estimate = min(max(estimate, 0), len(text))
        for lead in (min(self.index, _ANCHOR_CHARACTERS), 0):
            anchor = self.sent[self.index - lead : self.index + _ANCHOR_CHARACTERS]
            expected = max(estimate - lead, 0)
            if text.startswith(anchor, expected):
                return expected + lead
            found = {text.find(anchor, expected), text.rfind(anchor, 0, expected + len(anchor))} - {-1}
            if found:
                return min(found, key=lambda position: abs(position - expected)) + lead
        return estimate

    def at(self, place: str, character: int | None = None, finding: Finding | None = None) -> Divergence:
        return Divergence.between(place, character, self.sent, self.cached, self.index, finding)


def locate(processor: InputProcessor, engine_request: EngineRequest, lookup: LookupResult) -> Divergence | None:
    """Returns where a prompt leaves the cached one that `lookup` found, or None if the two are unrelated."""
    codec = processor.codec
    difference = _Difference.decode(codec, engine_request.tokens, lookup)
    if not difference.cached_rest:  # the same text: a model does not always cut its reply as the tokenizer does
        return None
    agrees_later = _agrees_after_difference(engine_request, lookup)
    is_related = agrees_later or lookup.known_tokens >= _MAX_PREAMBLE_TOKENS
    conversation = engine_request.conversation
    if engine_request.request.suffix and codec.infill_format:
        is_in_suffix = codec.infill_format.ends_in_suffix(engine_request.tokens[: lookup.known_tokens])
        return difference.at("suffix" if is_in_suffix else "prompt") if is_related else None
    if conversation is None:
        return _locate_in_raw_prompt(engine_request, difference, is_related=is_related)

    text = codec.spelled(engine_request.rendered)
    offset = difference.offset_in(text.partition(codec.media_marker)[0] if conversation.has_media else text)
    # Some templates write a message straight after the tools, where a search from the end would see no tool.
    may_be_a_tool = bool(conversation.tools) and difference.cached_rest.startswith("{")
    is_searchable = lookup.known_tokens >= _MAX_PREAMBLE_TOKENS and not may_be_a_tool
    spans = _last_spans(conversation, text, offset) if is_searchable else None
    spans = spans or processor.spans(conversation, text)
    if not spans:
        return difference.at(engine_request.request.prompt_field) if is_related else None

    # What the template writes between two spans counts for the later one, and what it writes after all for the last.
    index = next((index for index, span in enumerate(spans) if _reaches(span, offset)), len(spans) - 1)
    span = spans[index]
    if offset < span.start and _has_written_date(codec, text, offset):
        return difference.at("chat_template", finding=Finding("template_date"))
    if _has_lost_a_tool(processor, conversation, spans[max(index - 1, 0) : index + 2], span, offset, difference):
        return difference.at("tools")

    finding = _examine(conversation, text, offset, span, difference)
    is_edited = agrees_later or is_edit(
        text[span.start : span.end], max(offset - span.start, 0), difference.cached_rest
    )
    is_related = is_related or index > 0 or offset >= span.end or (finding is not None and _is_tool(span))
    if not (is_related or is_edited):
        return None
    character = span.character(offset)
    divergence = difference.at(
        span.source.json_path, None if character is None else span.source.offset + character, finding
    )
    return replace(divergence, is_new_question=not is_edited and _is_unanswered(conversation, span))


def _locate_in_raw_prompt(
    engine_request: EngineRequest, difference: _Difference, *, is_related: bool
) -> Divergence | None:
    """Token ids have no characters to count, so a character is named only in a request's one prompt of text."""
    request = engine_request.request
    if not (is_related or is_edit(difference.sent, difference.index, difference.cached_rest)):
        return None
    prompt = request.prompts[0]
    is_one_text = len(request.prompts) == 1 and isinstance(prompt, str)
    return difference.at(request.prompt_field, difference.offset_in(str(prompt)) if is_one_text else None)


def _agrees_after_difference(engine_request: EngineRequest, lookup: LookupResult) -> bool:
    """Says whether much follows the difference, and a sample of that also occurs in the cached prompt."""
    if len(engine_request.tokens) - lookup.known_tokens < LookupResult.OTHER_TOKENS:
        return False
    start = lookup.known_tokens + _SAMPLE_OFFSET_TOKENS
    sample = pack_tokens(engine_request.tokens[start : start + _SAMPLE_TOKENS])
    return len(sample) == _SAMPLE_TOKENS * TOKEN_BYTES and sample in pack_tokens(lookup.other_continuation)


def _last_spans(conversation: Conversation, text: str, offset: int) -> list[PromptSpan] | None:
    """Returns the spans from the one before `offset` on, by searching for the last parts' texts from the prompt's end.

    It returns None if that cannot tell the place: the template has changed a text, or has put tools there.
    """
    spans: list[PromptSpan] = []
    later_start = len(text)
    for part_text, source, skipped in islice(_parts_from_last(conversation), _MAX_SEARCHED_PARTS):
        start = _find_last_whole(text, part_text, later_start)
        if start < 0 or part_text in _ROLE_NAMES:  # the template writes those words too
            return None
        end = later_start - 1 if skipped is None else start + len(part_text)  # a call runs on past its name
        spans.insert(0, PromptSpan(start, end, source, skipped))
        if start <= offset:
            may_be_in_tools = offset > end and any(
                tool.name in text[end:later_start] for tool in conversation.tools[:1]
            )
            return None if may_be_in_tools else spans
        later_start = start
    return None


def _parts_from_last(conversation: Conversation) -> Iterator[tuple[str, Source, int | None]]:
    """Yields each call's name and each text, the last first, with its source and what `PromptSpan.skipped` holds."""
    for message in reversed(conversation.messages):
        for call in reversed(message.tool_calls):
            yield call.name, call.source, None
        for part in reversed(message.text_parts):
            part_text = message.content[part.start : part.end]
            if stripped := part_text.strip():
                yield stripped, part.source, part_text.index(stripped[0])


def _find_last_whole(text: str, wanted: str, end: int) -> int:
    """Returns where `wanted` last stands before `end` other than inside a longer word, or -1."""
    for _ in range(_MAX_TRIES_FOR_A_PART):
        start = text.rfind(wanted, 0, end)
        if start < 0:
            break
        end = start + len(wanted)
        if not (text[start - 1 : start + 1].isalnum() or text[end - 1 : end + 1].isalnum()):
            return start
        end -= 1
    return -1


def _is_tool(span: PromptSpan) -> bool:
    return span.source.json_path.startswith("tools[")


def _reaches(span: PromptSpan, offset: int) -> bool:
    """A text that ends right at the difference may have been cut short. A tool that ends there is whole."""
    return offset < span.end or (offset == span.end and not _is_tool(span))


def _is_unanswered(conversation: Conversation, span: PromptSpan) -> bool:
    """Says whether a span is in a user's message that no message of the assistant's follows."""
    last_messages = takewhile(lambda message: message.role != "assistant", reversed(conversation.messages))
    parts = (part for message in last_messages if message.role == "user" for part in message.text_parts)
    return any(part.source == span.source for part in parts)


def _has_written_date(codec: PromptCodec, text: str, offset: int) -> bool:
    """Says whether the template reads the clock, and has written this year into the line at `offset`."""
    start, end = line_around(text, offset)
    return codec.reads_clock and str(date.today().year) in text[start:end]


def _has_lost_a_tool(
    processor: InputProcessor,
    conversation: Conversation,
    neighbours: Sequence[PromptSpan],
    span: PromptSpan,
    offset: int,
    difference: _Difference,
) -> bool:
    """Says whether the cached prompt goes on as this one would if it had one more tool. That takes a rendering."""
    if conversation.tools:
        is_near_last_tool = any(each.source == conversation.tools[-1].source for each in neighbours)
        is_possible = is_near_last_tool and (_is_tool(span) or offset <= span.start)
        expected = difference.cached_rest[:_NEXT_TOOL_CHARACTERS]
    else:
        instructions = conversation.messages[: count_leading_instructions(conversation.messages)]
        is_before_turns = offset < sum(len(message.content) for message in instructions) + _MAX_PREAMBLE_CHARACTERS
        is_possible = is_before_turns and (offset < span.start or offset == span.end)
        expected = difference.cached_rest[:_ANCHOR_CHARACTERS]
    if not is_possible:
        return False
    with_one_more = replace(conversation, tools=(*conversation.tools, PROBE_TOOL))
    text = processor.codec.spelled(processor.renderer.render(with_one_more))
    return text.startswith(expected, offset)


def _examine(
    conversation: Conversation, text: str, offset: int, span: PromptSpan, difference: _Difference
) -> Finding | None:
    """Looks for a cause that has a mend, if the difference is in a tool or in the system text."""
    if _is_tool(span):
        names = {tool.name for tool in conversation.tools}
        before = difference.sent[: difference.index]
        return find_reordered_tools(before, difference.cached_rest, names, text[span.start : span.end])
    character = span.character(offset)
    if character is None:
        return None
    instructions = conversation.messages[: count_leading_instructions(conversation.messages)]
    message_start = 0
    for message in instructions:
        for part in message.text_parts:
            if part.source == span.source:
                system_text = "\n".join(instruction.content for instruction in instructions)
                position = message_start + part.start + character
                has_tools = bool(conversation.tools)
                return find_changing_line(system_text, position, difference.cached_rest, has_tools=has_tools)
        message_start += len(message.content) + len("\n")
    return None
