"""Measures what explaining and recording its miss adds to a warm request, with no engine.

It times all that the server does for the record: hashing the prompt, locating the difference, and entering the miss.
The server does the locating beside the prefill, so a request waits for no more than this.
"""

import argparse
import asyncio
import random
import time
from statistics import median

from preheat.cache import LookupResult
from preheat.chat import Conversation, GenerationRequest, Message, Role, Source, TextPart
from preheat.frontend.engine_request import EngineRequest
from preheat.frontend.input_processor import InputProcessor
from preheat.frontend.misses import MissDiagnosis, prompt_key
from preheat.frontend.text_model import TEXT_FILES, read_text_model
from preheat.identity import CacheScope, ModelIdentity
from preheat.telemetry.misses import Miss, MissRecord
from preheat.utils.hub import find_model
from preheat.utils.tokens import common_prefix

_SCOPE = CacheScope("benchmark")
_WORDS = ["the", "pump", "must", "be", "primed", "before", "it", "is", "started", "and", "checked", "after"]
_TURNS = 40
_TURN_WORDS = 50
_REPEATS = 200


def prose(words: int, seed: object) -> str:
    chosen = random.Random(str(seed)).choices(_WORDS, k=words)
    return "\n".join(" ".join(chosen[start : start + 12]) for start in range(0, words, 12))


def conversation_of(turns: list[tuple[Role, str]]) -> Conversation:
    messages = [
        Message(role, text, text_parts=(TextPart(0, len(text), Source(f"messages[{index}].content")),))
        for index, (role, text) in enumerate(turns)
    ]
    return Conversation(tuple(messages))


def look_up(sent: EngineRequest, cached: EngineRequest) -> LookupResult:
    """Returns what the cache would find of one prompt, if it held only the other."""
    shared = common_prefix(sent.tokens, cached.tokens)
    other_continuation = tuple(cached.tokens[shared : shared + LookupResult.OTHER_TOKENS])
    return LookupResult({"device": shared}, shared, other_continuation=other_continuation)


async def time_record(
    processor: InputProcessor, sent: EngineRequest, lookup: LookupResult
) -> tuple[float, Miss | None]:
    """Returns the median seconds that one request's record takes, and the miss that it holds."""
    record = MissRecord(max_age=3600)
    length = len(sent.tokens)
    times = []
    for number in range(_REPEATS):
        started = time.perf_counter()
        lost, divergence = await MissDiagnosis(processor, sent, may_block=False).result(lookup, length, lookup.cached)
        miss = Miss.of(f"req_{number}", _SCOPE, "model", length, lost, divergence)
        record.record(_SCOPE.tenant, f"req_{number}", miss, prompt_key(sent), is_final=True)
        times.append(time.perf_counter() - started)
    return median(times), miss


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="its tokenizer and template")
    parser.add_argument("--system-words", type=int, default=16_000)
    arguments = parser.parse_args()
    text_model = read_text_model(find_model(arguments.model, TEXT_FILES))
    processor = InputProcessor(text_model, ModelIdentity(bytes(32), 1, "f16", range(1), ""), context=10**7)

    def tokenized(turns: list[tuple[Role, str]]) -> EngineRequest:
        return processor.process(GenerationRequest([conversation_of(turns)]), _SCOPE)[0]

    system: tuple[Role, str] = ("system", prose(arguments.system_words, "system"))
    turns: list[tuple[Role, str]] = [
        ("assistant" if number % 2 else "user", prose(_TURN_WORDS, number)) for number in range(_TURNS + 1)
    ]
    history = [system, *turns]
    cases = {
        "an exact repeat": history,
        "a next turn": [*history, ("assistant", "Yes."), ("user", "And then?")],
        "a turn whose last reply has changed": [*history[:-2], ("assistant", "No."), history[-1]],
        "a new conversation on the system prompt": [system, ("user", "What comes first?")],
        "a line near the system prompt's end has changed": [
            ("system", f"{system[1][:-200]}1{system[1][-200:]}"),
            turns[0],
        ],
    }
    cached = tokenized(history)
    for name, case in cases.items():
        sent = tokenized(case)
        seconds, miss = await time_record(processor, sent, look_up(sent, cached))
        found = f"{miss.reason} {miss.place or ''}" if miss else "no miss"
        print(f"{name}: {seconds * 1000:.2f} ms for {len(sent.tokens):,} tokens ({found.strip()})")


if __name__ == "__main__":
    asyncio.run(main())
