"""The task of two tool calls: the repositories in which it is done, the model's replies, and what the server saw."""

import json
import subprocess
from typing import NamedTuple

# Each cue is one token, and is in no agent's own prompt. The task has the first, and each command prints the next.
CUES = ("volcano", "glacier", "dolphin")
_TASK = f"Run the two steps of the {CUES[0]} build."
ANSWER = {"reasoning_content": "I know how.", "content": "Both steps ran."}
_STEPS = {
    "one.sh": f"echo one >> steps.txt; echo Go on to the {CUES[1]} step.",
    "two.sh": f"echo two >> steps.txt; echo That was the {CUES[2]} step.",
}


class Project(NamedTuple):
    """What tells one repository from another."""

    path: str
    branch: str
    files: tuple[str, ...]
    """Each of these is added in a commit of its own. The agents put the Markdown files into their prompts."""


SHOP = Project("shop", "main", ("cart.py", "prices.csv", "AGENTS.md", "CLAUDE.md", "QWEN.md"))
WEATHER = Project("src/clients/weather-app", "forecast", ("go.mod", "cmd/main.go", "AGENTS.md", "CLAUDE.md"))


class Turn(NamedTuple):
    """One request of the agent's conversation, as the server logged it."""

    prompt_tokens: int
    cached_tokens: int

    @property
    def hit_rate(self):
        return self.cached_tokens / self.prompt_tokens


def calling(name, arguments, reasoning="I know how."):
    """Returns an assistant's message that calls one tool."""
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"reasoning_content": reasoning, "content": "", "tool_calls": [call]}


def task_script(agent):
    """Returns the model's message for each cue: a call for each of the two steps, and then the answer."""
    calls = [calling(agent.shell_tool, agent.shell_arguments(f"sh {step}")) for step in _STEPS]
    return dict(zip(CUES, [*calls, ANSWER], strict=True))


def do_task(agent, server, home, project):
    """Has the agent do the task in a new repository, checks both calls' effects, and returns the three turns."""
    repository = make_repository(home, project)
    turns = converse(agent, server, home, repository)
    assert (repository / "steps.txt").read_text() == "one\ntwo\n"
    return turns


def converse(agent, server, home, repository):
    """Gives the agent the task, checks that it comes to the answer with no failed request, and returns its turns."""
    earlier_count = len(_logged_requests(server))
    answer = agent.run(_TASK, repository, home, server.url)

    requests = _logged_requests(server)[earlier_count:]
    assert [request for request in requests if request["status"] != 200 or "error" in request] == []
    assert answer == ANSWER["content"]
    turns = [Turn(request["prompt_tokens"], request["cached_tokens"]) for request in requests]
    # A side request, such as opencode's for a title, is far shorter than the conversation's.
    longest = max(turn.prompt_tokens for turn in turns)
    turns = [turn for turn in turns if turn.prompt_tokens > longest / 2]
    assert len(turns) == len(CUES)
    return turns


def make_repository(home, project):
    """Makes a git repository with the project's files and the task's two steps, and returns its folder."""
    folder = home / project.path
    folder.mkdir(parents=True)
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    subprocess.run([*git, "init", "--quiet", "--initial-branch", project.branch], check=True)
    notes = f"# {project.path}\n\nWork on the branch {project.branch}.\n"
    for path, text in (_STEPS | dict.fromkeys(project.files, notes)).items():
        (folder / path).parent.mkdir(exist_ok=True)
        (folder / path).write_text(text)
        subprocess.run([*git, "add", path], check=True)
        subprocess.run([*git, "commit", "--quiet", "--no-gpg-sign", "--message", f"Add {path}"], check=True)
    return folder


def _logged_requests(server):
    """Returns the log's line for each POST request so far."""
    lines = [json.loads(line) for line in server.log.splitlines() if line.startswith("{")]
    return [line for line in lines if line.get("method") == "POST"]
