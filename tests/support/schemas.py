"""These functions build JSON schemas that strain a grammar compiler, and the request field that carries one."""


def json_schema_format(schema, **options):
    """Returns the `response_format` that asks for an answer that fits the schema."""
    return {"type": "json_schema", "json_schema": {"name": "a", "schema": schema, **options}}


def object_of_references(*names):
    """Returns an object's schema with a property `pNAME` for each name, which refers to the definition `dNAME`."""
    properties = {f"p{name}": {"$ref": f"#/$defs/d{name}"} for name in names}
    return {"type": "object", "properties": properties}


def reference_chain(length, *, is_cycle=False):
    """Returns a schema whose definitions each refer to the next one. In a cycle, the last refers to the first."""
    definitions = {f"d{number}": object_of_references(number + 1) for number in range(length)}
    definitions[f"d{length}"] = object_of_references(0) if is_cycle else {"type": "null"}
    return object_of_references(0) | {"$defs": definitions}
