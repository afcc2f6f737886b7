"""Tests that text which has piled up is read as its tokens would have been one by one, in fewer events."""

import random

import pytest

from preheat.chat import GenerationRequest, OutputConstraint, Tool
from preheat.events import ArgumentsDelta, ChoiceEnded, ReasoningDelta, TextDelta, ToolCallStarted
from preheat.frontend.engine_request import EngineRequest, SequenceFinished, TextChunk, TextRun
from preheat.frontend.output_processor import OutputProcessor
from preheat.text.formats.declared.template import ResponseTemplate
from preheat.text.formats.framing import FRAMINGS, Framing
from preheat.text.tool_format import ToolFormat
from tests.support.templates import response_template

THINKING = ToolFormat(framing=Framing(("<think>", "</think>")))
CALL = '<tool_call>\n{"name": "f", "arguments": {"a": "b > c"}}\n</tool_call>'


def processor_for(tool_format, starts_in_reasoning=False):
    request = GenerationRequest(["Hello"], constraint=OutputConstraint((Tool("f"),)))
    prompt = "<|im_start|>assistant\n"
    return OutputProcessor(
        0,
        EngineRequest(request, [0], None, None, tool_format, rendered=prompt, starts_in_reasoning=starts_in_reasoning),
    )


def cut(sequence, rng, longest):
    """Yields a sequence in slices of random lengths."""
    start = 0
    while start < len(sequence):
        end = start + rng.randint(1, longest)
        yield sequence[start:end]
        start = end


def as_chunks(pieces):
    return [TextChunk(piece, tokens) for tokens, piece in enumerate(pieces, 1)]


def outcome(processor, outputs):
    """Returns a reply's events, with each character of a text by itself, and its counts of tokens."""
    events = [event for output in outputs for event in processor.read(output)]
    events += processor.read(SequenceFinished("stop", processor.tokens + 1))
    spelled_out = []
    for event in events:
        if isinstance(event, ChoiceEnded):
            spelled_out.append(event)
        elif isinstance(event, ToolCallStarted):
            spelled_out.append((event.index, event.name))
        else:
            spelled_out += [(type(event), getattr(event, "index", None), character) for character in event.text]
    return spelled_out, processor.tokens, processor.reasoning_tokens


def check_random_replies(tool_format, count):
    rng = random.Random(0)
    fragments = [*tool_format.framing.spellings, CALL, "<tool_call>", "some words", " ", "\n", "1 > 0"]
    opener, _ = tool_format.framing.reasoning or ("", "")
    for _ in range(count):
        reply = rng.choice([opener, ""]) + "".join(rng.choices(fragments, k=rng.randrange(10)))
        chunks = as_chunks(cut(reply, rng, 6))
        runs = map(TextRun, cut(chunks, rng, 8))
        starts_in_reasoning = bool(opener) and rng.random() < 0.3
        one_by_one = outcome(processor_for(tool_format, starts_in_reasoning), chunks)
        assert outcome(processor_for(tool_format, starts_in_reasoning), runs) == one_by_one, reply


@pytest.mark.parametrize("framing", [Framing(), THINKING.framing, *FRAMINGS.values()], ids=["none", "tags", *FRAMINGS])
def test_runs_give_the_same_text_calls_and_counts_as_single_tokens(framing):
    check_random_replies(ToolFormat(framing=framing), 100)


def test_runs_give_the_same_as_single_tokens_under_a_response_template():
    declared = ResponseTemplate.load(response_template("qwen3"), str)
    check_random_replies(ToolFormat(framing=THINKING.framing, declared=declared), 50)


def test_a_run_gives_one_delta_for_each_part_of_the_reply_that_it_holds():
    processor = processor_for(THINKING)
    pieces = ["<think>", "H", "m.", "</think>", "S", "o.", *CALL, *CALL]
    reasoning, text, _, first_arguments, _, second_arguments = processor.read(TextRun(as_chunks(pieces)))
    assert (reasoning, text) == (ReasoningDelta(0, "Hm."), TextDelta(0, "So."))
    assert [first_arguments, second_arguments] == [ArgumentsDelta(0, index, '{"a": "b > c"}') for index in (0, 1)]
    assert (processor.tokens, processor.reasoning_tokens) == (len(pieces), 4)
