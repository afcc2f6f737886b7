"""Decides how much of a request's JSON schemas a grammar can enforce, and refuses a promise that it cannot keep."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from llguidance import LLMatcher, LLParserLimits

from preheat.chat import OutputConstraint, Schema, Tool
from preheat.errors import InvalidRequest
from preheat.text.grammar_builder import json_expression
from preheat.text.schema_limits import exceeded_limit
from preheat.text.schema_rewrites import Loss, rewrite_keywords
from preheat.text.schema_walk import Steps, json_path_in, reachable_subschemas, resolve, without_children

ANY_OBJECT: Schema = {"type": "object"}
PARSER_LIMITS = LLParserLimits(verbose_errors=False)
MAX_CPU_SECONDS = 3
"""Fitting one request's schemas may take this long."""

_COMBINING_KEYWORDS = {"allOf", "anyOf", "oneOf", "$ref"}
_MAX_ERROR_CHARACTERS = 300
_MAX_BATCH_CHARACTERS = 200_000
# The compiler may refuse the value of any of these. Of two that it refuses together, the later one is dropped.
_SUSPECTS = (
    *("type", "properties", "required", "additionalProperties", "patternProperties", "minProperties", "maxProperties"),
    *("items", "prefixItems", "additionalItems", "minItems", "maxItems", "anyOf", "oneOf", "allOf", "enum", "const"),
    *("format", "minLength", "maxLength", "pattern"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
)


def arguments_schema(tool: Tool) -> Schema:
    """Returns the schema of a tool's arguments. It forbids arguments that it does not list, unless the tool says so."""
    parameters = {"properties": {}} if tool.parameters is None else tool.parameters
    lists_every_argument = "properties" in parameters and _COMBINING_KEYWORDS.isdisjoint(parameters)
    if lists_every_argument:
        return {"type": "object", "additionalProperties": False, **parameters}
    return {"type": "object", **parameters}


def fit_schemas(output: OutputConstraint) -> tuple[OutputConstraint, list[str]]:
    """Returns the constraint as a grammar can enforce it, and the place in the request of each keyword that it lost.

    It refuses a request if a schema that is promised to hold, a strict tool's or the answer's, can neither be
    enforced nor be checked on the finished reply.
    A tool that is not strict is left alone while the model is free, since its schema is then only a description.
    """
    if not (output.is_forced or any(tool.strict for tool in output.tools)):
        return output, []
    fitter = _Fitter()
    tool_fits = {
        tool.name: fitter.add(arguments_schema(tool), tool.source.json_path, "parameters", is_promised=tool.strict)
        for tool in output.tools
        if tool.strict or output.is_forced
    }
    answer_fit = None
    if output.schema is not None:
        answer_fit = fitter.add(output.schema, output.schema_path, "schema", is_promised=True)
    lost_places = fitter.finish()
    tools = (
        replace(tool, parameters=tool_fits[tool.name].schema) if tool.name in tool_fits else tool
        for tool in output.tools
    )
    fitted = replace(
        output,
        tools=tuple(tools),
        schema=answer_fit.schema if answer_fit else None,
        original=output,
        has_unenforced_promise=fitter.has_unenforced_promise,
    )
    return fitted, lost_places


@dataclass
class _Fit:
    """One of a request's schemas, as far as it has been fitted. The original is in `field`, at `json_path`."""

    schema: dict[str, Any]
    losses: list[Loss]
    original: Schema
    json_path: str
    field: str
    is_promised: bool

    def lost_places(self) -> Iterator[str]:
        """Yields the place of each loss, and raises `InvalidRequest` for one that breaks a promise."""
        is_within_limits = not self.losses or not exceeded_limit(self.original)
        for loss in self.losses:
            place = f"{self.json_path}.{self.field}{json_path_in(self.original, loss.steps)}"
            if self.is_promised and not loss.is_note and not (loss.is_checkable and is_within_limits):
                subject = f"{loss.steps[-1]} at {place[:_MAX_ERROR_CHARACTERS]}" if loss.steps else "it"
                raise unusable_schema(self.json_path, f"{subject} cannot be enforced ({loss.reason})")
            yield place


class _Fitter:
    """Fits the schemas of one request to llguidance, within one budget of time.

    Nothing is remembered between requests, since a quick answer would tell a tenant which schemas another has sent.
    """

    def __init__(self) -> None:
        self._fits: list[_Fit] = []
        self._deadline = time.thread_time() + MAX_CPU_SECONDS

    def add(self, schema: Schema, json_path: str, field: str, *, is_promised: bool) -> _Fit:
        """Rewrites a schema's keywords. The result is final only after `finish`."""
        self._check_deadline(json_path)
        fit = _Fit(*rewrite_keywords(schema), schema, json_path, field, is_promised)
        if problem := exceeded_limit(fit.schema):
            fit.schema, fit.losses = dict(ANY_OBJECT), [Loss((), problem)]
        self._fits.append(fit)
        return fit

    def finish(self) -> list[str]:
        """Drops whatever the compiler still refuses, and returns the place of every loss."""
        expressions = " | ".join(json_expression(fit.schema) for fit in self._fits)
        # Starting the compiler takes longer than a usual tool does, so all are first tried at once.
        if self._fits and (len(expressions) > _MAX_BATCH_CHARACTERS or _compiler_error(expressions)):
            for fit in self._fits:
                self._repair(fit)
        return [place for fit in self._fits for place in fit.lost_places()]

    @property
    def has_unenforced_promise(self) -> bool:
        return any(loss.is_checkable for fit in self._fits if fit.is_promised for loss in fit.losses)

    def _repair(self, fit: _Fit) -> None:
        if not self._problem(fit.schema, fit.json_path):
            return
        for steps, subschema in reachable_subschemas(fit.schema):
            fit.losses += self._drop_faulty_keywords(subschema, steps, fit.schema, fit.json_path)
        if problem := self._problem(fit.schema, fit.json_path):
            fit.schema = dict(ANY_OBJECT)
            fit.losses.append(Loss((), problem))

    def _drop_faulty_keywords(
        self, subschema: dict[str, Any], steps: Steps, root: Schema, json_path: str
    ) -> list[Loss]:
        """Takes out each keyword that the compiler refuses, given those before it. Its errors name no place."""
        losses = []
        if "$ref" in subschema and resolve(str(subschema["$ref"]), root)[1] is None:
            del subschema["$ref"]
            losses.append(Loss((*steps, "$ref"), "it leads nowhere"))
        own_keywords = {
            keyword: without_children(keyword, subschema[keyword]) for keyword in _SUSPECTS if keyword in subschema
        }
        if _is_plainly_typed(own_keywords) or not self._problem(own_keywords, json_path):
            return losses
        accepted: dict[str, Any] = {}
        for keyword, value in own_keywords.items():
            if problem := self._problem(accepted | {keyword: value}, json_path):
                del subschema[keyword]
                losses.append(Loss((*steps, keyword), problem))
            else:
                accepted[keyword] = value
        if "patternProperties" in own_keywords.keys() - accepted.keys():
            subschema.pop("additionalProperties", None)  # it would now apply to the keys that the patterns matched
        return losses

    def _problem(self, schema: Schema, json_path: str) -> str:
        """Returns why the compiler refuses the schema, or an empty string."""
        self._check_deadline(json_path)
        return _compiler_error(json_expression(schema))

    def _check_deadline(self, json_path: str) -> None:
        if time.thread_time() > self._deadline:
            raise unusable_schema(
                json_path, f"the request's schemas take over the limit of {MAX_CPU_SECONDS} s to compile"
            )


def _is_plainly_typed(keywords: Schema) -> bool:
    """Says whether these keywords give at most a simple type. Most subschemas do, and need not be tried."""
    return keywords.keys() <= {"type"} and keywords.get("type", "null") in (
        "string",
        "number",
        "integer",
        "boolean",
        "null",
    )


def unusable_schema(json_path: str, reason: str) -> InvalidRequest:
    """Returns the error for a promised schema that the model cannot be held to."""
    message = f"The schema in {json_path} is not usable: {reason}."
    return InvalidRequest(message, code="invalid_schema", param=json_path)


def _compiler_error(expression: str) -> str:
    return summarize_error(LLMatcher.validate_grammar(f"start: {expression}", limits=PARSER_LIMITS))


def summarize_error(error: str) -> str:
    """Shortens an error of llguidance to one line for the client."""
    # A pattern's error takes several lines, of which the last gives the cause.
    error = re.sub(r"(?s)regex parse error:\n.*?\nerror: ", "in a pattern, ", error)
    first_line = error.partition("\n")[0]
    cause = first_line.removeprefix("at 1(8): ").removeprefix("failed to compile JSON schema: ")
    return cause[:_MAX_ERROR_CHARACTERS]
