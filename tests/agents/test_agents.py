"""Runs each real coding agent, set up as docs/agents.md says, against real servers."""

import pytest

from tests.agents import manual
from tests.agents.task import SHOP, WEATHER, do_task, task_script

on_each_setup = pytest.mark.parametrize(
    ("engine", "template"),
    [("embedded", "tools_last"), ("embedded", "tools_first"), ("gguf", "tools_last"), ("hybrid", "tools_first")],
)
SECOND_REPOSITORY_TARGETS = {"Claude Code": 0.7, "Codex": 0.9, "opencode": 0.9, "Qwen Code": 0.9}


@on_each_setup
def test_an_agent_makes_two_calls_and_its_later_turns_hit(agent, serve, home, engine, template, record_property):
    with serve(task_script(agent), engine, template) as server:
        first, *later = do_task(agent, server, home, SHOP)
        elsewhere, *_ = do_task(agent, server, home, WEATHER)

    later_hit_rate = min(turn.hit_rate for turn in later)
    record_property("first prompt", first.prompt_tokens)
    record_property("later turns", f"{later_hit_rate:.1%}")
    record_property("second repository", f"{elsewhere.hit_rate:.1%}")
    assert first.hit_rate < 0.01
    assert later_hit_rate > 0.98


@on_each_setup
def test_with_the_manuals_defer_a_second_repository_hits(agent, serve, home, engine, template, record_property):
    with serve(task_script(agent), engine, template, manual.defer_config()) as server:
        do_task(agent, server, home, SHOP)
        first, *later = do_task(agent, server, home, WEATHER)

    record_property("second repository", f"{first.hit_rate:.1%}")
    assert first.hit_rate >= SECOND_REPOSITORY_TARGETS[agent.name]
    assert min(turn.hit_rate for turn in later) > 0.98
