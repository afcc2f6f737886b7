"""Tests the fill-in-the-middle prompt of each family, from a checkpoint's tokenizer and from a GGUF's header."""

import pytest

from preheat.backends.llamacpp.model.gguf import read_infill_format
from preheat.frontend.text_model import read_text_model
from preheat.text.infill import InfillFormat
from tests.support.gguf_files import CHATML, finish_model, start_model
from tests.support.models import altered


def with_tokens(family, folder, spellings):
    """Returns a tiny model's codec, with added tokens that are not special."""
    added = {str(1000 + index): {"content": each, "normalized": False} for index, each in enumerate(spellings)}
    return read_text_model(altered(family, folder, "tokenizer_config.json", added_tokens_decoder=added))


def header(path, spellings, token_ids=None):
    """Writes a GGUF with no weights, whose first tokens have these spellings."""
    tokens = [*spellings, "<|im_start|>", "<|im_end|>"]
    return finish_model(start_model(path, "llama", {}, tokens, ["~ ~"], "gpt-2", CHATML, token_ids=token_ids), path)


@pytest.mark.parametrize(
    ("layout", "end"),
    [
        ("<|fim_prefix|> A <|fim_suffix|> B <|fim_middle|>", "<|file_sep|>"),
        ("<|fim_prefix|> A <|fim_suffix|> B <|fim_middle|>", "<|file_separator|>"),
        ("<fim_prefix> A <fim_suffix> B <fim_middle>", "<|endoftext|>"),
        ("<｜fim▁begin｜> A <｜fim▁hole｜> B <｜fim▁end｜>", "<|EOT|>"),  # noqa: RUF001
        ("▁<PRE> A ▁<SUF> B ▁<MID>", "▁<EOT>"),
        ("[SUFFIX] B [PREFIX] A", "[MIDDLE]"),
        ("<[fim-suffix]> B <[fim-prefix]> A <[fim-middle]>", "<|endoftext|>"),
    ],
)
def test_each_family_gets_its_own_order_and_end(tmp_path, layout, end):
    pieces = layout.split()
    markers = [piece for piece in pieces if piece not in "AB"]
    codec = with_tokens("qwen3", tmp_path, [*markers, end])
    tokens, cursor = codec.infill_format.prompt([], "A", "B", codec)
    assert tokens == [codec.token_of(piece) for piece in pieces]
    assert cursor == pieces.index("A") + 1
    assert codec.token_of(end) in codec.infill_format.end_tokens

    vocabulary = [*markers, end, "A", "B"]
    of_gguf = read_infill_format(header(tmp_path / "model.gguf", vocabulary))
    tokens, _ = of_gguf.prompt([], "", "", codec)
    assert [vocabulary[token] for token in tokens] == markers
    assert vocabulary.index(end) in of_gguf.end_tokens


def test_sentencepiece_puts_its_space_before_the_prefix_alone(tmp_path):
    codec = with_tokens("mistral", tmp_path, ["[PREFIX]", "[SUFFIX]"])
    tokens, _ = codec.infill_format.prompt([1], "a", "b", codec)
    token_bytes = codec.byte_vocabulary.tokens
    assert b"".join(token_bytes[token] for token in tokens) == b"<s>[SUFFIX]b[PREFIX] a"


@pytest.mark.parametrize("names", [("fim_pre", "fim_suf", "fim_mid"), ("prefix", "suffix", "middle")])
def test_a_gguf_may_name_tokens_of_any_spelling(tmp_path, names):
    spellings = ["<a>", "<b>", "<c>"]
    assert read_infill_format(header(tmp_path / "unnamed.gguf", spellings)) is None
    named = header(tmp_path / "named.gguf", spellings, dict(zip(names, spellings, strict=True)))
    assert read_infill_format(named) == InfillFormat(0, 1, 2)
