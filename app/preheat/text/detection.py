"""This module finds out how a model writes tool calls and reasoning, from what its chat template makes of probes."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace

from preheat.events import ArgumentsDelta, Delta, ReasoningDelta, TextDelta, ToolCallStarted
from preheat.text.formats.calls import HERMES, CallFormat
from preheat.text.formats.derivation import derive_call_format, reply_of
from preheat.text.formats.framing import Framing, find_framing
from preheat.text.formats.history import HistoryShape
from preheat.text.formats.probes import ARGUMENTS, KEYS, PARAMETERS, TOOL_NAMES, VALUES, Prober, Render
from preheat.text.parser import ReplyParser
from preheat.text.tool_format import ToolFormat

Summary = tuple[str, str, list[tuple[str, object]]]
"""This is a parsed probe's reasoning, its text, and the name and the arguments of each call."""

PROBE_TOOLS = dict.fromkeys(TOOL_NAMES, PARAMETERS)

_SAMPLE_WORDS = {TOOL_NAMES[0]: "tool_name", KEYS[0]: "parameter_name", VALUES[0]: "value"}


@dataclass(frozen=True)
class Detection:
    tool_format: ToolFormat
    prober: Prober
    """This renders probes in the shape that the template wants."""
    lists_tools: bool
    writes_calls: bool


def detect(template: str, render: Render, *, engine_reads_calls: bool = False) -> Detection:
    """Works out a model's format, given its chat template's source and a way to run it.

    `engine_reads_calls` says that the engine has a parser of its own, and itself fits messages to the template. A
    template may then write calls in a format that we do not understand.
    """
    plain = Prober(render, HistoryShape(names_results=not engine_reads_calls))
    plain = plain.without_tools_if_refused().with_reasoning_if_needed()
    lists_tools = plain.lists_tools()
    variants = plain.variants_that_write_calls(is_reshaped_by_engine=engine_reads_calls)
    first_variant = next(variants, None)
    prober = first_variant or plain
    if not engine_reads_calls:
        prober = prober.with_reasoning_field()
        prober = prober.with_tool_defaults_if_needed()
    framing = find_framing(template, prober)

    calls = _verified_call_format(prober, framing) if first_variant else None
    while calls is None and (variant := next(variants, None)):
        if calls := _verified_call_format(variant, framing):
            prober = variant.with_reasoning_field().with_tool_defaults_if_needed()
    is_native = bool(first_variant) and lists_tools if engine_reads_calls else calls is not None
    tool_format = ToolFormat(calls if calls and is_native else HERMES, is_native, framing, prober.shape)
    if is_native and not lists_tools:
        tool_format = replace(tool_format, sample_call=_sample_call(prober, tool_format.calls))
    return Detection(tool_format, prober, lists_tools, writes_calls=first_variant is not None)


def summarize(deltas: Iterable[Delta]) -> Summary:
    reasoning = text = ""
    calls: list[tuple[str, list[str]]] = []
    for delta in deltas:
        match delta:
            case ReasoningDelta():
                reasoning += delta.text
            case TextDelta():
                text += delta.text
            case ToolCallStarted():
                calls.append((delta.name, []))
            case ArgumentsDelta():
                calls[-1][1].append(delta.text)
    return reasoning.strip(), text.strip(), [(name, _parsed("".join(pieces))) for name, pieces in calls]


def _verified_call_format(prober: Prober, framing: Framing) -> CallFormat | None:
    """Derives the template's call format, and returns it only if it reads the template's own calls back."""
    calls = derive_call_format(prober, framing)
    if calls is None:
        return None
    reply = reply_of(prober.all_calls(), prober)
    parser = ReplyParser(ToolFormat(calls, framing=framing), 0, PROBE_TOOLS)
    *_, read_calls = summarize(parser.push(reply, is_last=True))
    expected = [(name, ARGUMENTS) for name in TOOL_NAMES]
    return calls if read_calls == expected[: 1 if prober.shape.has_one_call else 2] else None


def _sample_call(prober: Prober, calls: CallFormat) -> str:
    call = calls.cut_from(prober.calls({KEYS[0]: VALUES[0]}))
    for probe_word, word in _SAMPLE_WORDS.items():
        call = call.replace(probe_word, word)
    return call


def _parsed(arguments: str) -> object:
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments
