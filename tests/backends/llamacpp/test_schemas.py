"""Tests that a schema is either enforced on a GGUF, or refused with a 400.

The model's weights are random, so only a grammar can make its reply valid.
"""

import datetime
import json
import random
import re
import uuid

import jsonschema
import pytest
from pydantic import BaseModel, Field, HttpUrl

from preheat.backends.llamacpp.schemas.patterns import any_string_pattern, rewrite_pattern
from preheat.backends.llamacpp.schemas.rewrite import forced_reply_schema
from preheat.chat import OutputConstraint
from preheat.errors import InvalidRequest
from tests.support.chat import ask, post, refusal

# This has the forms that zod writes for a date and time: groups that do not capture, \d, and counts.
TIMESTAMP = (
    r"^(?:\d{4}-(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8]))T(?:(?:[01]\d|2[0-3]):[0-5]\d(?::[0-5]\d(?:\.\d+)?)?(?:Z))$"
)


class Address(BaseModel):
    postcode: str = Field(pattern=r"^\d{4}$")


class Contact(BaseModel):
    id: uuid.UUID
    site: HttpUrl
    seen: datetime.time
    address: Address


def token_of(character):
    """Returns the tiny model's token for a printable ASCII character. Its vocabulary starts at "!"."""
    return ord(character) - ord("!")


def replies(server, schema, **fields):
    """Returns the sampled replies that ended. They lean toward ending a string, as a real model would."""
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}
    fields = {"n": 4, "seed": 0, "temperature": 1, "max_tokens": 600, "logit_bias": {token_of('"'): 4}} | fields
    choices = ask(server, response_format=response_format, **fields)["choices"]
    ended = [json.loads(choice["message"]["content"]) for choice in choices if choice["finish_reason"] == "stop"]
    assert ended
    return ended


def object_with(value):
    """Returns the schema of an object whose one property has the schema `value`."""
    return {"type": "object", "properties": {"a": value}, "required": ["a"], "additionalProperties": False}


@pytest.mark.parametrize(
    "value",
    [
        {"type": "string", "pattern": r"^\d{4}$"},
        {"type": "string", "pattern": r"^[\w-]{2,5}\s\S$"},
        {"type": "string", "pattern": r'^"[\\/]\.(é|東){2}$'},
        {"type": "string", "pattern": r"ab\d"},
        {"type": "string", "pattern": TIMESTAMP, "format": "date-time"},
        {"type": "string", "maxLength": 4000},
        {"type": "string", "format": "ipv4"},
        {"type": "string", "pattern": "^(a*)*b$"},
        {"type": "integer", "minimum": 0, "exclusiveMinimum": 6.5, "maximum": 7.5},
        {"type": "array", "items": {"type": "boolean"}, "maxItems": 5000},
    ],
    ids=json.dumps,
)
def test_ordinary_constraints_are_enforced(tiny_llama, value):
    leaning = {token_of(letter): 4 for letter in '"ab1]'}
    for reply in replies(tiny_llama, object_with(value), logit_bias=leaning):
        jsonschema.validate(reply, object_with(value), format_checker=jsonschema.FormatChecker(["ipv4"]))


def test_a_pydantic_model_reads_its_replies(tiny_llama):
    for reply in replies(tiny_llama, Contact.model_json_schema()):
        assert Contact.model_validate(reply).site.host


def test_a_forced_call_follows_its_tools_patterns_and_references(tiny_llama):
    parameters = object_with({"$ref": "#/$defs/address"}) | {"$defs": {"address": Address.model_json_schema()}}
    tool = {"type": "function", "function": {"name": "send", "parameters": parameters}}
    answer = ask(tiny_llama, tools=[tool], tool_choice="required", parallel_tool_calls=False, max_tokens=200)
    [call] = answer["choices"][0]["message"]["tool_calls"]
    jsonschema.validate(json.loads(call["function"]["arguments"]), parameters)


@pytest.mark.parametrize(
    ("value", "reason"),
    [
        ({"type": "string", "pattern": r"^a(?=b)\w$"}, "look-around"),
        ({"type": "number", "minimum": 0.123456, "maximum": 0.123457}, "cannot hold the model to"),
        ({"type": "array", "items": {"const": 1}, "minItems": 2, "maxItems": 2, "uniqueItems": True}, "uniqueItems"),
    ],
)
def test_what_cannot_be_enforced_is_refused(tiny_llama, value, reason):
    response_format = {"type": "json_schema", "json_schema": {"name": "a", "schema": object_with(value)}}
    error = refusal(post(tiny_llama, response_format=response_format, max_tokens=200))
    assert error["code"] == "invalid_schema", error
    assert reason in error["message"]


def test_choices_that_multiply_without_bound_are_refused(monkeypatch):
    monkeypatch.setattr("preheat.backends.llamacpp.schemas.subset._MAX_WORK", 5000)
    schema = {"allOf": [{"anyOf": [{"minLength": number}, {"maxLength": 99 - number}]} for number in range(40)]}
    with pytest.raises(InvalidRequest, match="too large"):
        forced_reply_schema(OutputConstraint(schema=schema))


@pytest.mark.parametrize(
    "pattern", [r"^\d{2,3}$", r"a\W", r"^(a|\n|)[^a\d]*$", r'^["\\]+$', r"^a$|^1", r"^(?<name>a.)?\s?$", r"^\D{2}1"]
)
def test_a_rewritten_pattern_matches_the_json_of_just_the_same_strings(pattern):
    original = re.compile(pattern.replace("?<name>", "").replace("$", r"\Z"), re.ASCII)
    rewritten = re.compile(rewrite_pattern(pattern).pattern)
    rng = random.Random(0)
    texts = ["".join(rng.choices('a1 "\\\né', k=rng.randrange(5))) for _ in range(2000)]
    matching = [text for text in texts if original.search(text)]
    assert matching
    assert [text for text in texts if rewritten.fullmatch(json.dumps(text, ensure_ascii=False)[1:-1])] == matching


def test_length_bounds_beyond_llama_cpps_repetition_limit_are_exact():
    rewritten = re.compile(any_string_pattern(1500, 4000))
    matching = [length for length in (1499, 1500, 2999, 4000, 4001) if rewritten.fullmatch("a" * length)]
    assert matching == [1500, 2999, 4000]
