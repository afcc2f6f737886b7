"""This module decides whether a checkpoint's `response_template` says anything that its chat template does not.

If both describe the same format, the derived reader is used. It streams arguments and reasoning, which a template's
patterns cannot, since they decide only once a region is whole.
"""

from dataclasses import replace

from preheat.text.detection import PROBE_TOOLS, Detection, summarize
from preheat.text.formats.declared.parser import DeclaredParser
from preheat.text.formats.declared.template import ResponseTemplate
from preheat.text.formats.derivation import reply_of
from preheat.text.formats.probes import ANSWER, THOUGHT
from preheat.text.parser import ReplyParser
from preheat.text.tool_format import ToolFormat


def with_declared_template(detection: Detection, template: ResponseTemplate) -> ToolFormat:
    """Returns the model's format, given what was derived from its chat template and what it declares."""
    derived = detection.tool_format
    if _is_same_format(detection, template):
        return derived
    # The template's patterns may read calls that the chat template writes in a way that we cannot derive.
    reads_own_calls = template.has("calls") and detection.lists_tools and detection.writes_calls
    is_native = derived.is_native or reads_own_calls
    return replace(derived, is_native=is_native, declared=template, has_call_grammar=is_native == derived.is_native)


def _is_same_format(detection: Detection, template: ResponseTemplate) -> bool:
    """Returns whether the template reads each kind of turn as the derived format does."""
    derived, prober = detection.tool_format, detection.prober
    framing = derived.framing
    opening = prober.generation_prompt()
    opens_reasoning = framing.is_reasoning_opened_by(opening)
    answer_lead = "".join(framing.answer_openers[:1])
    thought = ""
    if framing.reasoning and template.has("reasoning"):
        opener, closer = framing.reasoning
        thought = f"{'' if opens_reasoning else opener}{THOUGHT}{closer}{framing.message_opener}"
    elif template.has("reasoning") or opens_reasoning:
        return False
    replies = [(thought + answer_lead + ANSWER, "")]
    if template.has("calls"):
        if not derived.is_native:
            return False
        call = reply_of(prober.calls(), prober)
        call = call[max(call.find(derived.calls.trigger), 0) :]
        ending = derived.calls.ending
        replies.append((thought + (call.partition(ending)[0] if ending else call), ending))

    for reply, end_marker in replies:
        parser = ReplyParser(derived, 0, PROBE_TOOLS, starts_in_reasoning=opens_reasoning)
        declared = DeclaredParser(template, opening, ReplyParser(ToolFormat(), 0, PROBE_TOOLS))
        declared_deltas = declared.push(reply) + declared.push(end_marker, is_last=True)
        if summarize(declared_deltas) != summarize(parser.push(reply, is_last=True)):
            return False
    return not template.has_several_openers
