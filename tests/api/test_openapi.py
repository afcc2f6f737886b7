"""Checks that the committed OpenAPI document is current, and that no request made from it breaks the server."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.models import altered
from tests.support.openapi import document
from tests.support.server import Server

DOCUMENT = Path(__file__).parents[2] / "openapi" / "openapi.json"


def test_the_committed_document_matches_the_one_that_the_server_gives(tiny_server):
    assert DOCUMENT.read_text() == document(tiny_server), "run scripts/generate"


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(tmp_path):
    model = altered("qwen3", tmp_path / "model", max_position_embeddings=160)  # so that no reply is long
    with Server(model, "--device", "cpu") as server:
        options = "--checks not_a_server_error --phases fuzzing --max-examples 30 --seed 1 --suppress-health-check all"
        command = [Path(sys.executable).with_name("schemathesis"), "run", DOCUMENT, "--url", server.url]
        run = subprocess.run([*command, *options.split()], capture_output=True, text=True, cwd=tmp_path)
        assert run.returncode == 0, run.stdout + server.log
        assert server.stats()["requests"] > 0
