"""Tests the schemas that pydantic, zod, the Vercel AI SDK and MCP servers write, on the embedded engine and on a GGUF.

The models' weights are random, so only a grammar can make a reply valid. pydantic writes its own schemas here. The
others have the forms that zod 4 and the AI SDK 6 were seen to write.
"""

import datetime
import enum
import ipaddress
import json
import pathlib
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from pydantic import BaseModel, Field

from tests.support.chat import post, refusal
from tests.support.models import tiny_token
from tests.support.schemas import json_schema_format

FLAG = {"type": "boolean"}
STRING = {"type": "string"}
NO_SPACES = {"type": "string", "pattern": r"^(?!.* )[a-c]{3}$"}
# The replies lean toward ending each string, array and object, as a real model's would.
SAMPLING = {
    "n": 2,
    "seed": 1,
    "temperature": 1,
    "max_tokens": 200,
    "logit_bias": {tiny_token(character): bias for character, bias in zip('"]},@.', (8, 5, 6, 3, 4, 3), strict=True)},
    "chat_template_kwargs": {"enable_thinking": False},
}


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"]


class Dog(BaseModel):
    kind: Literal["dog"]
    pups: list["Dog"] = Field(max_length=1)


PYDANTIC_TYPES = {
    "set of enum": set[Colour],
    "set of bool": frozenset[bool],
    "UUID": uuid.UUID,
    "UUID1": pydantic.UUID1,
    "UUID4": pydantic.UUID4,
    "HttpUrl": pydantic.HttpUrl,
    "date": datetime.date,
    "IPv4Address": ipaddress.IPv4Address,
    "IPv6Address": ipaddress.IPv6Address,
    "Base64Bytes": pydantic.Base64Bytes,
    "PositiveInt": pydantic.PositiveInt,
    "tuple": tuple[bool, str],
    "empty tuple": tuple[()],
    "dict": dict[str, bool],
    "dict by enum": dict[Colour, bool],
    "optional enum": Colour | None,
    "tagged union": Annotated[Cat | Dog, Field(discriminator="kind")],
    "described model": Annotated[Dog, Field(description="A pet.")],
    "pattern": Annotated[str, Field(pattern=r"^\d{4}$")],
    "long string": Annotated[str, Field(max_length=4000)],
}
ZOD_SCHEMAS = {
    "startsWith": STRING | {"format": "starts_with", "pattern": "^ab.*"},
    "base64": STRING | {"format": "base64", "contentEncoding": "base64", "pattern": "^$|^(?:[0-9a-zA-Z+/]{4})+$"},
    "mac": STRING | {"format": "mac", "pattern": "^(?:[0-9A-F]{2}:){2}$|^(?:[0-9a-f]{2}:){2}$"},
    "int": {"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1},
    "nullable": {"type": ["string", "null"], "maxLength": 2},
    "optional": {"anyOf": [{"not": {}}, FLAG]},
    "never": {"type": "object", "properties": {"b": {"not": {}}}, "additionalProperties": False},
    "any": {"type": "array", "items": {}, "minItems": 1, "maxItems": 1},
    "tuple": {"type": "array", "prefixItems": [STRING, FLAG], "items": False, "minItems": 2, "maxItems": 2},
    "tuple with rest": {"type": "array", "prefixItems": [STRING], "items": FLAG, "minItems": 2},
    "tuple of draft 7": {"type": "array", "items": [STRING, FLAG], "additionalItems": False, "minItems": 2},
    "record": {"type": "object", "propertyNames": STRING, "additionalProperties": FLAG},
    "record by enum": {
        "type": "object",
        "propertyNames": STRING | {"enum": ["b", "c"]},
        "additionalProperties": FLAG,
        "required": ["b", "c"],
    },
    "intersection": {"allOf": [{"type": "object", "properties": {name: FLAG}, "required": [name]} for name in "bc"]},
    "recursive": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
    "union with siblings": {"type": "object", "properties": {"b": FLAG, "c": FLAG}, "anyOf": [{"required": ["c"]}]},
}


def object_with(value, **others):
    """Returns the schema of an object whose property `a` has the schema `value`."""
    properties = {"a": value, **others}
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def skipped(response):
    assert response.status_code == 200, response.text
    return response.headers.get("x-preheat-skipped")


def answer_in(server, schema):
    return post(server, response_format=json_schema_format(schema, strict=True), **SAMPLING)


def call_with(server, parameters, tool_choice="required", **options):
    tool = {"type": "function", "function": {"name": "f", "parameters": parameters, **options}}
    return post(server, tools=[tool], tool_choice=tool_choice, parallel_tool_calls=False, **SAMPLING)


def finished_json(response):
    """Returns the text, or the call's arguments, of each choice that was not cut short."""
    assert response.status_code == 200, response.text
    messages = [choice["message"] for choice in response.json()["choices"] if choice["finish_reason"] != "length"]
    assert messages
    return [m["tool_calls"][0]["function"]["arguments"] if m.get("tool_calls") else m["content"] for m in messages]


@pytest.mark.parametrize("name", PYDANTIC_TYPES)
def test_pydantic_reads_the_replies_to_its_schemas(local_server, name):
    model = pydantic.create_model("Reply", a=(PYDANTIC_TYPES[name], ...))
    for reply in finished_json(answer_in(local_server, model.model_json_schema())):
        model.model_validate_json(reply)
        jsonschema.validate(json.loads(reply), model.model_json_schema())


@pytest.mark.parametrize("name", ZOD_SCHEMAS)
def test_a_forced_call_follows_zods_schemas(local_server, name):
    dialect = (
        "http://json-schema.org/draft-07/schema#"
        if "draft 7" in name
        else "https://json-schema.org/draft/2020-12/schema"
    )
    schema = object_with(ZOD_SCHEMAS[name]) | {"$schema": dialect}
    response = call_with(local_server, schema)
    assert skipped(response) is None
    for arguments in finished_json(response):
        jsonschema.validate(json.loads(arguments), schema)


@pytest.mark.parametrize(
    "value",
    [
        {"type": "object", "propertyNames": {"pattern": r"^x\d$"}, "additionalProperties": FLAG, "minProperties": 1},
        {"type": "object", "propertyNames": {"maxLength": 1}, "additionalProperties": FLAG, "minProperties": 1},
        {"type": "string", "pattern": r"^(?=.*\d)(?=.*a)[a-c1]{3}$"},
        {"type": "number", "minimum": -3.4e38, "maximum": 3.4e38},
        {"type": "integer", "minimum": 1, "maximum": 99, "multipleOf": 7},
    ],
    ids=json.dumps,
)
def test_the_embedded_engine_enforces_what_llama_cpp_cannot(tiny_server, value):
    response = answer_in(tiny_server, object_with(value))
    assert skipped(response) is None
    for reply in finished_json(response):
        jsonschema.validate(json.loads(reply), object_with(value))


@pytest.mark.parametrize(
    ("kept", "broken", "keyword"),
    [
        (pydantic.TypeAdapter(set[uuid.UUID]).json_schema(), {"items": {"const": 1}, "minItems": 2}, "uniqueItems"),
        (NO_SPACES, {"pattern": "^(?!a)a$"}, "pattern"),
    ],
)
def test_a_promise_that_no_grammar_holds_is_kept_by_checking_the_reply(local_server, kept, broken, keyword):
    response = answer_in(local_server, object_with(kept))
    assert skipped(response) == f"response_format.schema.properties.a.{keyword}"
    for reply in finished_json(response):
        jsonschema.validate(json.loads(reply), object_with(kept))
    assert f"{keyword} at $.a" in refusal(answer_in(local_server, object_with(kept | broken)))["message"]
    assert f"{keyword} at $.a" in refusal(call_with(local_server, object_with(kept | broken), strict=True))["message"]


def test_what_only_llama_cpp_lacks_is_named_only_there(tiny_server, tiny_llama):
    record = {"type": "object", "propertyNames": {"pattern": "^x"}, "additionalProperties": FLAG}
    parameters = object_with({"type": "number", "maximum": 1}, b=record)
    assert skipped(call_with(tiny_server, parameters)) is None
    places = "tools[0].parameters.properties.a.maximum, tools[0].parameters.properties.b"
    assert skipped(call_with(tiny_llama, parameters)) == places


def test_an_unknown_format_is_only_a_note(local_server):
    model = pydantic.create_model("Reply", a=(pathlib.Path, ...))
    response = answer_in(local_server, model.model_json_schema())
    assert skipped(response) == "response_format.schema.properties.a.format"
    for reply in finished_json(response):
        model.model_validate_json(reply)


@pytest.mark.parametrize("pattern", [NO_SPACES["pattern"], r"^a(?=b)\w$", r"^(a)\1$", "("])
def test_a_forced_call_loses_only_the_pattern_that_no_grammar_has(local_server, pattern):
    response = call_with(local_server, object_with(STRING | {"pattern": pattern}, b=STRING | {"pattern": r"^\d{4}$"}))
    assert skipped(response) == "tools[0].parameters.properties.a.pattern"
    for arguments in finished_json(response):
        jsonschema.validate(json.loads(arguments), object_with(STRING, b=STRING | {"pattern": r"^\d{4}$"}))


def test_what_follows_a_look_ahead_is_still_enforced(local_server):
    for arguments in finished_json(call_with(local_server, object_with(NO_SPACES))):
        jsonschema.validate(json.loads(arguments), object_with(NO_SPACES))


def test_a_tool_that_the_model_is_free_to_call_loses_nothing(local_server):
    assert skipped(call_with(local_server, object_with(NO_SPACES, b=ZOD_SCHEMAS["tuple"]), "auto")) is None


@pytest.mark.parametrize(
    ("value", "keyword"),
    [
        ({"unevaluatedProperties": False}, "unevaluatedProperties"),
        (STRING | {"pattern": r"^a(?=b)\w$"}, "pattern"),
        ({"type": "text"}, "type"),
        ({"$ref": "#/$defs/missing"}, "$ref"),
        ({"$ref": "other.json"}, "$ref"),
    ],
)
def test_a_promise_that_cannot_be_kept_is_refused_with_its_keyword_and_place(local_server, value, keyword):
    error = refusal(answer_in(local_server, object_with(value)))
    assert (error["code"], error["param"]) == ("invalid_schema", "response_format")
    assert f"{keyword} at response_format.schema.properties.a.{keyword} " in error["message"]
    error = refusal(call_with(local_server, object_with(value), "auto", strict=True))
    assert f"{keyword} at tools[0].parameters.properties.a.{keyword} " in error["message"]
