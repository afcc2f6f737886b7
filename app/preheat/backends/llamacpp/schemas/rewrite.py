"""Makes the schemas that llama-server is sent, for a reply that must be JSON and for tools that the model may call.

llama-server drops a keyword, or a whole grammar, that it cannot compile, and says nothing. So it is sent only what it
is known to compile. A schema is *promised* if the API guarantees that the reply follows it: a response format's schema
is, and so is a strict tool's. The finished reply is checked against those, for the keywords that were left out.
"""

from collections.abc import Sequence
from typing import Any

from preheat.backends.llamacpp.schemas.subset import SubsetWriter, TooComplex
from preheat.chat import OutputConstraint, Schema, Tool
from preheat.text.schema_limits import exceeded_limit
from preheat.text.schema_walk import json_path_in
from preheat.text.schemas import ANY_OBJECT, arguments_schema, unusable_schema


def forced_reply_schema(constraint: OutputConstraint) -> Schema:
    """Returns the schema of a whole reply that must be JSON, a tool call, or either.

    llama-server cannot force its model to call a tool at once. So a forced call is written as plain JSON, without the
    model's own markers.
    """
    writer = SubsetWriter()
    tool_calls: list[Schema] = []
    for tool in constraint.tools:
        arguments = _write(writer, arguments_schema(tool), tool.source.json_path, is_promised=tool.strict)
        properties = {"name": {"const": tool.name}, "arguments": arguments}
        tool_calls.append({"type": "object", "properties": properties, "required": ["name", "arguments"]})

    alternatives = list(tool_calls)
    if tool_calls and constraint.parallel:
        alternatives.append({"type": "array", "items": {"anyOf": tool_calls}, "minItems": 1})
    if constraint.schema is not None and not constraint.must_call:
        alternatives.append(_write(writer, constraint.schema, constraint.schema_path, is_promised=True))
    return {"anyOf": alternatives, "$defs": writer.take_definitions()}


def tools_for_grammar(tools: Sequence[Tool]) -> list[dict[str, Any]]:
    """Returns the tools as llama-server should constrain and parse their calls. The prompt shows the originals."""
    writer = SubsetWriter()
    bodies = []
    for tool in tools:
        schema = arguments_schema(tool)
        if "properties" in schema:  # some call formats find the arguments only if they are listed at the top
            schema = {keyword: value for keyword, value in schema.items() if keyword not in ("anyOf", "oneOf")}
        usable = ANY_OBJECT if exceeded_limit(schema) else schema
        written = _write(writer, usable, tool.source.json_path, is_promised=tool.strict)
        function = {"name": tool.name, "description": "", "parameters": {**written, "$defs": writer.take_definitions()}}
        bodies.append({"type": "function", "function": function})
    return bodies


def lost_places(constraint: OutputConstraint) -> list[str]:
    """Returns the place in the request of each keyword that was to be enforced, and that llama-server is not sent."""
    original = constraint.original or constraint
    schemas = [
        (arguments_schema(tool), arguments_schema(given), f"{tool.source.json_path}.parameters")
        for tool, given in zip(constraint.tools, original.tools, strict=True)
        if tool.strict or constraint.is_forced
    ]
    if constraint.schema is not None and original.schema is not None:
        schemas.append((constraint.schema, original.schema, f"{constraint.schema_path}.schema"))
    writer = SubsetWriter()
    places: list[str] = []
    for fitted, given_schema, json_path in schemas:
        try:
            _, lost = writer.write(fitted)
        except TooComplex:
            lost = [()]
        places += (json_path + json_path_in(given_schema, steps) for steps in dict.fromkeys(lost))
    return places


def _write(writer: SubsetWriter, schema: Schema, json_path: str, *, is_promised: bool) -> Schema:
    try:
        written, _ = writer.write(schema)
    except TooComplex:
        if is_promised:
            raise unusable_schema(
                json_path, "it is too large for llama-server, with its references and choices multiplied out"
            ) from None
        return ANY_OBJECT
    return written
