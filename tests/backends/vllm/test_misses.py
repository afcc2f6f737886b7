"""Tests how the tokens that missed are put down to causes, given that vLLM hits in whole blocks."""

import asyncio
from types import SimpleNamespace

import pytest

from preheat.backends.vllm.prompts import PromptReader, engine_prompt
from preheat.cache import LookupResult, WriteOptions
from preheat.chat import GenerationRequest


@pytest.mark.parametrize("loss", ["expired", "evicted"])
def test_what_the_tiers_have_dropped_is_blamed_only_for_whole_blocks_that_vllm_lacks_too(loss):
    reader = PromptReader(None, SimpleNamespace(hit_tokens=16), 4096)
    prompt = engine_prompt(GenerationRequest([]), range(650), None, WriteOptions())

    def lost(cached):
        return asyncio.run(reader.diagnose(prompt, LookupResult({}, 650, loss), cached))[0]

    assert lost(640) == {"recomputed": 10}
    assert lost(624) == {loss: 26}
