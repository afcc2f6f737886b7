import random

import pytest
from tokenizers import Tokenizer

from preheat.frontend.text_model import read_text_model
from preheat.text.detokenizer import Detokenizer, StopScanner
from tests.support.models import FAMILIES, tiny

BYTE_LEVEL_AND_BYTE_FALLBACK = ["qwen3", "mistral"]


def text_model(family):
    return read_text_model(tiny(family), 10**6)


def detokenize(tokenizer, tokens, stops=(), after=()):
    """Pushes the tokens one by one, until a stop string if there is one, and returns all the text that came out."""
    detokenizer = Detokenizer(tokenizer, stops, after=after)
    pieces = [detokenizer.push(token) for token in tokens if not detokenizer.stopped]
    return "".join(pieces) + detokenizer.flush()


def random_tokens(rng, tokenizer):
    return rng.choices(range(tokenizer.size), k=rng.randrange(12))


def text_before_first_stop(text, stops):
    """This is the reference for `StopScanner`: the stop string that ends first wins, and of those the longest."""
    for end in range(len(text) + 1):
        lengths = [len(stop) for stop in stops if text[:end].endswith(stop)]
        if lengths:
            return text[: end - max(lengths)]
    return text


@pytest.mark.parametrize("family", BYTE_LEVEL_AND_BYTE_FALLBACK)
def test_a_character_that_spans_tokens_comes_whole(family):
    text = "The dog 東京 says 🙂 über all"
    tokens = Tokenizer.from_file(tiny(family) / "tokenizer.json").compile().encode(text).ids
    tokenizer = text_model(family).tokenizer
    assert detokenize(tokenizer, tokens) == text
    assert detokenize(tokenizer, tokens, stops=["京 s"]) == "The dog 東"


def test_streaming_any_tokens_gives_the_text_of_decoding_them_at_once():
    rng = random.Random(0)
    tokenizer = text_model("qwen3").tokenizer
    for _ in range(300):
        tokens = random_tokens(rng, tokenizer)
        assert detokenize(tokenizer, tokens) == tokenizer.decode(tokens)


@pytest.mark.parametrize("family", FAMILIES)
def test_bad_bytes_never_fail_a_reply_or_spoil_what_follows(family):
    rng = random.Random(0)
    tokenizer = text_model(family).tokenizer
    ending = tokenizer.encode("the dog")
    for _ in range(1000):
        prompt = random_tokens(rng, tokenizer)
        reply = [*random_tokens(rng, tokenizer), *ending]
        assert detokenize(tokenizer, reply, after=prompt).endswith("dog")


@pytest.mark.parametrize("family", BYTE_LEVEL_AND_BYTE_FALLBACK)
@pytest.mark.parametrize("prompt", ["日本", "a日本語", "🙂🙂", "é東", "the"])
def test_a_completion_keeps_its_first_space_and_repeats_nothing_of_its_prompt(family, prompt):
    tokenizer = text_model(family).tokenizer
    prompt_tokens = tokenizer.encode_raw(prompt)
    reply_tokens = tokenizer.encode_raw(f"{prompt} the 東")[len(prompt_tokens) :]
    assert detokenize(tokenizer, reply_tokens, after=prompt_tokens) == " the 東"


def test_where_a_text_stops_does_not_depend_on_how_it_is_cut():
    rng = random.Random(0)
    for _ in range(2000):
        stops = ["".join(rng.choices("abc", k=rng.randint(2, 4))) for _ in range(rng.randint(1, 3))]
        pieces = ["".join(rng.choices("abc", k=rng.randrange(4))) for _ in range(6)]
        scanner = StopScanner(stops)
        passed = "".join(scanner.push(piece) for piece in pieces if not scanner.stopped)
        assert passed + scanner.flush() == text_before_first_stop("".join(pieces), stops)


def test_only_a_possible_start_of_a_stop_string_is_held_back():
    scanner = StopScanner(["END"])
    assert [scanner.push(piece) for piece in ("an E", "N", "ough")] == ["an ", "", "ENough"]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_bytes_of_a_texts_tokens_join_to_that_text(family):
    vocabulary = text_model(family).byte_vocabulary
    text = '{"the": "Grüße aus 東京",\n\t"a":  1} <|im_end|></s>'
    assert b"".join(vocabulary.tokens[token] for token in vocabulary(text)) == text.encode()
