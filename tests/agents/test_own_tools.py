"""Runs the kinds of tool that only one agent has. Each cue is in the model's reasoning, which the agent sends back."""

from itertools import pairwise

import pytest

from tests.agents.clients import CLAUDE_CODE, CODEX
from tests.agents.task import ANSWER, CUES, SHOP, calling, converse, make_repository

on_each_setup = pytest.mark.parametrize(("engine", "template"), [("embedded", "tools_last"), ("hybrid", "tools_first")])


def two_calls(first, second):
    """Returns a script that makes these calls, each a tool's name and its arguments, and then answers."""
    messages = [calling(*first, f"Then a {CUES[1]}."), calling(*second, f"Then a {CUES[2]}."), ANSWER]
    return dict(zip(CUES, messages, strict=True))


@on_each_setup
def test_claude_code_calls_a_tool_that_it_has_searched_for_and_the_prefix_still_hits(serve, home, engine, template):
    script = two_calls(("ToolSearch", {"query": "select:EnterWorktree"}), ("EnterWorktree", {"name": "tree"}))
    repository = make_repository(home, SHOP)
    with serve(script, engine, template) as server:
        turns = converse(CLAUDE_CODE, server, home, repository)

    assert (repository / ".claude" / "worktrees" / "tree").is_dir()
    for earlier, later in pairwise(turns):
        assert later.cached_tokens > 0.99 * earlier.prompt_tokens


@on_each_setup
def test_codex_runs_the_tools_of_a_namespace(serve, home, engine, template):
    script = two_calls(("goals__create_goal", {"objective": "Paint"}), ("goals__update_goal", {"status": "complete"}))
    with serve(script, engine, template) as server:
        converse(CODEX, server, home, make_repository(home, SHOP))

    (transcript,) = home.glob(".codex/sessions/**/*.jsonl")
    # Only the second call's result, which is JSON inside a JSON string, has the goal and its status together.
    assert r"\"objective\":\"Paint\",\"status\":\"complete\"" in transcript.read_text()
