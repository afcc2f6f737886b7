"""This module derives a call format from a chat template, by cutting what it makes of the probes at the known values.

A probe's call has two arguments, so its text shows what comes before, between and after them:

    <invoke name="{name}"><parameter name="{key}">  A  </parameter><parameter name="{key}">  B  </parameter></invoke>
"""

import re
from dataclasses import replace

from preheat.text.formats.base import ArgumentSyntax
from preheat.text.formats.calls import CallFormat
from preheat.text.formats.framing import Framing
from preheat.text.formats.json_arguments import JsonArguments
from preheat.text.formats.literal_arguments import LiteralArguments
from preheat.text.formats.probes import ANSWER, CALL_IDS, KEYS, TOOL_NAMES, VALUES, Prober
from preheat.text.formats.spelling import ID, INDEX, KEY, MARKER, NAME, SLOT, atoms, common_start, pieces
from preheat.text.formats.tagged_arguments import CDATA_OPENER, TaggedArguments

_PYTHON_TAG = "<|python_tag|>"  # Llama 3 may write this before a call, though its templates do not
_TOLERATED_HEADS = {"[TOOL_CALLS]": ("[TOOL_CALLS]{name}[ARGS]", "[TOOL_CALLS]{name}[CALL_ID]{id}[ARGS]")}
"""Mistral's models write either of their maker's syntaxes, whichever the template has."""

_CALL_NUMBER = re.compile(r'(?<=[":])[012](?!\w)')
_WORDS_OF_DIRECTION = re.compile(r"(?i)begin|start|end|prefix|suffix|[\W_]")
_SAMPLES = {"number": 7.5, "integer": 7, "boolean": True, "null": None, "array": [7], "object": {"probe_inner": 7}}


def reply_of(turn: str, prober: Prober) -> str:
    """Returns a probe's turn without what the template writes to end the question and to open any reply."""
    opening = common_start(_with_slots(turn), prober.answer().partition(ANSWER)[0])
    is_space_prompted = prober.generation_prompt().startswith(opening)  # otherwise the model writes it
    return turn.removeprefix(opening if is_space_prompted else opening.rstrip())


def derive_call_format(prober: Prober, framing: Framing) -> CallFormat | None:
    """Returns the format in which the template writes calls, or None if it is of no kind that we know."""
    texts = re.split("|".join(VALUES), _with_slots(reply_of(prober.all_calls(), prober)))
    if len(texts) not in (3, 5) or KEY not in texts[0]:
        return None
    before, between, last = texts[0], texts[1], texts[-1]
    found = _as_json(before) or _as_literals(prober, before, between) or _as_tags(prober, before, between, last)
    if found is None:
        return None
    arguments, arguments_start, arguments_end = found
    lead = _without_framing(before.removesuffix(arguments_start), framing)
    if NAME not in lead:
        return None

    # The head starts at the first slot, or at the brace of an object that holds the whole call.
    head_start = lead.index("{")
    opener, head = lead[:head_start], lead[head_start:]
    if "{" in SLOT.sub("", head):
        arguments_end += r"(?:\{id\}|[^}])*\}"
    separator = None
    if len(texts) == 5:
        separator = re.sub(f"^{arguments_end}", "", texts[2]).removesuffix(head + arguments_start)
    answer_end = prober.answer().partition(ANSWER)[2]
    closer, ending = _closer(re.sub(f"^{arguments_end}", "", last), lead, separator or "", answer_end)
    calls = CallFormat(opener, head, arguments, separator, closer, ending, habits=framing.call_habits)
    if calls.trigger in atoms(answer_end)[:1]:
        return None  # the model would stop at the first token of its call
    if not calls.trigger:
        return replace(calls, opener=opener if framing.message_opener else _PYTHON_TAG, is_opener_optional=True)
    is_opened_by_prompt = prober.generation_prompt().endswith(opener)
    return replace(calls, is_opener_optional=is_opened_by_prompt, tolerated=_TOLERATED_HEADS.get(calls.trigger, ()))


def _with_slots(text: str) -> str:
    for slot, values in ((NAME, TOOL_NAMES), (ID, CALL_IDS), (KEY, KEYS)):
        text = re.sub("|".join(values), slot, text)
    return _CALL_NUMBER.sub(INDEX, text)


def _without_framing(lead: str, framing: Framing) -> str:
    """Removes the empty reasoning and the empty answer that some templates write before the calls."""
    if not framing.spellings:
        return lead
    any_marker = "|".join(re.escape(spelling.strip()) for spelling in framing.spellings)
    # The start of a marker may have gone with the opening of the reply, so this looks for the last one.
    markers = list(re.finditer(any_marker, lead.partition("{")[0]))
    return lead[markers[-1].end() :] if markers else lead


_Found = tuple[ArgumentSyntax, str, str] | None
"""This is a syntax, its text before the first value, and a pattern for its text after the last."""


def _as_json(before: str) -> _Found:
    start = re.search(r'\{\s*"\{key\}"\s*:(\s*)"$', before)
    return start and (JsonArguments(is_compact=not start[1]), start[0], r'"\s*\}')


def _as_literals(prober: Prober, before: str, between: str) -> _Found:
    start = re.search(r"([({])\{key\}(\s*[=:]\s*)(\S+)$", before)
    if not start:
        return None
    bracket, assignment, quote = start.groups()
    brackets = "()" if bracket == "(" else "{}"
    comma = between.removeprefix(quote).partition(KEY)[0]
    backwards = prober.calls(dict(zip(reversed(KEYS), VALUES, strict=True)))
    sorts_keys = backwards.find(KEYS[0]) < backwards.find(KEYS[1])
    syntax = LiteralArguments(brackets, assignment, comma, quote, *_booleans(prober), sorts_keys)
    return syntax, start[0], re.escape(quote + brackets[1])


def _as_tags(prober: Prober, before: str, between: str, last: str) -> _Found:
    closer = common_start(between, last).rstrip()
    opener = between.removeprefix(closer)
    if not closer or KEY not in opener or not before.endswith(opener):
        return None
    up_to_key, _, after_key = opener.partition(KEY)
    openers = {"string": opener}
    for type_name, sample in _SAMPLES.items():
        # Where tags name a value's type, they differ from a string's in the word between two quotation marks.
        written = prober.calls({KEYS[0]: sample}).partition(KEYS[0])[2]
        typed = re.match(re.sub(r'(?<==")\w+(?=")', r"\\w+", re.escape(after_key)), written)
        openers[type_name] = up_to_key + KEY + (typed[0] if typed else after_key)
    inner_opener = opener.strip().replace(KEY, "probe_inner")
    syntax = TaggedArguments(
        tuple(openers.items()),
        closer,
        *_booleans(prober),
        has_cdata=CDATA_OPENER in prober.calls({KEYS[0]: "<\n"}),
        blank="\n" * ("\n\n" in prober.calls({}).partition(TOOL_NAMES[0])[2].partition("<")[0]),
        is_nested=inner_opener in prober.calls({KEYS[0]: _SAMPLES["object"]}),
    )
    return syntax, opener, re.escape(closer)


def _booleans(prober: Prober) -> tuple[str, str]:
    return ("True", "False") if "True" in prober.calls({KEYS[0]: True}) else ("true", "false")


def _closer(after_calls: str, lead: str, separator: str, answer_end: str) -> tuple[str, str]:
    """Splits what follows the last call where the turn ends. Returns the closer, and the marker that ends the turn.

    A marker is part of the closer if it stands between calls too, or if it closes one that came before the first.
    """
    opened = {_WORDS_OF_DIRECTION.sub("", atom): atom for atom in atoms(lead) if MARKER.fullmatch(atom)}
    closer = ""
    for piece in pieces(after_calls):
        if MARKER.fullmatch(piece):
            closes_another = opened.get(_WORDS_OF_DIRECTION.sub("", piece), piece) != piece
            is_end = not (closes_another or piece in atoms(separator))
        else:
            is_end = piece in atoms(answer_end)[:1]
        if is_end:
            return closer, piece
        closer += piece
    # Nothing ended the turn, so what follows the last marker belongs to the result.
    markers = list(MARKER.finditer(closer))
    return closer[: markers[-1].end()] if markers else closer, ""
