"""Makes the schemas that llama-server is sent, for a reply that must be JSON and for tools that the model may call.

llama-server drops a keyword, or a whole grammar, that it cannot compile, and says nothing. So it is sent only what it
is known to compile. A schema is *promised* if the API guarantees that the reply follows it: a response format's schema
is, and so is a strict tool's. The finished reply is checked against those, for the keywords that were left out.
"""

from typing import Any

from preheat.backends.llamacpp.schemas.subset import SubsetWriter, TooComplex
from preheat.chat import OutputConstraint, Schema, Tool
from preheat.errors import InvalidRequest
from preheat.text.schema_limits import exceeded_limit
from preheat.text.schemas import ANY_OBJECT, arguments_schema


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
    return {"anyOf": alternatives, "$defs": writer.definitions}


def tool_for_grammar(tool: Tool) -> dict[str, Any]:
    """Returns the tool as llama-server should constrain and parse its calls. The prompt shows the original."""
    schema = arguments_schema(tool)
    if "properties" in schema:  # some call formats find the arguments only if they are listed at the top
        schema = {keyword: value for keyword, value in schema.items() if keyword not in ("anyOf", "oneOf")}
    writer = SubsetWriter(prefix=tool.name.encode().hex())  # all the tools' definitions go into one grammar
    usable = ANY_OBJECT if exceeded_limit(schema) else schema
    parameters = {**_write(writer, usable, tool.source.json_path, is_promised=tool.strict), "$defs": writer.definitions}
    return {"type": "function", "function": {"name": tool.name, "description": "", "parameters": parameters}}


def unenforceable(json_path: str, reason: str) -> InvalidRequest:
    """Returns the error for a promised schema that llama-server cannot hold the model to."""
    message = f"llama-server cannot enforce the schema in {json_path}: {reason}."
    return InvalidRequest(message, code="invalid_schema", param=json_path)


def _write(writer: SubsetWriter, schema: Schema, json_path: str, *, is_promised: bool) -> Schema:
    try:
        written, _ = writer.write(schema)
    except TooComplex:
        if is_promised:
            raise unenforceable(json_path, "it is too large with its references and choices multiplied out") from None
        return ANY_OBJECT
    return written
