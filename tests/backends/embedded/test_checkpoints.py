"""The checkpoints of recurrent state and of sliding windows, on the device and in the tiers below it."""

import random
import time
from collections import Counter
from contextlib import closing

import numpy as np
import pytest

from preheat.backends.embedded.checkpoint_plan import CheckpointPlan
from preheat.cache import CostModel, Lease, Pin, PrefixCache, Retention, WriteOptions
from preheat.cache.context import CacheContext
from preheat.cache.device import state_kinds
from preheat.cache.index.labels import PartLabel
from preheat.cache.purge_marks import PurgeMarks
from preheat.cache.snapshot.folder import load
from preheat.cache.tiers.shared.tier import SharedTier
from preheat.cache.tiers.shared.valkey_store import ValkeyStore
from preheat.devices import open_device
from preheat.frontend.landmarks import PromptLandmarks
from preheat.identity import STATE_MARK, CacheScope, derive_namespace
from preheat.utils.tokens import pack_tokens
from tests.support.chat import ask, cached, explain, fresh_key, prompt_tokens, text, user, words
from tests.support.engine import IDENTITY, EngineRig, Reference, rig_with_disk
from tests.support.models import CHECKPOINTED, HYBRID, altered
from tests.support.server import Server
from tests.support.stores import Valkey
from tests.support.templates import makers_template

CPU = open_device("cpu")
RECURRENT = "qwen3.5"
WINDOWED = "gemma4"
both_kinds = pytest.mark.parametrize("family", [RECURRENT, WINDOWED])
SMALLEST = {"states": 2, "window_pages": 6}


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    """Makes a tiny model's checkpoint two or three parts. Those of a recurrent state need padding."""
    monkeypatch.setattr(state_kinds, "PART_BYTES", 5000)


def cached_tokens(rig, family, prompt, reply=1, checkpoints=(), write_options=WriteOptions()):
    """Runs a prefix of the family's reference, checks its logits, and returns how many of its tokens were cached."""
    reference = Reference(family)
    sequence = reference.submit(rig, prompt, reply)
    sequence.checkpoints.positions = set(checkpoints)
    sequence.write_options = write_options
    rig.run()
    reference.check(sequence)
    return sequence.prefilled.usage.cached


def positions_on_device(rig, tenant="a"):
    return sorted(held.position for held in rig.pool.state_pool.table.locations.values() if held.tenant == tenant)


def part_files(folder):
    """Returns the files of the checkpoints' parts, by the checkpoint's position and the part's number."""
    runs = {path: load(path).run for path in folder.glob("*/*.snapshot")}
    labels = {path: PartLabel.unpack(run.tokens) for path, run in runs.items() if PartLabel.is_part(run.tokens)}
    return {(runs[path].token_start + label.tail_length, label.number): path for path, label in labels.items()}


@both_kinds
def test_a_repeat_runs_no_layer_and_a_branch_between_checkpoints_resumes_from_the_one_before(family):
    rig = EngineRig(family, CPU)
    cached_tokens(rig, family, 127, reply=9, checkpoints=[21, 48, 101])
    rows = rig.runner.computed_tokens
    assert (cached_tokens(rig, family, 127), rig.runner.computed_tokens) == (127, rows)
    assert [cached_tokens(rig, family, prompt, reply) for prompt, reply in [(100, 1), (37, 1), (140, 5)]] == [
        48,
        21,
        135,
    ]


@pytest.mark.parametrize(("family", "steps"), [(RECURRENT, 3), (WINDOWED, 1)])
def test_only_recurrent_state_cuts_a_prefill_at_its_checkpoints(family, steps):
    rig = EngineRig(family, CPU)
    sequence = rig.submit(range(100))
    sequence.checkpoints = CheckpointPlan(100, PromptLandmarks(system_length=50, transient_tokens=2))
    for _ in range(steps):
        assert not sequence.decoder.logits
        rig.engine.step()
    assert positions_on_device(rig) == [50, 98, 100]


def test_a_turn_of_few_tokens_is_not_cut_since_computing_them_again_is_cheaper_than_a_step():
    def cuts(prompt_length, cached, known_tokens):
        plan = CheckpointPlan(prompt_length, PromptLandmarks(1000, transient_tokens=2))
        plan.place(cached, known_tokens, spacing=128, has_free_cuts=False, max_position=5000)
        return sorted(plan.positions)

    assert cuts(1200, cached=0, known_tokens=0) == [1000, 1198]
    assert cuts(1300, cached=1198, known_tokens=1198) == []
    assert cuts(1400, cached=1198, known_tokens=1298) == [1398]
    assert cuts(6000, cached=1000, known_tokens=3000) == [3000]


@pytest.mark.slow
@pytest.mark.parametrize("family", [*sorted(CHECKPOINTED), "qwen3-moe"])
def test_parts_from_ram_and_from_disk_give_the_reference_logits_on_each_device(family, device, tmp_path):
    Reference(family).check_from_lower_tiers(device, tmp_path)


@both_kinds
def test_checkpoints_outlive_a_restart_and_a_damaged_or_missing_part_gives_way_to_the_one_before(family, tmp_path):
    with rig_with_disk(family, CPU, tmp_path) as rig:
        cached_tokens(rig, family, 127, checkpoints=[41, 70])
    read_only = WriteOptions(Retention(durable=False))
    files = part_files(tmp_path)
    with rig_with_disk(family, CPU, tmp_path) as rig:
        assert (cached_tokens(rig, family, 127), rig.runner.computed_tokens) == (127, 0)
    files[127, 1].write_bytes(files[127, 1].read_bytes()[:-1] + b"!")
    with rig_with_disk(family, CPU, tmp_path) as rig:
        assert cached_tokens(rig, family, 140, write_options=read_only) == 70
    with rig_with_disk(family, CPU, tmp_path) as rig:
        files[70, 1].unlink()
        assert cached_tokens(rig, family, 140) == 41


@both_kinds
def test_a_stored_checkpoint_at_the_prompts_end_without_its_hidden_state_gives_way_to_the_one_before(family, tmp_path):
    with rig_with_disk(family, CPU, tmp_path) as rig:
        cached_tokens(rig, family, 127, checkpoints=[41, 64])
    with rig_with_disk(family, CPU, tmp_path) as rig:
        assert cached_tokens(rig, family, 64) == 41


@both_kinds
def test_a_stored_last_page_is_not_loaded_for_ever_where_the_device_has_a_longer_one(family, tmp_path):
    with rig_with_disk(family, CPU, tmp_path) as rig:
        rig.answer([1] * 20, [1] * 6)
        rig.submit([1] * 28).write_options = WriteOptions(Retention(durable=False))
        rig.run()
        sequence = rig.submit([1] * 25)  # This ends at the first reply's checkpoint, which has no hidden state.
        rig.engine.step()
        assert sequence.prefilled.usage.cached == 20


@both_kinds
def test_a_checkpoint_is_not_loaded_where_computing_is_faster(family, tmp_path):
    with rig_with_disk(family, CPU, tmp_path) as rig:
        cached_tokens(rig, family, 100)
    with rig_with_disk(family, CPU, tmp_path) as rig:
        rig.pool.cost_model = CostModel()
        rig.pool.cost_model.compute.record(1e12, 1)
        assert cached_tokens(rig, family, 127) == 0


@both_kinds
def test_a_prompt_waits_for_a_checkpoint_to_be_saved_before_it_takes_its_blocks(family, tmp_path):
    with rig_with_disk(family, CPU, tmp_path, max_sequences=1, **SMALLEST) as rig:
        prompts = [[first] * 70 for first in range(4)]
        for prompt in prompts:
            rig.submit(prompt)
        rig.run()
        assert [rig.answer([*prompt, 9]).prefilled.usage.cached for prompt in prompts] == [70] * 4


def test_a_prompt_that_preempts_its_overtaker_and_then_waits_for_an_offload_gets_the_room(tmp_path):
    with rig_with_disk(WINDOWED, CPU, tmp_path, pages=9, window_pages=6) as rig:
        [disk] = rig.cache.tiers
        disk.make_room = lambda *arguments: False  # So a checkpoint is queued again whenever it has been used.
        sequences = [rig.submit([1] * 20, [1] * 5), rig.submit([2] * 125), rig.submit([3] * 20, [3] * 12)]
        while not all(sequence.decoder.ending for sequence in sequences):
            rig.engine.step()
            assert rig.scheduler.preemptions <= 1
        assert rig.scheduler.preemptions


@both_kinds
def test_a_hit_counts_for_the_tier_that_had_the_checkpoint_though_the_device_had_the_pages(family, tmp_path):
    with rig_with_disk(family, CPU, tmp_path, **SMALLEST) as rig:
        for first in range(3):
            rig.answer([first] * 70)
        assert +Counter(rig.answer([0] * 71).prefilled.usage.hits) == {"disk": 70}


def test_an_exact_repeat_runs_no_layer_though_the_reply_had_to_evict_window_pages():
    rig = EngineRig(WINDOWED, CPU, window_pages=9)
    for first in range(2):
        sequence = rig.submit([first] * 28, [1] * 40)
        sequence.checkpoints = CheckpointPlan(28, PromptLandmarks(transient_tokens=2))
        rig.run()
    assert rig.answer([1] * 28).prefilled.usage.cached == 28


def test_a_prompt_is_not_looked_up_at_each_step_while_others_hold_every_recurrent_state(monkeypatch):
    rig = EngineRig(RECURRENT, CPU, states=2)
    rig.submit([1] * 5, [1] * 9)
    rig.engine.step()
    rig.submit([2] * 5)
    monkeypatch.setattr(rig.cache, "acquire", lambda *arguments, **options: pytest.fail("the prompt was looked up"))
    rig.engine.step()


@both_kinds
def test_no_state_is_moved_under_the_caches_lock(family, tmp_path):
    with rig_with_disk(family, CPU, tmp_path, **SMALLEST) as rig:
        calls = Counter()
        store = rig.store.windows or rig.store
        names = (
            ["read_pages", "write_pages", "copy_page"]
            if rig.store.windows
            else ["read_state", "write_state", "copy_state"]
        )
        for name in names:

            def watched(*arguments, name=name, method=getattr(store, name)):  # noqa: B008
                assert not rig.cache.context.lock._is_owned()
                calls[name] += 1
                return method(*arguments)

            setattr(store, name, watched)
        for prompt in ([1] * 70, [2] * 70, [3] * 70, [1] * 80):
            rig.answer(prompt)
        assert sorted(calls) == sorted(names)


@both_kinds
def test_retention_and_a_limit_on_cached_tokens_hold_for_checkpoints(family, tmp_path):
    with rig_with_disk(family, CPU, tmp_path) as rig:
        options = WriteOptions(Retention(durable=False), max_cached_tokens=50)
        cached_tokens(rig, family, 127, reply=3, checkpoints=[50, 70], write_options=options)
        assert positions_on_device(rig) == [50]
    assert not list(tmp_path.glob("*/*.snapshot"))


@both_kinds
def test_a_pinned_checkpoint_outlasts_newer_ones(family):
    rig = EngineRig(family, CPU, pages=256, states=4, window_pages=12)
    cached_tokens(rig, family, 100, checkpoints=[50], write_options=WriteOptions(pins=(Pin(50, 300),)))
    for first in range(8):
        rig.answer([first] * 60, [1, 2, 3])
    assert cached_tokens(rig, family, 127) == 50


@both_kinds
def test_one_tenants_traffic_leaves_anothers_checkpoint_and_keeps_within_its_quota(family):
    rig = EngineRig(family, CPU, pages=256, states=8, window_pages=20)
    cached_tokens(rig, family, 100)
    for first in range(12):
        rig.answer([first] * 60, [1, 2, 3], tenant="busy")
    assert cached_tokens(rig, family, 127) == 100
    rig.cache.set_quotas({"busy": 40_000})
    rig.answer([20] * 60, tenant="busy")
    assert 0 < rig.pool.state_pool.table.bytes_by_tenant["busy"] < rig.cache.usage("busy")["device"].bytes <= 40_000


@both_kinds
def test_a_tenant_gets_blocks_while_anothers_long_replies_hold_them_all(family):
    rig = EngineRig(family, CPU, pages=256, states=4, window_pages=13)
    long_replies = [rig.submit([first] * 60, [1] * 40, tenant="busy") for first in range(6)]
    for _ in range(5):
        rig.engine.step()
    assert len(rig.scheduler.running) < len(long_replies)
    reference = Reference(family)
    latecomer = reference.submit(rig, 127, reply=3)
    for _ in range(15):
        rig.engine.step()
    reference.check(latecomer)


def test_a_conversations_old_checkpoints_go_before_its_system_prompts_and_other_conversations():
    rig = EngineRig(RECURRENT, CPU, pages=256, states=8)
    rig.answer([9] * 60)
    tokens = [1] * 50
    for turn in range(10):
        tokens += [turn] * 3
        sequence = rig.submit(tokens)
        sequence.checkpoints = CheckpointPlan(len(tokens), PromptLandmarks(system_length=50))
        rig.run()
    assert rig.cache.usage()["device"].evictions
    assert rig.answer([9] * 61).prefilled.usage.cached == 60
    assert rig.answer([*[1] * 50, 99]).prefilled.usage.cached == 50


def test_a_checkpoint_where_prompts_keep_branching_outlasts_their_own():
    rig = EngineRig(RECURRENT, CPU, pages=256, states=4)
    document = [1] * 36
    hits = []
    for question in range(2, 7):
        hits.append(rig.answer([*document, *[question] * 20]).prefilled.usage.cached)
        rig.answer([question] * 5, [1, 2])
    assert hits == [0, 0, 36, 36, 36]


def test_parts_wait_for_a_tier_whose_queue_is_short(tmp_path):
    with rig_with_disk(RECURRENT, CPU, tmp_path) as rig:
        [disk] = rig.cache.tiers
        rig.submit([1] * 5)
        rig.engine.step()
        while rig.pool.offload:
            rig.pool.offload.advance(wait=True)
        disk._max_queued_bytes = 1
        disk._writer.submit(lambda: time.sleep(0.05))
        rig.run()
    assert sorted(part_files(tmp_path)) == [(5, 0), (5, 1), (5, 2)]


def check_blocks(rig):
    """Asserts that each block is free or has just the references of its holders, who are all of one tenant."""
    pool = rig.pool.state_pool
    running = []
    for sequence, hold in rig.scheduler.running.items():
        if not isinstance(hold, Lease):
            running += [(sequence.tenant, block) for block in (hold._checkpoint.blocks if hold._checkpoint else ())]
        elif rig.store.windows:
            running += [(sequence.tenant, page) for page in hold.state.window_table if page]
        else:
            running.append((sequence.tenant, hold.state.state_index))
    held = running + [(each.tenant, block) for each in pool.table.locations.values() for block in each.blocks]
    assert Counter(block for _, block in held) == pool.blocks._references
    assert sorted([*pool.blocks.free, *(block for _, block in set(held))]) == list(pool.kind.blocks)
    assert rig.store.windows or len(set(held)) == len(held), "a recurrent state is never shared"
    assert Counter(tenant for tenant, _ in set(running)) == pool.blocks.in_use
    block_counts = Counter(tenant for tenant, _ in set(held))
    assert {
        tenant: count * pool.kind.block_bytes for tenant, count in block_counts.items()
    } == pool.table.bytes_by_tenant


@pytest.mark.slow
@pytest.mark.parametrize("family", [HYBRID, RECURRENT, WINDOWED])
def test_random_traffic_on_tiny_budgets_loses_no_block_and_gives_cold_logits(family, tmp_path):
    rng = random.Random(0)
    options = {"pages": 20, "max_batch_tokens": 32, "states": 5, "window_pages": 12}
    with rig_with_disk(family, CPU, tmp_path, ram=60_000, **options) as rig:
        sequences = []
        for _ in range(80):
            prompt = []
            for _ in range(rng.randint(1, 5)):
                prompt += [rng.randrange(3)] * 13
            sequence = rig.submit(prompt, [rng.randrange(3)] * rng.randint(1, 12), rng.choice("ab"))
            sequence.checkpoints.positions = set(range(13, len(prompt), 26))
            sequences.append(sequence)
            for _ in range(rng.randrange(12)):
                rig.engine.step()
                check_blocks(rig)
                time.sleep(0)
            if rng.random() < 0.03:
                rig.cache.purge("a")
            if rng.random() < 0.1:
                rng.choice(sequences[-4:]).cancelled = True
            assert all(tier.bytes <= tier.capacity_bytes for tier in rig.cache.usage().values())
        rig.run()
        assert sum(bool(sequence.prefilled.usage.cached) for sequence in sequences) > 25
        rig.cache.purge(None)
        check_blocks(rig)
        assert [tier.bytes for tier in rig.cache.usage().values()] == [0, 0, 0]
        assert rig.cache.context.index.size == 0
    cold = EngineRig(family, CPU, pages=2000)
    alone = {}
    for number, sequence in enumerate(sequences):
        if not sequence.cancelled:
            alone[sequence] = cold.submit(
                sequence.tokens[: sequence.prompt_length], sequence.decoder.script, str(number)
            )
    cold.run()
    for sequence, expected in alone.items():
        np.testing.assert_allclose(sequence.decoder.logits, expected.decoder.logits, atol=0.02)


@pytest.mark.slow
@pytest.mark.parametrize(("family", "template"), [(RECURRENT, "qwen3_5_think"), (WINDOWED, "gemma4")])
def test_with_the_makers_template_a_new_conversation_a_next_turn_and_a_repeat_hit(family, template, tmp_path):
    folder = altered(family, tmp_path)
    (folder / "chat_template.jinja").write_text(makers_template(template))
    system = {"role": "system", "content": words(200, "system")}
    first_turn = [system, *user(words(100, 0))]
    with Server(folder, "--device", "cpu", "--device-cache", "8MiB") as server:
        assert "on the device, and for" in server.log
        first = ask(server, messages=first_turn)
        assert cached(ask(server, messages=first_turn)) == prompt_tokens(first)

        new_conversation = [system, *user("Who?")]
        next_turn = [*first_turn, {"role": "assistant", "content": "Rewritten."}, *user("More")]
        for messages in (new_conversation, next_turn):
            found = explain(server, messages=messages)
            warm = ask(server, messages=messages)
            assert cached(warm) == found["cached_tokens"] > len(messages[0]["content"]) / 2
            assert "no_snapshot" not in {cause for cause, tokens in found["lost_tokens"].items() if tokens}
            assert text(warm) == text(ask(server, fresh_key(), messages=messages))
        assert explain(server, messages=[system, *user(words(100, 0)[:70])])["reason"] == "no_snapshot"


@both_kinds
def test_checkpoints_in_parts_reach_another_replica(family, valkey_server):
    def cached_on_new_replica(prompt, checkpoints=()):
        context = CacheContext()
        shared = SharedTier(context, ValkeyStore(store.url), PurgeMarks(None), max_queued_bytes=1 << 30)
        shared.wait_for_first_contact(60)
        tokens = pack_tokens(Reference(family).tokens[:prompt])
        shared.discover(derive_namespace(IDENTITY, CacheScope("a")), tokens, STATE_MARK).result()
        with closing(PrefixCache(context, [shared])) as cache:
            rig = EngineRig(family, CPU, cache=cache)
            rig.pool.cost_model = CostModel(fixed_noise=60)
            return cached_tokens(rig, family, prompt, checkpoints=checkpoints)

    with Valkey(valkey_server) as store:
        assert cached_on_new_replica(127, checkpoints=[41]) == 0
        assert [cached_on_new_replica(prompt) for prompt in (127, 100, 140)] == [127, 41, 127]
