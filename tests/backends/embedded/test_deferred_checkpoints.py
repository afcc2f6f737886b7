"""A large checkpoint waits on the device before it is offloaded, since a conversation's next turn may supersede it."""

from contextlib import contextmanager

import pytest

from preheat.backends.embedded.checkpoint_plan import CheckpointPlan
from preheat.backends.embedded.engine import Progress
from preheat.cache import Pin, WriteOptions
from preheat.cache.device import state_pool
from preheat.cache.index.labels import PartLabel
from preheat.cache.snapshot.folder import load
from preheat.devices import open_device
from preheat.errors import Unavailable
from preheat.frontend.landmarks import PromptLandmarks
from tests.support.engine import rig_with_disk

CPU = open_device("cpu")
RECURRENT = "qwen3.5"
WINDOWED = "gemma4"
both_kinds = pytest.mark.parametrize("family", [RECURRENT, WINDOWED])
GENERATION_PROMPT = [8, 9]
REPLY = [5, 6, 7]


@pytest.fixture(autouse=True)
def all_checkpoints_are_large(monkeypatch):
    monkeypatch.setattr(state_pool, "_LARGE_CHECKPOINT_BYTES", 0)


class Agent:
    """Takes the turns of conversations, on a clock that moves only when it is told to."""

    def __init__(self, rig, folder):
        self.rig = rig
        self.now = rig.cache.context.clock()
        rig.cache.context.clock = lambda: self.now
        self._folder = folder

    def take_turn(self, history, reply=REPLY, *, keeps_reply=True, write_options=WriteOptions()):
        """Returns the turn's sequence, after a pause in which all that is queued is offloaded."""
        sequence = self.rig.submit([*history, *GENERATION_PROMPT], reply)
        landmarks = PromptLandmarks(0, len(GENERATION_PROMPT), keeps_reply)
        sequence.checkpoints = CheckpointPlan(sequence.prompt_length, landmarks, [len(history)])
        sequence.write_options = write_options
        self.wait(0)
        return sequence

    def wait(self, seconds):
        self.now += seconds
        while self.rig.engine.step() > Progress.RESTING or self.rig.pool.has_unsaved:
            pass

    def positions_on_disk(self):
        self.rig.cache.tiers[-1].flush()
        runs = [load(path).run for path in self._folder.glob("*/*.snapshot")]
        parts = [run for run in runs if PartLabel.is_part(run.tokens)]
        return sorted({run.token_start + PartLabel.unpack(run.tokens).tail_length for run in parts})


@contextmanager
def agent_on(family, folder, **options):
    """Every checkpoint counts as larger than all its pages, as a short conversation's is at real shapes."""
    with rig_with_disk(family, CPU, folder, **options) as rig:
        rig.pool.state_pool.token_bytes = 1
        yield Agent(rig, folder)


@both_kinds
@pytest.mark.parametrize("is_reply_rewritten", [False, True])
def test_a_fast_loop_writes_only_its_last_turns_checkpoints(family, is_reply_rewritten, tmp_path):
    with agent_on(family, tmp_path) as agent:
        history = [1] * 40
        for turn in range(5):
            earlier = len(history)
            history += [4] * 5 if is_reply_rewritten else [*GENERATION_PROMPT, *REPLY]
            history += [turn] * 13
            sequence = agent.take_turn(history)
            assert not turn or sequence.prefilled.usage.cached == earlier + (0 if is_reply_rewritten else 4)
            agent.wait(20)
            assert agent.positions_on_disk() == []
        agent.wait(20)
        assert agent.positions_on_disk() == [len(history), len(sequence.tokens) - 1]
        assert agent.rig.engine.step() == Progress.IDLE


def test_a_long_turn_does_not_write_the_checkpoints_of_the_turn_before(tmp_path):
    with agent_on(RECURRENT, tmp_path) as agent:
        agent.rig.submit([*agent.take_turn([1] * 40).tokens, 2], [3] * 9)
        agent.rig.engine.step()
        agent.wait(60)
        assert agent.positions_on_disk() == []


def test_a_repeat_or_a_request_that_caches_less_supersedes_nothing(tmp_path):
    with agent_on(RECURRENT, tmp_path) as agent:
        first = agent.take_turn([1] * 40)
        agent.take_turn([1] * 40, [3, 3])
        agent.take_turn([*[1] * 40, 2, 2], write_options=WriteOptions(max_cached_tokens=40))
        agent.wait(60)
        assert agent.positions_on_disk() == [40, 43, len(first.tokens) - 1]


def test_a_pinned_checkpoint_is_written_though_it_is_superseded(tmp_path):
    with agent_on(RECURRENT, tmp_path) as agent:
        first = agent.take_turn([1] * 40, write_options=WriteOptions(pins=(Pin(40, 300),)))
        agent.take_turn([*first.tokens, 2])
        agent.wait(60)
        assert agent.positions_on_disk()[0] == 40


def test_one_that_saves_many_tokens_is_written_at_once_unless_the_template_will_rewrite_it(tmp_path):
    with agent_on(RECURRENT, tmp_path) as agent:
        state_pool = agent.rig.pool.state_pool
        state_pool.token_bytes = state_pool.kind.block_bytes // 10
        agent.take_turn([1] * 40, [3] * 20, keeps_reply=False)
        assert agent.positions_on_disk() == [40]
        agent.wait(60)
        assert agent.positions_on_disk() == [40]


@both_kinds
def test_a_shutdown_writes_them_and_a_purge_drops_them(family, tmp_path):
    with agent_on(family, tmp_path) as agent:
        agent.take_turn([2] * 30)
        agent.rig.cache.purge("a")
        last = agent.take_turn([1] * 40)
        agent.rig.engine.fail_all(Unavailable("The server is shutting down."), trust_device=True)
        agent.rig.run()
        assert agent.positions_on_disk() == [40, 44]
    with agent_on(family, tmp_path) as agent:
        assert agent.take_turn([*last.tokens, 2]).prefilled.usage.cached == 44


@both_kinds
def test_they_are_written_ahead_of_need_so_that_no_new_prompt_waits_and_none_is_lost(family, tmp_path):
    with agent_on(family, tmp_path, states=8, window_pages=17) as agent:
        waits = []
        agent.rig.pool.state_pool._hurry_offload = lambda: waits.append(True)
        first_turns = [agent.take_turn([first] * 40) for first in range(7)]
        for sequence in first_turns:
            assert agent.take_turn([*sequence.tokens, 2]).prefilled.usage.cached == 44
        assert not waits


def test_a_burst_of_prompts_waits_for_them_to_be_written_before_it_takes_their_blocks(tmp_path):
    with agent_on(RECURRENT, tmp_path, states=8) as agent:
        first_turns = [agent.take_turn([first] * 40) for first in range(2)]
        for first in range(6):
            agent.rig.submit([9 + first] * 5, [1] * 30)
        agent.wait(0)
        assert [agent.take_turn([*each.tokens, 2]).prefilled.usage.cached for each in first_turns] == [44, 44]
