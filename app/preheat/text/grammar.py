"""Constrained decoding keeps a reply to its JSON schema or its tools, by masking the tokens that would break them.

This module states what a reply may be as a grammar, from which llguidance computes the mask at each step.
"""

from dataclasses import replace
from typing import Self

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from preheat.chat import OutputConstraint, Tool
from preheat.errors import InvalidRequest
from preheat.text.formats.base import ToolSignature
from preheat.text.formats.calls import CallFormat
from preheat.text.formats.framing import Framing
from preheat.text.grammar_builder import ANY_TEXT, SHORT_GAP, GrammarBuilder, literal
from preheat.text.schemas import ANY_OBJECT, PARSER_LIMITS, arguments_schema, summarize_error
from preheat.text.tool_format import ToolFormat
from preheat.text.vocabulary import Vocabulary

_TEXT_THAT_OPENS_NO_OBJECT = r"/\s*[^{\s](?s:.*)/"


class Constraint:
    """A constraint follows one reply through its grammar, and says which tokens may come next."""

    def __init__(self, matcher: LLMatcher, vocabulary_size: int) -> None:
        self._matcher = matcher
        self._vocabulary_size = vocabulary_size

    @classmethod
    def compile(cls, vocabulary: Vocabulary, output: OutputConstraint, tool_format: ToolFormat, prompt: str) -> Self:
        """Compiles the grammar of a reply. `prompt` is the end of its prompt, with the special tokens spelled out."""
        if not (tool_format.has_call_grammar or output.is_forced) and any(tool.strict for tool in output.tools):
            raise InvalidRequest(
                "This model's own spelling of a call has no grammar, so a strict tool can be enforced only where "
                "tool_choice forces a call. Force one, or turn strict off.",
                param="tools",
            )
        spellings = "\n".join((*tool_format.call_markers, *tool_format.framing_markers))
        special_tokens = {name: token for name, token in vocabulary.special_tokens.items() if name in spellings}
        grammar = _reply_grammar(GrammarBuilder(special_tokens), output, tool_format, prompt)
        matcher = LLMatcher(vocabulary.llguidance_tokenizer, grammar, log_level=0, limits=PARSER_LIMITS)
        constraint = cls(matcher, len(vocabulary.tokens))
        constraint.allowed()  # a grammar that cannot be enforced fails here, before any prefill
        return constraint

    def copy(self) -> Self:
        """Returns a constraint in the same state, for another choice of the same request."""
        return type(self)(self._matcher.deep_copy(), self._vocabulary_size)

    def allowed(self) -> NDArray[np.bool_]:
        """Returns a mask over the vocabulary, which is true for the tokens that may come next."""
        bitmask = np.frombuffer(self._matcher.compute_bitmask(), np.uint8)
        if self._matcher.is_error():
            raise InvalidRequest(f"The schema cannot be enforced: {summarize_error(self._matcher.get_error())}.")
        return np.unpackbits(bitmask, count=self._vocabulary_size, bitorder="little").view(np.bool_)

    def advance(self, token: int) -> None:
        """Moves past the token that was sampled."""
        self._matcher.consume_token(token)


def needs_constraint(output: OutputConstraint, offered: int) -> bool:
    """Returns whether a reply needs a grammar, given the number of tools that its prompt offers.

    A model that is free to call any of the offered tools, or none, is left alone unless a tool is strict.
    """
    allows_only_some_tools = 0 < len(output.tools) < offered
    return output.is_forced or allows_only_some_tools or any(tool.strict for tool in output.tools)


def _reply_grammar(builder: GrammarBuilder, output: OutputConstraint, tool_format: ToolFormat, prompt: str) -> str:
    """Returns the grammar of a whole reply: free reasoning, if the model reasons, and then the constrained answer.

    A forced call is spelled exactly as the template will write it back, so that the next turn hits it in the cache.
    """
    framing, call_format = tool_format.framing, tool_format.calls
    if output.must_call:
        call_format = replace(call_format, habits=())
    space = ""
    if not framing.message_opener:  # the prompt or the reasoning may already end with the opener's white space
        opener = call_format.opener.lstrip()
        space = "" if prompt[-1:].isspace() else call_format.opener.removesuffix(opener)
        call_format = replace(call_format, opener=opener)
    answer = builder.rule(_answer_expression(builder, output, framing, call_format))
    no_reasoning = literal(space) if output.must_call else f"{literal(space if output.tools else '')}?"

    next_message = builder.spelled(framing.message_opener)
    # Some templates leave it to the model to open even the first message.
    first_message = "" if prompt.endswith(framing.message_opener) else f"({next_message})?"
    if framing.reasoning is None:
        return builder.build(f"{first_message} {no_reasoning} {answer}")
    opener, closer = framing.reasoning
    after_reasoning = next_message if framing.message_opener else f"{SHORT_GAP}?"
    if framing.is_reasoning_opened_by(prompt):
        return builder.build(f"{builder.text_through(closer)} {after_reasoning} {answer}")
    reasoning = f"{builder.spelled(opener)} {builder.text_through(closer)}"
    if framing.closes_unopened_reasoning:
        reasoning += f" | {builder.spelled(closer)}"
    return builder.build(f"{first_message} (({reasoning}) {after_reasoning} | {no_reasoning}) {answer}")


def _answer_expression(
    builder: GrammarBuilder, output: OutputConstraint, framing: Framing, call_format: CallFormat
) -> str:
    """Returns an expression for what follows the reasoning: JSON, tool calls or free text, as the request allows."""
    json_answer = "" if output.schema is None else _framed(builder, framing, builder.json_rule(output.schema))
    if not output.tools:
        return json_answer

    tools = [_signature(tool, must_call=output.must_call) for tool in output.tools]
    calls, after_trigger = call_format.grammar(builder, tools, parallel=output.parallel)
    only_calls = calls
    opener = _answer_opener(builder, framing)
    if framing.turn_closer:  # this family writes an answer before its calls, even an empty one
        only_calls = f"{opener} {builder.spelled(framing.answer_closer)} {calls}"
    if output.must_call:
        return only_calls
    if json_answer:
        return f"{only_calls} | {json_answer}"
    if framing.answer_closer and framing.answer_openers:
        after_text = f"{builder.spelled(framing.message_opener)} {calls} | {builder.spelled(framing.turn_closer)}"
        return f"{only_calls} | {opener} ({ANY_TEXT} | {builder.text_through(framing.answer_closer)} ({after_text})?)"
    if framing.answer_openers:
        text_then_calls = f"{builder.text_through(call_format.trigger)} {after_trigger}"
        return f"{only_calls} | {builder.spelled(framing.answer_openers[0])} ({ANY_TEXT} | {text_then_calls})"
    if call_format.is_opener_optional:  # a reply that starts with a brace is then a call
        return f"{only_calls} | {_TEXT_THAT_OPENS_NO_OBJECT}"
    return f"{ANY_TEXT} | {builder.text_through(call_format.trigger)} {after_trigger}"


def _framed(builder: GrammarBuilder, framing: Framing, answer: str) -> str:
    """Returns an expression for an answer with the markers that the model writes around it."""
    closers = framing.answer_closer + framing.turn_closer
    return f"{_answer_opener(builder, framing)} {answer} ({builder.spelled(closers)})?"


def _answer_opener(builder: GrammarBuilder, framing: Framing) -> str:
    """Returns an expression for what opens an answer. Unless that starts a message, the prompt may have written it."""
    openers = " | ".join(map(builder.spelled, framing.answer_openers or ("",)))
    return f"({openers})" if framing.message_opener else f"({openers})?"


def _signature(tool: Tool, *, must_call: bool) -> ToolSignature:
    """Returns what a call of the tool must fit. A schema fixes the arguments' order, so it applies only if it must."""
    schema = arguments_schema(tool)
    is_enforced = tool.strict or must_call
    return ToolSignature(tool.name, schema if is_enforced else ANY_OBJECT, tool.strict)
