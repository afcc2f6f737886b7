import json
import random

import pytest

from preheat.api.quick_json import parse_request_json
from preheat.utils.safe_json import MAX_DEPTH, MAX_ITEMS, parse_json

SCALARS = [
    *("null", "true", "0", "-0", "-0.0", "1e999", "1E-400", "0.1e1", "NaN", "-Infinity", "9" * 30, "01", "1.", "+1"),
    *('"a"', '"é東🙂"', r'"\ud83d\ude42"', r'"\ud83d"', r'"\u0000\/\n"', '"\n"', r'"\x"', '"[{"', "'a'", ""),
]


def outcome(parse, data):
    try:
        return repr(parse(data))  # unlike `==`, this tells 1 from 1.0, and one order of keys from another
    except ValueError as error:
        return f"refused: {error}"


def random_json(rng, depth=3):
    if not depth or rng.random() < 0.3:
        return rng.choice([*SCALARS, repr(rng.uniform(-1, 1) * 10 ** rng.randrange(-30, 30))])
    members = [random_json(rng, depth - 1) for _ in range(rng.randrange(3))]
    if rng.random() < 0.5:
        return f"[{', '.join(members)}]"
    return "{" + ",".join(f"{json.dumps(rng.choice('abé'))}:{member}" for member in members) + "}"


def test_any_text_is_read_or_refused_as_parse_json_does():
    rng = random.Random(0)
    for _ in range(3000):
        text = random_json(rng)
        data = rng.choice(
            [text, text.encode(), text.encode(rng.choice(["utf-8-sig", "utf-16-le"])), text.encode()[:-1]]
        )
        assert outcome(parse_request_json, data) == outcome(parse_json, data)


@pytest.mark.parametrize("depth", [MAX_DEPTH - 1, MAX_DEPTH, MAX_DEPTH + 1, 5000])
@pytest.mark.parametrize(("opening", "closing"), [("[", "]"), ('{"a":', "}")])
def test_depth_has_the_same_limit(depth, opening, closing):
    text = opening * depth + "1" + closing * depth
    assert outcome(parse_request_json, text) == outcome(parse_json, text)
    assert outcome(parse_request_json, text).startswith("refused") == (depth > MAX_DEPTH)


def test_the_densest_text_is_held_to_the_limit_on_items():
    with pytest.raises(ValueError, match="strings, arrays and objects"):
        parse_request_json("[" + "[[[[[[[[[[]]]]]]]]]]," * (MAX_ITEMS // 10) + "0]")
