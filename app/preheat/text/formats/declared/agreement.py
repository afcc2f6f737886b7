"""This module decides whether a checkpoint's `response_template` says anything that its chat template does not.

If both describe the same format, the derived reader is used. It streams arguments and reasoning, which a template's
patterns cannot, since they decide only once a region is whole.
"""

from dataclasses import replace

from preheat.text.detection import PROBE_TOOLS, Detection, Summary, summarize
from preheat.text.formats.calls import CallFormat
from preheat.text.formats.declared.parser import DeclaredParser
from preheat.text.formats.declared.template import ResponseTemplate
from preheat.text.formats.probes import ANSWER, THOUGHT
from preheat.text.formats.spelling import NAME
from preheat.text.parser import ReplyParser
from preheat.text.tool_format import ToolFormat

_UNSPOKEN_CALLS = CallFormat("<no_such_marker>", NAME)
"""With this format, the parser of the declared text finds no calls, so that any come from the template itself."""


def with_declared_template(detection: Detection, template: ResponseTemplate) -> ToolFormat:
    """Returns the model's format, given what was derived from its chat template and what it declares."""
    derived = detection.tool_format
    has_same_calls = not template.has("calls") or (derived.is_native and _reads_calls_alike(detection, template))
    if has_same_calls and _reads_answers_alike(detection, template) and not template.has_several_openers:
        return derived
    # The template's patterns may read calls that the chat template writes in a way that we cannot derive.
    reads_own_calls = template.has("calls") and detection.lists_tools and detection.writes_calls
    return replace(
        derived, is_native=derived.is_native or reads_own_calls, declared=template, has_call_grammar=has_same_calls
    )


def _reads_answers_alike(detection: Detection, template: ResponseTemplate) -> bool:
    framing = detection.tool_format.framing
    if template.has("reasoning") and framing.reasoning is None:
        return False
    reply = _thought(detection, template) + "".join(framing.answer_openers[:1]) + ANSWER
    derived, declared = _readings(detection, template, reply)
    return derived == declared


def _reads_calls_alike(detection: Detection, template: ResponseTemplate) -> bool:
    calls = detection.tool_format.calls
    reply = _thought(detection, template) + calls.cut_from(detection.prober.calls())
    (*_, derived), (*_, declared) = _readings(detection, template, reply, calls.ending)
    return derived == declared


def _thought(detection: Detection, template: ResponseTemplate) -> str:
    """Returns reasoning in the derived framing, if the prompt calls for that or the template has a field for it."""
    framing = detection.tool_format.framing
    prompt = detection.prober.generation_prompt()
    is_opened = framing.is_reasoning_opened_by(prompt)
    if framing.reasoning is None or not (is_opened or template.has("reasoning")):
        return ""
    opener, closer = framing.reasoning
    if prompt.rstrip().endswith(closer):  # the template has turned the reasoning off
        return ""
    return f"{'' if is_opened else opener}{THOUGHT}{closer}{framing.message_opener}"


def _readings(
    detection: Detection, template: ResponseTemplate, reply: str, end_marker: str = ""
) -> tuple[Summary, Summary]:
    """Returns what the derived format makes of a reply, and what the template does."""
    prompt = detection.prober.generation_prompt()
    starts_in_reasoning = detection.tool_format.framing.is_reasoning_opened_by(prompt)
    derived = ReplyParser(detection.tool_format, 0, PROBE_TOOLS, starts_in_reasoning=starts_in_reasoning)
    declared = DeclaredParser(template, prompt, ReplyParser(ToolFormat(_UNSPOKEN_CALLS), 0, PROBE_TOOLS))
    declared_deltas = declared.push(reply) + declared.push(end_marker, is_last=True)
    return summarize(derived.push(reply, is_last=True)), summarize(declared_deltas)
