import random

import pytest
from tokenizers import Tokenizer

from preheat.frontend.text_model import read_text_model
from preheat.text.detokenizer import Detokenizer, StopScanner
from tests.support.models import FAMILIES, tiny


def stream(family, tokens, stops=()):
    reply = Detokenizer(read_text_model(tiny(family), 10**6).tokenizer, stops)
    return [*(reply.push(token) for token in tokens if not reply.stopped), reply.flush()]


@pytest.mark.parametrize("family", ["qwen3", "mistral"])
def test_a_character_that_spans_tokens_comes_whole(family):
    text = "The dog 東京 says 🙂 über all"
    tokens = Tokenizer.from_file(tiny(family) / "tokenizer.json").compile().encode(text).ids
    assert "".join(stream(family, tokens)) == text
    assert "".join(stream(family, tokens, ["京 s"])) == "The dog 東"


def test_any_tokens_stream_to_what_they_decode_to():
    chance, tokenizer = random.Random(0), read_text_model(tiny("qwen3"), 10**6).tokenizer
    for _ in range(300):
        tokens = chance.choices(range(tokenizer.size), k=chance.randrange(12))
        reply = Detokenizer(tokenizer, ())
        assert "".join(map(reply.push, tokens)) + reply.flush() == tokenizer.decode(tokens)


@pytest.mark.parametrize("family", FAMILIES)
def test_bad_bytes_never_fail_a_reply_or_spoil_what_follows(family):
    chance, tokenizer = random.Random(0), read_text_model(tiny(family), 10**6).tokenizer
    ending = tokenizer.encode("the dog")
    for _ in range(1000):
        after, tokens = (chance.choices(range(tokenizer.size), k=chance.randrange(12)) for _ in range(2))
        reply = Detokenizer(tokenizer, (), after=after)
        assert ("".join(map(reply.push, [*tokens, *ending])) + reply.flush()).endswith("dog")


@pytest.mark.parametrize("family", ["qwen3", "mistral"])
@pytest.mark.parametrize("prompt", ["日本", "a日本語", "🙂🙂", "é東", "the"])
def test_a_completion_has_nothing_of_its_prompt(family, prompt):
    tokenizer = read_text_model(tiny(family), 10**6).tokenizer
    before, whole = tokenizer.encode_raw(prompt), tokenizer.encode_raw(f"{prompt} the 東")
    reply = Detokenizer(tokenizer, (), after=before)
    assert "".join(map(reply.push, whole[len(before) :])) + reply.flush() == " the 東"


def test_stops_do_not_depend_on_how_the_text_is_cut():
    chance = random.Random(0)
    for _ in range(2000):
        stops = ["".join(chance.choices("abc", k=chance.randint(2, 4))) for _ in range(chance.randint(1, 3))]
        pieces = ["".join(chance.choices("abc", k=chance.randrange(4))) for _ in range(6)]
        whole = expected = "".join(pieces)
        for end in range(len(whole) + 1):
            if lengths := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
                expected = whole[: end - max(lengths)]
                break
        scanner = StopScanner(stops)
        passed = "".join(scanner.push(piece) for piece in pieces if not scanner.stopped)
        assert passed + scanner.flush() == expected


def test_only_a_possible_start_of_a_stop_is_held_back():
    scanner = StopScanner(["END"])
    assert [scanner.push(piece) for piece in ("an E", "N", "ough")] == ["an ", "", "ENough"]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_tokens_bytes_are_those_of_its_text(family):
    vocabulary = read_text_model(tiny(family), 10**6).byte_vocabulary
    text = '{"the": "Grüße aus 東京",\n\t"a":  1} <|im_end|></s>'
    assert b"".join(vocabulary.tokens[token] for token in vocabulary(text)) == text.encode()
