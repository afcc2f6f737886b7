"""A syntax that is not JSON handles a tool's parameters one by one. This module takes a tool's schema apart for it.

A schema comes from a client and may not have been validated, so any keyword may hold a value of any type.
"""

import json
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import unquote

from preheat.chat import Schema

MAX_PROPERTIES = 128
"""An object with more properties than this gets no grammar of ours, which the compiler would walk on its stack."""

_MAX_BRANCHES = 64  # this also ends a cycle of references
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_COMBINING_KEYWORDS = {"$ref", "anyOf", "oneOf", "allOf"}
_ASSERTING_KEYWORDS = _COMBINING_KEYWORDS | {
    *("type", "enum", "const", "not", "if", "minLength", "maxLength", "pattern", "format", "multipleOf"),
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    *("items", "prefixItems", "contains", "minItems", "maxItems", "uniqueItems", "unevaluatedItems"),
    *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "dependencies"),
    "unevaluatedProperties",
}
# A pattern of this form means the same as a grammar terminal: it has no inner anchor, and no bare alternative.
_PLAIN_PATTERN = re.compile(r"\^((?:[^\\^$|/()\[\n]|\\[dws.\-]|\[(?:[^\\\[\]/\n]|\\[.\-])+\]|\([\w|\-]+\))*)\$")
_ASCII_CLASSES = {r"\d": "[0-9]", r"\w": "[0-9A-Za-z_]", r"\s": r"[ \t]"}


def json_type(value: object) -> str:
    return _JSON_TYPES.get(type(value), "null")


@dataclass(frozen=True)
class Parameter:
    """This is the schema of one value, together with the tool's whole schema, into which its references point."""

    schema: Schema
    root: Schema

    @classmethod
    def of_tool(cls, schema: Schema) -> Self:
        return cls(schema, schema)

    def types(self) -> set[str]:
        """Returns the JSON types that the value may have. The set is empty if the schema names none."""
        types = set()
        for schema in self._reachable():
            declared = schema.get("type")
            types |= {name for name in (_as_list(declared) or [declared]) if isinstance(name, str)}
            types |= {json_type(value) for value in _listed_values(schema)}
        return types | {"null"} if types and self.schema.get("nullable") is True else types

    def has_string_rule(self) -> bool:
        """Returns whether a string has a rule that only a JSON grammar can enforce, which writes it in quotes."""
        return any(
            Parameter(schema, self.root).text_terminal() is None
            for schema in self._reachable()
            if schema.keys() & {"pattern", "format", "not", "if", "allOf"}
        )

    def member(self, key: str) -> "Parameter":
        """Returns the schema of an object's member."""
        objects = self._reachable()
        schemas = [schema["properties"][key] for schema in objects if key in _as_mapping(schema.get("properties"))]
        return self._any_of(schemas or [schema.get("additionalProperties") for schema in objects])

    def item(self) -> "Parameter":
        """Returns the schema of an array's items."""
        return self._any_of([schema.get("items") for schema in self._reachable()])

    def alternatives(self) -> list["Parameter"]:
        """Splits the schema at its references, unions and lists of types, wherever that keeps its meaning."""
        pending = [self.schema]
        alternatives: list[Parameter] = []
        for _ in range(_MAX_BRANCHES):
            if not pending:
                return alternatives
            schema = pending.pop(0)
            branches = self._branches(schema)
            if branches is None:
                alternatives.append(Parameter(schema, self.root))
            else:
                pending += branches
        return [self]

    def asserts_only(self, *keywords: str) -> bool:
        """Returns whether the schema restricts a value by no other keywords than these and `type`."""
        return _ASSERTING_KEYWORDS.intersection(self.schema) <= {"type", *keywords}

    def is_plain(self, type_name: str, *keywords: str) -> bool:
        return self.schema.get("type") == type_name and self.asserts_only(*keywords)

    def listed_values(self) -> list[Any]:
        """Returns the values of an `enum` or a `const`, if that is all that the schema asks."""
        if not (self.asserts_only("enum") or self.asserts_only("const")):
            return []
        declared = self.schema.get("type")
        types = {"number", "integer"} if declared == "number" else {str(declared)}
        return [value for value in _listed_values(self.schema) if declared is None or json_type(value) in types]

    def text_terminal(self) -> str | None:
        """Returns a grammar terminal for a string's bare text, or None if the schema has a rule that it cannot hold."""
        if not self.is_plain("string", "minLength", "maxLength", "pattern"):
            return None
        shortest, longest = self.schema.get("minLength", 0), self.schema.get("maxLength", "")
        if type(shortest) is not int or (longest != "" and type(longest) is not int):
            return None
        terminal = f"/(?s:.{{{shortest},{longest}}})/"
        if "pattern" not in self.schema:
            return terminal
        if not (plain := _PLAIN_PATTERN.fullmatch(str(self.schema["pattern"]))) or not plain[1]:
            return None
        pattern = re.sub(r"\\[dws]", lambda escape: _ASCII_CLASSES[escape[0]], plain[1])
        return f"{terminal} & /{pattern}/"

    def properties(self, *, is_sorted: bool = False) -> list["Property"] | None:
        """Returns an object's properties, or None if the schema asks more of it than that each of them fits."""
        if not self.is_plain("object", "properties", "required", "additionalProperties"):
            return None
        schemas = _as_mapping(self.schema.get("properties"))
        required = _as_list(self.schema.get("required"))
        keys = [key for key in schemas if schemas[key] is not False]
        if len(keys) > MAX_PROPERTIES or any(key not in keys for key in required):
            return None
        if is_sorted:
            keys.sort(key=str.lower)
        return [Property(key, Parameter(_as_mapping(schemas[key]), self.root), key in required) for key in keys]

    def is_free_form(self) -> bool:
        """Returns whether this is an object that lists no properties, and takes any."""
        takes_others = self.schema.get("additionalProperties") is not False
        return self.properties() == [] and takes_others

    def standalone(self) -> Schema:
        """Returns the schema with a copy of the root for its references, so that it can be compiled by itself."""
        if self.schema is self.root or '"$ref"' not in json.dumps(self.schema):
            return self.schema
        return {**_rebased(self.schema), "$defs": {"root": _rebased(self.root)}}

    def _any_of(self, schemas: Collection[Any]) -> "Parameter":
        mappings = [schema for schema in schemas if isinstance(schema, Mapping)]
        return Parameter(mappings[0] if len(mappings) == 1 else {"anyOf": mappings} if mappings else {}, self.root)

    def _branches(self, schema: Schema) -> list[Schema] | None:
        """Returns the schemas of which this one is the union, or None if it is no plain union."""
        keywords = _ASSERTING_KEYWORDS.intersection(schema)
        if isinstance(schema.get("type"), list):
            return [{**schema, "type": name} for name in schema["type"]]
        inner = self._inner_schemas(schema)
        unions = keywords - {"type"}
        is_union = unions in ({"$ref"}, {"anyOf"}, {"oneOf"}) or (unions == {"allOf"} and len(inner) == 1)
        if not (is_union and inner):
            return None
        return [{"type": schema["type"], **branch} for branch in inner] if "type" in schema else inner

    def _reachable(self) -> list[Schema]:
        """Returns the schema, and those that it refers to or combines."""
        schemas = [self.schema]
        for schema in schemas:  # the list grows as it is read
            schemas += self._inner_schemas(schema)[: _MAX_BRANCHES - len(schemas)]
        return schemas

    def _inner_schemas(self, schema: Schema) -> list[Schema]:
        inner = [branch for keyword in ("anyOf", "oneOf", "allOf") for branch in _as_list(schema.get(keyword))]
        reference = schema.get("$ref")
        if isinstance(reference, str) and reference.partition("/")[0] == "#":
            target: Any = self.root
            for step in reference.split("/")[1:]:
                target = _as_mapping(target).get(unquote(step).replace("~1", "/").replace("~0", "~"))
            inner.append(target)
        return [branch for branch in inner if isinstance(branch, Mapping)]


@dataclass(frozen=True)
class Property:
    key: str
    value: Parameter
    is_required: bool


def _listed_values(schema: Schema) -> list[Any]:
    return [schema["const"]] if "const" in schema else _as_list(schema.get("enum"))


def _as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def _as_mapping(value: object) -> Mapping[str, Any]:
    return value if isinstance(value, Mapping) else {}


def _rebased(value: Any) -> Any:
    """Returns a copy of a schema, whose references point into `$defs/root`."""
    if isinstance(value, list):
        return list(map(_rebased, value))
    if not isinstance(value, Mapping):
        return value
    copy = {key: _rebased(member) for key, member in value.items()}
    if isinstance(reference := copy.get("$ref"), str) and reference.partition("/")[0] == "#":
        copy["$ref"] = f"#/$defs/root{reference[1:]}"
    return copy
