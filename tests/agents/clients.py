"""Runs the real coding agents, each without a terminal and with a home folder of its own."""

import os
import socket
import subprocess
from dataclasses import dataclass, field
from pathlib import Path

from tests.agents import manual

_RUN_SECONDS = 300


@dataclass(frozen=True)
class Agent:
    """One coding agent. How it reaches the server is in the manual, under its name."""

    name: str
    program: str
    arguments: tuple[str, ...]
    """These come before the task. They only choose the mode without a terminal, and allow the shell tool."""
    shell_tool: str
    command_parameter: str = "command"
    other_parameters: dict = field(default_factory=dict)
    """The shell tool also gets these. A number among them shows that a call in XML is typed by the tool's schema."""
    offline_variables: dict = field(default_factory=dict)
    """These keep the agent from waiting for a network that it does not have."""

    def shell_arguments(self, command):
        """Returns the arguments with which the shell tool runs a command."""
        return {self.command_parameter: command, **self.other_parameters}

    def run(self, task, repository, home, url):
        """Gives the agent a task in a repository, and returns what it printed as its answer."""
        interfaces = [name for _, name in socket.if_nameindex()]
        assert interfaces == ["lo"], "agents run only where there is nothing but loopback; use scripts/check-agents"
        for path, text in manual.config_files(self.name, url).items():
            (home / path).parent.mkdir(parents=True, exist_ok=True)
            (home / path).write_text(text)
        environment = {"HOME": str(home), "PWD": str(repository), "PATH": os.environ["PATH"], "SHELL": "/bin/bash"}
        finished = subprocess.run(
            [Path(os.environ["AGENTS_BIN"], self.program), *self.arguments, task],
            cwd=repository,
            env=environment | self.offline_variables | manual.variables(self.name, url),
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=_RUN_SECONDS,
        )
        print(finished.stderr)
        assert finished.returncode == 0, finished.stdout
        return finished.stdout.strip()


CLAUDE_CODE = Agent(
    "Claude Code",
    "claude",
    ("--allowedTools", "Bash", "--print"),
    "Bash",
    other_parameters={"timeout": 60000},
)
CODEX = Agent(
    "Codex",
    "codex",
    ("exec", "--sandbox", "workspace-write"),
    "exec_command",
    command_parameter="cmd",
    other_parameters={"yield_time_ms": 20000},
)
OPENCODE = Agent(
    "opencode",
    "opencode",
    ("run",),
    "bash",
    other_parameters={"timeout": 60000},
    offline_variables={
        f"OPENCODE_DISABLE_{name}": "1" for name in ("MODELS_FETCH", "AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD")
    },
)
QWEN_CODE = Agent(
    "Qwen Code",
    "qwen",
    ("--approval-mode", "yolo"),
    "run_shell_command",
    other_parameters={"timeout": 60000},
)
AGENTS = (CLAUDE_CODE, CODEX, OPENCODE, QWEN_CODE)
