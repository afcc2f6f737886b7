"""Tests that fitting a schema keeps its meaning and names its losses, and that a reply's check is right and bounded."""

import copy
import itertools
import re

import pytest

from preheat.chat import OutputConstraint, Source, Tool
from preheat.errors import InvalidRequest
from preheat.text.schema_patterns import split_pattern
from preheat.text.schema_validation import Uncheckable, find_violation
from preheat.text.schemas import fit_schemas
from tests.support.schemas import reference_chain


def fit_tool(parameters):
    """Returns the parameters of a tool that must be called, as fitted, and the places of what they lost."""
    tool = Tool("f", parameters=parameters, source=Source("tools[0]"))
    fitted, places = fit_schemas(OutputConstraint((tool,), must_call=True))
    return fitted.tools[0].parameters, [place.removeprefix("tools[0].parameters") for place in places]


@pytest.mark.parametrize(
    "pattern", [r"^(?=.*1)(?!.*\.\.)[a1.]{3}$", r"^(?!a|\.)\w", r"^(?!(a|\))1)[(?=a]+", r"^[\]a]{2}|1{", r"^[a[]\.$"]
)
def test_a_split_pattern_matches_the_same_strings(pattern):
    body, required, forbidden = split_pattern(pattern)
    texts = ["".join(letters) for length in range(4) for letters in itertools.product("a1.[]){", repeat=length)]
    matching = [text for text in texts if all(re.search(part, text) for part in [body, *required])]
    matching = [text for text in matching if not any(re.search(part, text) for part in forbidden)]
    assert matching
    assert matching == [text for text in texts if re.search(pattern, text)]
    assert "(?!" not in body


@pytest.mark.parametrize("pattern", [r"^(?=a)a|b", r"^(?=a)?b", r"a(?!b)"])
def test_a_look_ahead_that_does_not_bind_the_whole_string_stays_in_it(pattern):
    assert split_pattern(pattern) == (pattern, [], [])


def test_each_loss_is_named_and_the_rest_is_kept():
    parameters = {
        "properties": {
            "format": {"anyOf": [{"type": "null"}, {"$ref": "#/$defs/used"}]},
            "pattern": {"type": "string", "minLength": 2, "pattern": r"\bx"},
            "not": {"const": {"not": 1, "format": "x"}},
            "keys": {"patternProperties": {"a": {}, "b": {}}, "additionalProperties": False},
        },
        "$defs": {"used": {"type": "array", "contains": {}}, "unused": {"if": {}}},
    }
    original = copy.deepcopy(parameters)
    fitted, places = fit_tool(parameters)
    assert places == [".$defs.used.contains", ".properties.pattern.pattern", ".properties.keys.patternProperties"]
    assert fitted["properties"] == original["properties"] | {"pattern": {"type": "string", "minLength": 2}, "keys": {}}
    assert parameters == original


def test_a_pattern_over_the_limit_is_all_that_a_tool_loses():
    fitted, places = fit_tool({"properties": {"a": {"type": "string", "pattern": "a?" * 3000}}})
    assert (fitted["properties"], places) == ({"a": {"type": "string"}}, [".properties.a.pattern"])


def test_a_tool_that_is_too_deep_is_lost_as_a_whole():
    assert fit_tool(reference_chain(1000)) == ({"type": "object"}, [""])


@pytest.mark.parametrize(("keyword", "count"), [("properties", 70_000), ("patternProperties", 3000)])
def test_a_schema_that_is_too_wide_for_the_compiler_is_refused(keyword, count):
    with pytest.raises(InvalidRequest, match=f"names under {keyword}"):
        fit_schemas(OutputConstraint(schema={keyword: {f"p{number}": True for number in range(count)}}))


def test_many_references_to_one_list_do_not_multiply_it():
    a_set = {"type": "array", "uniqueItems": True, "items": {"$ref": "#/$defs/letter"}}
    properties = {f"p{number}": a_set for number in range(1000)}
    fitted, places = fit_tool({"properties": properties, "$defs": {"letter": {"enum": [c * 100 for c in "abcde"]}}})
    assert len(str(fitted)) < 1_000_000
    assert places[-1] == ".properties.p999.uniqueItems"


def test_a_request_whose_schemas_take_too_long_is_refused(monkeypatch):
    monkeypatch.setattr("preheat.text.schemas.MAX_CPU_SECONDS", 0.02)
    with pytest.raises(InvalidRequest, match="take over the limit"):
        fit_tool({"properties": {f"p{number}": {"pattern": "("} for number in range(5000)}})


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"pattern": r"^(?!\.)(?=.*@)[\w-.@]+$"}, "a-b@c", ".a@c"),
        ({"pattern": "^[^]{2}$"}, "a\n", "a"),
        ({"pattern": "^(a+)+$"}, "aa", "a" * 100 + "!"),
        (
            {"patternProperties": {"^(a+)+$": {"const": 1}}, "additionalProperties": False},
            {"a": 1},
            {"a" * 99 + "!": 1},
        ),
        ({"patternProperties": {"^a": {"const": 1}}}, {"a": 1, "b": 2}, {"a": 2}),
        ({"items": [{"const": 1}], "additionalItems": False}, [1], [1, 1]),
        ({"items": [{"const": 1}]}, [1, 2], [2]),
        ({"minimum": 0, "exclusiveMinimum": True}, 0.5, 0),
        ({"items": {"$schema": "http://json-schema.org/draft-07/schema#", "pattern": "^(a+)+$"}}, [], ["a" * 99 + "!"]),
        ({"multipleOf": 0.01}, 0.07, 0.075),
    ],
)
def test_a_reply_is_checked_as_its_client_would(schema, valid, invalid):
    assert find_violation(schema, valid) is None
    assert find_violation(schema, invalid)


def test_a_check_that_would_take_exponential_time_is_given_up(monkeypatch):
    monkeypatch.setattr("preheat.text.schema_validation._MAX_CPU_SECONDS", 0.02)
    definitions = {f"d{number}": {"allOf": [{"$ref": f"#/$defs/d{number + 1}"}] * 2} for number in range(40)}
    with pytest.raises(Uncheckable, match="over the limit"):
        find_violation({"$ref": "#/$defs/d0", "$defs": definitions | {"d40": {}}}, 1)
