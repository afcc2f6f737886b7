"""Constrained decoding keeps a reply to its JSON schema or its tools, by masking the tokens that would break them.

This module states what a reply may be as a grammar, from which llguidance computes the mask at each step.
"""

from collections.abc import Mapping
from typing import Self

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from preheat.chat import OutputConstraint, Tool
from preheat.errors import InvalidRequest
from preheat.text.formats import CallFormat, ToolSignature
from preheat.text.grammar_builder import ANY_TEXT, SHORT_GAP, GrammarBuilder
from preheat.text.schemas import ANY_OBJECT, PARSER_LIMITS, arguments_schema, is_usable, summarize_error
from preheat.text.tool_format import ToolFormat
from preheat.text.vocabulary import Vocabulary

_TEXT_THAT_OPENS_NO_OBJECT = r"/\s*[^{\s](?s:.*)/"


class Constraint:
    """A constraint follows one reply through its grammar, and says which tokens may come next."""

    def __init__(self, matcher: LLMatcher, vocabulary_size: int) -> None:
        self._matcher = matcher
        self._vocabulary_size = vocabulary_size

    @classmethod
    def compile(
        cls, vocabulary: Vocabulary, output: OutputConstraint, tool_format: ToolFormat, *, starts_in_reasoning: bool
    ) -> Self:
        """Compiles the grammar of a reply. `starts_in_reasoning` says that the prompt has opened the reasoning."""
        grammar = _reply_grammar(
            vocabulary.special_tokens, output, tool_format, starts_in_reasoning=starts_in_reasoning
        )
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


def _reply_grammar(
    special_tokens: Mapping[str, int], output: OutputConstraint, tool_format: ToolFormat, *, starts_in_reasoning: bool
) -> str:
    """Returns the grammar of a whole reply: free reasoning, if the model reasons, and then the constrained answer."""
    builder = GrammarBuilder(special_tokens)
    answer = builder.rule(_answer_expression(builder, output, tool_format.calls))
    if tool_format.reasoning_markers is None:
        return builder.build(answer)
    opener, closer = tool_format.reasoning_markers
    reasoning = f"{builder.text_through(closer)} {SHORT_GAP}?"
    if starts_in_reasoning:
        return builder.build(f"{reasoning} {answer}")
    return builder.build(f"({builder.marker(opener)} {reasoning})? {answer}")


def _answer_expression(builder: GrammarBuilder, output: OutputConstraint, call_format: CallFormat) -> str:
    """Returns an expression for what follows the reasoning: JSON, tool calls or free text, as the request allows."""
    json_answer = "" if output.schema is None else builder.json_rule(output.schema)
    if not output.tools:
        return json_answer

    tools = [_signature(tool, must_call=output.must_call) for tool in output.tools]
    calls = builder.rule(call_format.grammar(builder, tools, parallel=output.parallel))
    opener = builder.marker(call_format.opener)
    only_calls = f"{opener}? {calls}" if call_format.is_opener_optional else f"{opener} {calls}"
    if output.must_call:
        return only_calls
    if json_answer:
        return f"{only_calls} | {json_answer}"
    if call_format.is_opener_optional:  # a reply that starts with a brace is then a call
        return f"{only_calls} | {_TEXT_THAT_OPENS_NO_OBJECT}"
    return f"{ANY_TEXT} | {builder.text_through(call_format.opener)} {calls}"


def _signature(tool: Tool, *, must_call: bool) -> ToolSignature:
    """Returns what a call of the tool must fit. A schema fixes the arguments' order, so it applies only if it must."""
    schema = arguments_schema(tool)
    is_enforced = tool.strict or (must_call and is_usable(schema))
    return ToolSignature(tool.name, schema if is_enforced else ANY_OBJECT)
