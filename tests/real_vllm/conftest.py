"""The fixtures of the tests that run a real vLLM on the CPU. Only scripts/check-vllm collects those tests.

A vLLM takes most of a minute to start, so the tests of one file share their servers, and run in the file's order.
"""

import os

import pytest

from tests.support.cpu_vllm import PROGRAM
from tests.support.needs import missing

collect_ignore_glob = [] if "CHECK_VLLM" in os.environ else ["test_*.py"]


@pytest.fixture(scope="session", autouse=True)
def _vllm_is_installed():
    if not PROGRAM.exists():
        missing("vLLM is not installed for the CPU; scripts/install-vllm does that")
