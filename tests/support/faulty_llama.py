"""`preheat`, with one fault in its llama-server or its machine. FAULT names which."""

import os
import shutil
from unittest.mock import AsyncMock, patch

from preheat.backends.llamacpp import server
from preheat.backends.llamacpp.client import LlamaClient
from preheat.backends.llamacpp.probe import Probe
from preheat.cache.index import checkpoints
from preheat.cli import main

FAULT = os.environ["FAULT"]
save, examine_clearing, disk_usage = LlamaClient.save, Probe._test_clearing, shutil.disk_usage


async def faulty_save(client, slot, file):
    seconds = await save(client, slot, file)
    data = bytearray(file.path.read_bytes())
    if FAULT == "future-version":
        data[4] = 99
    else:  # the last layer's values, in a form that still parses
        data[-9600:-100] = bytes(9500)
    file.path.write_bytes(data)
    return seconds


async def examine_a_slot_that_is_never_cleared(probe, *arguments):
    with patch.object(Probe, "_restore", AsyncMock()):
        return await examine_clearing(probe, *arguments)


def usage_with_full_shared_memory(path):
    usage = disk_usage(path)
    return usage._replace(free=0) if str(path).startswith("/dev/shm") else usage


if __name__ == "__main__":
    if FAULT == "no-clearing":
        Probe._test_clearing = examine_a_slot_that_is_never_cleared
    elif FAULT == "little-patience":
        server.STUCK_SECONDS = 3
    elif FAULT == "small-parts":
        checkpoints.PART_BYTES = 5000
    elif FAULT == "full-shared-memory":
        shutil.disk_usage = usage_with_full_shared_memory
    else:
        LlamaClient.save = faulty_save
    main()
