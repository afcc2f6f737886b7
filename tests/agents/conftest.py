"""The fixtures of the tests that run real coding agents. Only scripts/check-agents collects those tests."""

import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.agents.clients import AGENTS
from tests.agents.scripted_model import ScriptedModel
from tests.support.server import Server
from tests.support.templates import makers_template

collect_ignore_glob = [] if "AGENTS_BIN" in os.environ else ["test_*.py"]

_WRITERS = {
    "embedded": ScriptedModel.write_checkpoint,
    "gguf": ScriptedModel.write_gguf,
    "hybrid": ScriptedModel.write_hybrid_gguf,
}
# Qwen3 puts the tools after the system text, and calls them in JSON. Qwen3.5 puts them before it, and calls in XML.
_TEMPLATES = {"tools_last": "qwen3", "tools_first": "qwen3_5_think"}


@pytest.fixture(params=AGENTS, ids=lambda agent: agent.program)
def agent(request):
    return request.param


@pytest.fixture
def home():
    """Returns an empty home folder. Its path is short, as a user's is, since the agents put it into their prompts."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture
def serve(llama_server, tmp_path_factory):
    """Returns a function that serves a model with a script, on a new cache and with default flags."""

    @contextmanager
    def serve_scripted(script, engine, template, config=""):
        folder = tmp_path_factory.mktemp("scripted")
        tokenizer_folder = Path(os.environ["AGENTS_TOKENIZER"])
        model = ScriptedModel(tokenizer_folder, makers_template(_TEMPLATES[template]), script)
        source = _WRITERS[engine](model, folder / "model")
        (folder / "config.toml").write_text(config)
        with Server(source, "--config", folder / "config.toml", "--log-format", "json") as server:
            try:
                yield server
            finally:
                print(server.log)

    return serve_scripted


def pytest_terminal_summary(terminalreporter):
    """Prints the figures that each test has recorded."""
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        if report.nodeid.startswith("tests/agents/") and report.user_properties:
            figures = "; ".join(f"{name} {value}" for name, value in report.user_properties)
            terminalreporter.write_line(f"{report.head_line}: {figures}")
