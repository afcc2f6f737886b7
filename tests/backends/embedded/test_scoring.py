"""Compares the logprobs of a prompt's own tokens with those of transformers, whatever the engine does meanwhile."""

import numpy as np
import pytest

from preheat.backends.embedded.chunking import MIN_CHUNK_TOKENS
from preheat.devices import open_device
from preheat.errors import OutOfDeviceMemory
from tests.support.engine import EngineRig, Reference
from tests.support.models import FAMILIES

CPU = open_device("cpu")


def test_each_device_scores_a_prompt_beside_a_reply(device):
    reference = Reference("qwen3")
    rig = EngineRig("qwen3", device)
    replying = reference.submit(rig, 15, reply=3, tenant="b")
    rig.engine.step()
    scores = reference.scores()
    rig.submit(reference.tokens, scores=scores)
    rig.run()
    reference.check_scores(scores)
    reference.check(replying)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_cached_prompt_is_scored_in_small_chunks_and_stays_cached(family):
    reference = Reference(family)
    rig = EngineRig(family, CPU, max_batch_tokens=37)
    rig.answer(reference.tokens)
    scores = reference.scores()
    scored = rig.submit(reference.tokens, scores=scores)
    rig.run()
    reference.check_scores(scores)
    reference.check(scored)
    assert (scored.prefilled.usage.cached, scored.prefilled.usage.written) == (0, 0)
    assert rig.answer(reference.tokens).prefilled.usage.cached == len(reference.tokens)


@pytest.mark.parametrize("family", ["qwen3", "qwen3.5", "gemma4"])
@pytest.mark.parametrize("meanwhile", ["cached whole", "evicted"])
def test_a_preempted_prompt_goes_on_from_its_last_score(family, meanwhile):
    reference = Reference(family)
    rig = EngineRig(family, CPU, max_batch_tokens=50)
    if meanwhile == "cached whole":
        rig.answer(reference.tokens)
    scores = reference.scores()
    sequence = rig.submit(reference.tokens, scores=scores)
    rig.engine.step()
    rig.engine.step()
    assert scores.position == 100
    rig.scheduler.preempt(sequence)
    if meanwhile == "evicted":
        rig.cache.purge(None)
    computed_before = rig.runner.computed_tokens
    rig.run()
    reference.check_scores(scores)
    assert rig.runner.computed_tokens - computed_before == (150 if meanwhile == "evicted" else 50)


def test_scoring_holds_few_logits_and_takes_little_of_a_step_in_which_another_tenant_decodes(monkeypatch):
    logit_rows = []
    score = CPU.score
    monkeypatch.setattr(CPU, "score", lambda logits, *rest: logit_rows.append(len(logits)) or score(logits, *rest))
    reference = Reference("qwen3")
    reference.tokens *= 6
    rig = EngineRig("qwen3", CPU, pages=128, max_batch_tokens=512)
    scores = reference.scores()
    rig.submit(reference.tokens, scores=scores)
    replying = rig.submit([7] * 200, [7] * 5, tenant="b")
    positions = []
    for _ in range(5):
        rig.engine.step()
        positions.append(scores.position)
    assert replying.decoder.ending
    assert set(np.diff(positions)) == {MIN_CHUNK_TOKENS}
    rig.run()
    assert (sum(logit_rows), max(logit_rows)) == (len(reference.tokens) - 1, 64)


def test_a_prompt_whose_logits_find_no_memory_fails_alone(monkeypatch):
    def fail(*_):
        raise OutOfDeviceMemory("injected")

    monkeypatch.setattr(CPU, "score", fail)
    reference = Reference("qwen3")
    rig = EngineRig("qwen3", CPU)
    scored = rig.submit(reference.tokens, scores=reference.scores())
    other = reference.submit(rig, 127, reply=3, tenant="b")
    rig.run()
    assert scored.decoder.last_event.code == "out_of_memory"
    reference.check(other)
