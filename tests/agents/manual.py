"""Reads each agent's settings out of docs/agents.md, so that the tests run what the manual tells people to run."""

import re
from pathlib import Path

_PAGE = (Path(__file__).parents[2] / "docs" / "agents.md").read_text(encoding="utf-8")
_EXAMPLE_URL = "http://127.0.0.1:8000"


def _section(heading):
    return re.search(rf"^## {heading}\n(.*?)(?=^## |\Z)", _PAGE, re.MULTILINE | re.DOTALL)[1]


def variables(agent_name, url):
    """Returns the variables that the agent's section exports, for a server at this address."""
    section = _section(agent_name).replace(_EXAMPLE_URL, url)
    return dict(re.findall(r"^export (\w+)=(\S+)", section, re.MULTILINE))


def config_files(agent_name, url):
    """Returns the text of each file in the agent's section, by its path in the home folder."""
    section = _section(agent_name).replace(_EXAMPLE_URL, url)
    return dict(re.findall(r"`~/(\S+)`:\n\n```\w+\n(.*?)```", section, re.DOTALL))


def defer_config():
    """Returns the server's config with the `defer` patterns for all the agents."""
    return re.search(r"```toml\n(defer = .*?)```", _PAGE, re.DOTALL)[1]
