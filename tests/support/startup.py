"""Starts a model in this process, for tests of what start-up refuses and logs."""

import asyncio

from preheat.config import Settings
from preheat.gateway import Gateway


def start(source, **settings):
    """Starts a gateway for one model, and closes it again."""
    asyncio.run(Gateway(Settings(**{"model": str(source), "device": "cpu"} | settings)).close())
