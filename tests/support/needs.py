"""Decides what becomes of a test when this machine lacks something that the test needs."""

import os
import shutil

import pytest

CUDA = pytest.param("cuda", marks=pytest.mark.slow)
"""This is the parameter for the CUDA device, whose tests are slow where Triton's interpreter stands in for a card."""


def missing(reason):
    """Skips the test for lack of a program, an adapter or a model. In CI, which must have them all, it fails."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def program(name, source):
    """Returns the path of a program on PATH. `source` says where a user who lacks it can get it."""
    return shutil.which(name) or missing(f"{name} is not on PATH; {source}")
