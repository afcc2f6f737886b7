"""What the largest models hold on the device, at their published shapes, over a store that only counts."""

from types import SimpleNamespace

import numpy as np
import pytest

from preheat.backends.embedded.allocation import state_kind
from preheat.backends.embedded.checkpoint_plan import CheckpointPlan
from preheat.backends.embedded.engine import Engine, Progress
from preheat.backends.embedded.outbox import Outbox
from preheat.backends.embedded.scheduler import Scheduler
from preheat.backends.embedded.sequence import EngineSequence
from preheat.backends.embedded.store_size import split_budget
from preheat.cache import PrefixCache
from preheat.cache.context import CacheContext
from preheat.cache.tiers.ram import RamTier
from preheat.devices.batch import ModelOutput, PendingOutput
from preheat.errors import StartupError
from preheat.frontend.landmarks import PromptLandmarks
from preheat.identity import CacheScope, derive_namespace
from preheat.kv_layout import NULL_PAGE, PAGE_SIZE, pages_for
from preheat.kv_spec import AttentionSpec, CacheSpec, ConvolutionSpec, DeltaNetSpec
from preheat.utils.units import GIB, KIB, MIB
from tests.support.engine import IDENTITY, ScriptedReply

WINDOW = 1024
SLIDING = AttentionSpec(32, 16, 256, window=WINDOW, keeps_only_window=True)
GEMMA_4_31B = CacheSpec((*[SLIDING] * 5, AttentionSpec(32, 4, 512)) * 10)
QWEN_3_5_27B = CacheSpec((*[DeltaNetSpec(4, 16, 48, 128, 128)] * 3, AttentionSpec(24, 4, 256)) * 16)
LFM2_1_2B = CacheSpec((*[ConvolutionSpec(3, 2048)] * 10, *[AttentionSpec(32, 8, 64)] * 6))
FLOAT16_BYTES = 2


class CountingRig:
    """A real engine and cache, whose store has no memory and whose steps compute nothing."""

    def __init__(self, spec, budget, runs_ahead=False, ram=0):
        def do_nothing(*_):
            pass

        size = split_budget(spec, budget, FLOAT16_BYTES, 64)
        windows = SimpleNamespace(pages=size.window_pages, copy_page=do_nothing) if spec.windows else None
        moves = dict.fromkeys(["copy_page", "copy_state", "zero_state"], do_nothing)
        store = SimpleNamespace(pages=size.pages, states=size.states, windows=windows, **moves)
        context = CacheContext()
        self.cache = PrefixCache(context, [RamTier(context, ram)] if ram else [])
        self.pool = self.cache.add_pool(
            store, spec.page_bytes(), spec.row_layout, state_kind(store, spec, FLOAT16_BYTES)
        )
        self.runs_ahead = runs_ahead
        self.scheduler = Scheduler(self.cache, self.pool, max_batch_tokens=4096, max_sequences=64)
        self.engine = Engine(self, self.scheduler, Outbox())
        self.most_bytes = 0

    def submit(self, batch):
        """Stands in for the runner's method. It notes the bytes held, and checks each window's pages."""
        self.most_bytes = max(self.most_bytes, self.cache.usage()["device"].bytes)
        for chunk in batch.chunks:
            if chunk.window_table:
                seen = chunk.window_table[max(chunk.start + 1 - WINDOW, 0) // PAGE_SIZE : pages_for(chunk.end)]
                assert NULL_PAGE not in seen
                assert len(chunk.window_table) >= pages_for(chunk.end)
        rows = np.zeros((len(batch.logit_rows), 1), np.float32)
        return PendingOutput(lambda: ModelOutput(rows, rows))

    def add(self, prompt, reply_tokens, landmarks=PromptLandmarks()):
        namespace = derive_namespace(IDENTITY, CacheScope("a"))
        plan = CheckpointPlan(len(prompt), landmarks)
        sequence = EngineSequence(prompt, namespace, ScriptedReply([5] * reply_tokens), checkpoints=plan)
        self.scheduler.add(sequence)
        return sequence

    def answer(self, *request):
        sequence = self.add(*request)
        while self.engine.step() != Progress.IDLE:
            pass
        return sequence


@pytest.mark.parametrize(("budget", "runs_ahead"), [(4 * GIB, False), (64 * GIB, False), (64 * GIB, True)])
def test_gemmas_long_prompt_holds_at_most_twice_its_global_kv_and_one_window(budget, runs_ahead):
    rig = CountingRig(GEMMA_4_31B, budget, runs_ahead)
    prompt = list(range(20_000))
    landmarks = PromptLandmarks(system_length=3001, transient_tokens=4, keeps_reply=False)
    rig.answer(prompt, 500, landmarks)
    limit = 2 * 20_000 * 80 * KIB + WINDOW * 800 * KIB
    assert 20_000 * 80 * KIB < rig.cache.usage()["device"].bytes <= limit
    assert rig.most_bytes <= limit
    assert rig.answer([*prompt[:-4], 7, 7], 1).prefilled.usage.cached == 19_996
    assert rig.answer([*prompt[:3001], 7, 7], 1).prefilled.usage.cached == 3001


def test_a_short_chat_holds_only_its_own_window_pages():
    rig = CountingRig(GEMMA_4_31B, 4 * GIB)
    rig.answer(list(range(40)), 8)
    assert rig.most_bytes == rig.cache.usage()["device"].bytes == 48 * (80 + 800) * KIB


def test_a_large_checkpoint_that_serves_only_an_exact_repeat_is_not_offloaded():
    rig = CountingRig(QWEN_3_5_27B, 5 * GIB, ram=64 * GIB)
    rig.pool.advance_offload = lambda **_: False
    sequence = rig.add(list(range(2000)), 5, PromptLandmarks(1000, transient_tokens=2, keeps_reply=False))
    while not sequence.decoder.ending:
        rig.engine.step()
    states = rig.pool.state_pool
    is_deferred = {held.position: held in states.deferred for held in states.table.locations.values()}
    assert is_deferred == {1000: True, 1998: True, 2000: False, 2004: False}
    assert [held for held in states.table.locations.values() if held in states.offload] == []


@pytest.mark.parametrize(("spec", "budget"), [(QWEN_3_5_27B, 5 * GIB), (GEMMA_4_31B, 6 * GIB)])
def test_an_agents_loop_at_a_real_shape_never_waits_and_offloads_only_a_few_checkpoints(spec, budget):
    rig = CountingRig(spec, budget, ram=64 * GIB)
    offloaded = set()
    rig.pool.offload.add = lambda path: None
    rig.pool.state_pool.offload.add = lambda checkpoint: offloaded.add(checkpoint.position)
    history = list(range(12_000))
    for turn in range(12):
        sequence = rig.add([*history, 8, 9], 100, PromptLandmarks(11_000, transient_tokens=2))
        while not sequence.decoder.ending:
            assert rig.engine.step() == Progress.WORKED
        assert not turn or sequence.prefilled.usage.cached == len(history) - 301
        history = [*sequence.tokens, *[turn] * 300]
    assert offloaded == {11_000}


@pytest.mark.parametrize(
    ("spec", "budget", "states", "min_tokens"),
    [(QWEN_3_5_27B, 5 * GIB, 13, 49_000), (GEMMA_4_31B, 4 * GIB, 0, 20_000), (LFM2_1_2B, 4 * GIB, 3340, 300_000)],
)
def test_the_budget_pays_for_the_states_and_the_pages_together(spec, budget, states, min_tokens):
    size = split_budget(spec, budget, FLOAT16_BYTES, 64)
    assert (size.states, size.pages * PAGE_SIZE >= min_tokens) == (states, True)
    assert 0 <= budget - size.state_bytes(spec, FLOAT16_BYTES) - size.pages * spec.page_bytes() < spec.page_bytes()


@pytest.mark.parametrize(
    ("spec", "cause"), [(QWEN_3_5_27B, "2 recurrent states take"), (GEMMA_4_31B, "the sliding window takes")]
)
def test_a_budget_with_no_room_for_one_sequences_state_is_refused(spec, cause):
    with pytest.raises(StartupError, match=f"too small: {cause}.*Raise --device-cache"):
        split_budget(spec, 256 * MIB, FLOAT16_BYTES, 64)
