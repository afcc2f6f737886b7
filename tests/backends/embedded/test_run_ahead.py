"""The engine submits a step before it reads the last one's tokens, and recovers when a step finds no memory."""

import random
from contextlib import suppress

import numpy as np
import pytest

from preheat.backends.embedded.engine import Progress
from preheat.backends.embedded.sequence import EngineSequence
from preheat.devices import open_device
from preheat.devices.base import Launcher
from preheat.devices.batch import Batch, PendingOutput, SamplingStep, pending_token
from preheat.errors import OutOfDeviceMemory
from preheat.frontend.engine_request import SequenceFinished
from preheat.identity import CacheScope, derive_namespace
from tests.support.engine import IDENTITY, EngineRig, Reference
from tests.support.models import HYBRID
from tests.support.needs import CUDA

CPU = open_device("cpu")
GREEDY = SamplingStep(250)


def tokens(count, seed=0):
    return random.Random(seed).choices(range(250), k=count)


class GreedyReply:
    """Stands in for a `SequenceDecoder`. It ends after so many tokens, without letting the engine know beforehand."""

    sampling_step = GREEDY

    def __init__(self, length):
        self.length = length
        self.tokens = []
        self.ending = None
        self.last_event = None

    @property
    def following_sampling_step(self):
        return GREEDY if self.tokens else None

    def advance(self, result, prefilled):
        self.tokens.append(result if isinstance(result, int) else int(result[:250].argmax()))
        if len(self.tokens) == self.length:
            self.ending = SequenceFinished("stop", self.length)
        return self.tokens[-1]

    def emit(self, event):
        self.last_event = event


class EagerLauncher(Launcher):
    """Computes each step on the CPU as soon as it is submitted, which keeps the order that a card's stream would."""

    runs_ahead = True

    def __init__(self, launcher):
        self.max_tokens = float("inf")
        """A step with more tokens than this runs out of memory."""
        self._launcher = launcher
        self._sampled = {}

    def submit(self, batch):
        if len(batch.tokens) > self.max_tokens:
            raise OutOfDeviceMemory("injected")
        output = self._launcher.submit(self._with_sampled_tokens(batch)).result()
        sampled = [int(logits[:250].argmax()) for logits in output.results]
        self._sampled = {pending_token(row): token for row, token in enumerate(sampled)}
        return PendingOutput(lambda: output._replace(results=sampled))

    def submit_all_rows(self, batch):
        hidden_states = self._launcher.submit_all_rows(self._with_sampled_tokens(batch))()
        self._sampled = {}
        return lambda: hidden_states

    def _with_sampled_tokens(self, batch):
        chunks = [
            chunk._replace(tokens=[self._sampled[token] if token < 0 else token for token in chunk.tokens])
            for chunk in batch.chunks
        ]
        return Batch(chunks)


@pytest.fixture
def eager_cpu(monkeypatch):
    """Returns a CPU device that runs ahead. Its `latest` is the launcher that it made last."""
    device = open_device("cpu")
    real_launcher = device.launcher

    def launcher(model, store):
        device.latest = EagerLauncher(real_launcher(model, store))
        return device.latest

    monkeypatch.setattr(device, "launcher", launcher)
    return device


def submit(rig, prompt, length, tenant="a"):
    sequence = EngineSequence(prompt, derive_namespace(IDENTITY, CacheScope(tenant)), GreedyReply(length))
    rig.scheduler.add(sequence)
    return sequence


def assert_as_if_alone(sequence, family="qwen3"):
    """Asserts that a sequence got the tokens that it gets in an empty engine that runs one step at a time."""
    rig = EngineRig(family, CPU)
    alone = submit(rig, sequence.tokens[: sequence.prompt_length], sequence.decoder.length)
    rig.run()
    assert sequence.decoder.tokens == alone.decoder.tokens


def test_a_step_is_submitted_before_the_last_ones_token_is_read_but_a_first_token_never_waits(eager_cpu):
    rig = EngineRig("qwen3", eager_cpu)
    sequence = submit(rig, tokens(20), 5)
    progress = []
    for _ in range(6):
        rig.engine.step()
        progress.append((rig.runner.computed_tokens, len(sequence.decoder.tokens)))
    assert progress == [(20, 1), (21, 1), (22, 2), (23, 3), (24, 4), (25, 5)]
    rig.run()
    assert_as_if_alone(sequence)


@pytest.mark.parametrize("family", ["qwen3", "lfm2"])
def test_a_prompt_is_scored_beside_a_reply_that_runs_ahead(eager_cpu, family):
    rig = EngineRig(family, eager_cpu)
    replying = submit(rig, tokens(20), 12)
    for _ in range(3):
        rig.engine.step()
    assert replying.in_flight
    reference = Reference(family)
    scores = reference.scores()
    rig.scheduler.add(EngineSequence(reference.tokens, replying.namespace, GreedyReply(3), scores=scores))
    rig.run()
    reference.check_scores(scores)
    assert_as_if_alone(replying, family)


def test_the_step_too_many_is_not_cached(eager_cpu):
    rig = EngineRig("qwen3", eager_cpu)
    first = submit(rig, tokens(20), 5)
    rig.run()
    # The step too many stored the KV of the reply's last token, where this prompt has another.
    second = submit(rig, [*first.tokens[:-1], (first.tokens[-1] + 1) % 250, 7], 5)
    rig.run()
    assert second.prefilled.usage.cached == 24
    assert_as_if_alone(second)


@pytest.mark.parametrize(("family", "reply_end"), [(HYBRID, 25), ("qwen3.5", 25), ("gemma4", 24)])
def test_a_checkpoint_at_the_replys_end_allows_for_the_step_too_many(eager_cpu, family, reply_end):
    rig = EngineRig(family, eager_cpu)
    first = submit(rig, tokens(20), 5)
    rig.run()
    assert rig.runner.computed_tokens == 25
    second = submit(rig, [*first.tokens, 7], 5)
    rig.run()
    assert second.prefilled.usage.cached == reply_end
    assert_as_if_alone(second, family)


@pytest.mark.parametrize(("seed", "family"), list(enumerate(["qwen3"] * 6 + ["qwen3.5", "gemma4"])))
def test_random_traffic_in_a_tiny_pool_gets_the_tokens_that_it_would_alone(eager_cpu, seed, family):
    rng = random.Random(seed)
    rig = EngineRig(family, eager_cpu, pages=9, max_batch_tokens=24, max_sequences=5, states=6, window_pages=10)
    sequences = []
    for _ in range(30):
        earlier = (
            rng.choice(sequences).tokens[:70] if sequences and rng.random() < 0.5 else tokens(70, rng.randrange(2))
        )
        prompt = [*earlier[: rng.randint(1, 70)], *tokens(rng.choice([0, 0, 9]), 5)]
        sequences.append(submit(rig, prompt, rng.randint(1, 30), rng.choice("ab")))
        if rng.random() < 0.2:
            rng.choice(sequences).cancelled = True
        for _ in range(rng.randrange(8)):
            rig.engine.step()
    rig.run()
    assert rig.scheduler.preemptions
    for sequence in sequences:
        if not sequence.cancelled:
            assert_as_if_alone(sequence, family)


@pytest.mark.parametrize("device", [CUDA], indirect=True)
def test_the_card_takes_pending_tokens_from_the_step_before(device):
    rig = EngineRig("qwen3", device)
    sequences = []
    for seed, length in enumerate([3, 9, 6]):
        sequences.append(submit(rig, tokens(14, seed), length))
        rig.engine.step()
    rig.run()
    assert rig.runner.computed_tokens > 3 * 14 + 2 + 8 + 5, "no sequence had a step too many"
    for sequence in sequences:
        assert_as_if_alone(sequence)


def test_a_step_that_finds_no_memory_is_tried_again_with_less_prefill(eager_cpu, caplog):
    rig = EngineRig("qwen3", eager_cpu)
    decoding = submit(rig, tokens(5), 20)
    for _ in range(3):
        rig.engine.step()
    eager_cpu.latest.max_tokens = 20
    long = submit(rig, tokens(200, seed=1), 3)
    rig.run()
    assert_as_if_alone(decoding)
    assert_as_if_alone(long)
    assert "0 requests fail" in caplog.text


def test_where_no_step_can_shrink_the_tenant_with_the_most_sequences_loses_one(eager_cpu):
    rig = EngineRig("qwen3", eager_cpu)
    sequences = [submit(rig, tokens(5, seed), 9, tenant) for seed, tenant in enumerate("aaab")]
    for _ in range(3):
        rig.engine.step()
    eager_cpu.latest.max_tokens = 3
    rig.run()
    assert sequences.pop(2).decoder.last_event.code == "out_of_memory"
    for sequence in sequences:
        assert_as_if_alone(sequence)


def test_one_tenants_long_prompt_that_finds_no_memory_fails_no_sequence_of_a_hybrid_model(eager_cpu):
    rig = EngineRig("qwen3.5", eager_cpu)
    decoding = submit(rig, tokens(5), 9)
    for _ in range(3):
        rig.engine.step()
    eager_cpu.latest.max_tokens = 20
    long = submit(rig, tokens(60, seed=1), 2, tenant="b")
    rig.run()
    assert_as_if_alone(decoding, "qwen3.5")
    assert_as_if_alone(long, "qwen3.5")


@pytest.mark.parametrize("room", [{"max_sequences": 2}, {"pages": 3}])
def test_a_hybrid_models_sequence_that_is_preempted_in_decode_computes_no_token_twice(eager_cpu, room):
    rig = EngineRig("qwen3.5", eager_cpu, **room)
    sequences = [submit(rig, tokens(5, seed), 14) for seed in range(2)]
    for _ in range(9):
        rig.engine.step()
    if "max_sequences" in room:
        sequences.append(submit(rig, tokens(5, seed=2), 2, tenant="b"))
    rig.run()
    assert rig.scheduler.preemptions
    assert rig.runner.computed_tokens <= sum(len(sequence.tokens) for sequence in sequences)
    assert_as_if_alone(sequences[1], "qwen3.5")


def test_a_hybrid_models_step_that_finds_no_memory_fails_and_leaves_no_checkpoint(eager_cpu):
    rig = EngineRig(HYBRID, eager_cpu)
    failed = submit(rig, tokens(20), 9)
    for _ in range(3):
        rig.engine.step()
    eager_cpu.latest.max_tokens = 0
    while rig.engine.step() == Progress.WORKED:
        pass
    assert failed.decoder.last_event.code == "out_of_memory"
    eager_cpu.latest.max_tokens = np.inf
    again = submit(rig, failed.tokens, 4)
    rig.run()
    assert again.prefilled.usage.cached == 20
    assert_as_if_alone(again, HYBRID)


@pytest.mark.parametrize("device", [CUDA], indirect=True)
def test_a_card_that_is_really_full_fails_a_request_and_then_works_again(device):
    if device.context.is_interpreted:
        pytest.skip("this needs an NVIDIA card")
    import torch

    rig = EngineRig("qwen3", device)
    ballast = []
    try:
        device.release_unused_memory()
        torch.cuda.set_per_process_memory_fraction(1e-9)
        for size in (1 << 20, 512):
            with suppress(torch.OutOfMemoryError):
                while True:
                    ballast.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
        failed = submit(rig, tokens(100), 5)
        rig.run()
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert failed.decoder.last_event.code == "out_of_memory"
    later = submit(rig, tokens(100), 5)
    rig.run()
    assert_as_if_alone(later)
