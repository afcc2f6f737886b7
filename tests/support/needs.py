import os

import pytest


def missing(reason):
    """A test cannot run for lack of a program, an adapter or a model. CI must have them all."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
