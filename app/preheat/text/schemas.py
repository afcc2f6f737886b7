"""Decides how much of a request's JSON schemas a grammar can enforce, and refuses a promise that it cannot keep."""

import re

from llguidance import LLMatcher, LLParserLimits

from preheat.chat import OutputConstraint, Schema, Tool
from preheat.errors import InvalidRequest
from preheat.text.grammar_builder import json_expression
from preheat.text.schema_limits import exceeded_limit

ANY_OBJECT: Schema = {"type": "object"}
PARSER_LIMITS = LLParserLimits(verbose_errors=False)

_COMBINING_KEYWORDS = {"allOf", "anyOf", "oneOf", "$ref"}
_MAX_ERROR_CHARACTERS = 300


def arguments_schema(tool: Tool) -> Schema:
    """Returns the schema of a tool's arguments. It forbids arguments that it does not list, unless the tool says so."""
    parameters = {"properties": {}} if tool.parameters is None else tool.parameters
    lists_every_argument = "properties" in parameters and _COMBINING_KEYWORDS.isdisjoint(parameters)
    if lists_every_argument:
        return {"type": "object", "additionalProperties": False, **parameters}
    return {"type": "object", **parameters}


def fit_schemas(output: OutputConstraint) -> tuple[OutputConstraint, list[str]]:
    """Returns the constraint as a grammar can enforce it, and the place in the request of each keyword that it lost.

    It refuses a request if a schema that is promised to hold, a strict tool's or the answer's, cannot be enforced.
    """
    promised = [(arguments_schema(tool), tool.source.json_path) for tool in output.tools if tool.strict]
    if output.schema is not None:
        promised.append((output.schema, output.schema_path))
    for schema, json_path in promised:
        if problem := _schema_problem(schema):
            message = f"The schema in {json_path} is not usable: {problem}."
            raise InvalidRequest(message, code="invalid_schema", param=json_path)
    return output, []


def is_usable(schema: Schema) -> bool:
    """Returns whether the schema is within our limits, and llguidance can compile it."""
    return not _schema_problem(schema)


def _schema_problem(schema: Schema) -> str:
    """Returns why the schema cannot be enforced, or an empty string if it can."""
    if problem := exceeded_limit(schema):
        return problem
    return summarize_error(LLMatcher.validate_grammar(f"start: {json_expression(schema)}", limits=PARSER_LIMITS))


def summarize_error(error: str) -> str:
    """Shortens an error of llguidance to one line for the client."""
    # A pattern's error takes several lines, of which the last gives the cause.
    error = re.sub(r"(?s)regex parse error:\n.*?\nerror: ", "in a pattern, ", error)
    first_line = error.partition("\n")[0]
    cause = first_line.removeprefix("at 1(8): ").removeprefix("failed to compile JSON schema: ")
    return cause[:_MAX_ERROR_CHARACTERS]
