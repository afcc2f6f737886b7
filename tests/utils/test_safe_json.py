import json
import random

import pytest

from preheat.utils import safe_json
from preheat.utils.safe_json import MAX_DEPTH, parse_json


def test_depth_is_limited_and_brackets_in_strings_do_not_count():
    deepest_allowed = "[" * MAX_DEPTH + json.dumps('\\"[{' * 500 + "\\") + "]" * MAX_DEPTH
    assert parse_json(deepest_allowed) == json.loads(deepest_allowed)
    with pytest.raises(ValueError, match="nested more than 64"):
        parse_json('{"a\\\\":' + deepest_allowed + "}")


def test_half_a_surrogate_pair_becomes_the_replacement_character():
    assert parse_json(rb'{"\udc00": "a\ud83d \ud83d\ude42"}') == {"\ufffd": "a\ufffd 🙂"}
    assert parse_json(b'"\xed\xa0\xbd"') == "\ufffd"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_any_unicode_encoding_is_read(encoding):
    assert parse_json('{"a": "é\n"}'.encode(encoding)) == {"a": "é\n"}


@pytest.mark.parametrize("piece_bytes", [1, 2, 3, 7])
def test_the_limits_do_not_depend_on_where_a_text_is_cut(monkeypatch, piece_bytes):
    monkeypatch.setattr(safe_json, "_PIECE_BYTES", piece_bytes)
    monkeypatch.setattr(safe_json, "MAX_ITEMS", 9)  # eight strings and their array just fit
    rng = random.Random(0)
    for _ in range(100):
        strings = ["".join(rng.choices('\\"[,a', k=rng.randrange(6))) for _ in range(8)]
        assert parse_json(json.dumps(strings)) == strings
        with pytest.raises(ValueError, match="limit of 9 strings"):
            parse_json(json.dumps([*strings, []]))
