"""Runs the `preheat` command with one fault in its llama-server or its machine. The variable FAULT names the fault.

| FAULT              | effect                                                                    |
|--------------------|---------------------------------------------------------------------------|
| future-version     | slot files have a version that preheat does not know                      |
| wrong-rows         | slot files parse, but have zeros in place of some of their values         |
| no-clearing        | the probe finds that in-slot checkpoints survive the clearing of a slot   |
| short-stuck-time   | a llama-server that finishes no batch counts as stuck after a few seconds |
| small-parts        | a checkpoint is stored in many small parts                                |
| full-shared-memory | /dev/shm has no room                                                      |
"""

import os
import shutil
from unittest.mock import AsyncMock, patch

from preheat.backends.llamacpp.http.client import LlamaClient
from preheat.backends.llamacpp.probe import Probe
from preheat.backends.managed import supervisor
from preheat.cache.index import checkpoints
from preheat.cli import main

FAULT = os.environ["FAULT"]
real_save = LlamaClient.save
real_test_clearing = Probe._test_clearing
real_disk_usage = shutil.disk_usage


async def save_and_damage(client, slot, file):
    seconds = await real_save(client, slot, file)
    data = bytearray(file.path.read_bytes())
    if FAULT == "future-version":
        data[4] = 99  # the version follows the four bytes of the magic number
    else:
        data[-9600:-100] = bytes(9500)  # these are among the last layer's values
    file.path.write_bytes(data)
    return seconds


async def probe_a_slot_that_is_never_cleared(probe, *arguments):
    with patch.object(Probe, "_restore", AsyncMock()):
        return await real_test_clearing(probe, *arguments)


def usage_with_full_shared_memory(path):
    usage = real_disk_usage(path)
    return usage._replace(free=0) if str(path).startswith("/dev/shm") else usage


if __name__ == "__main__":
    if FAULT == "no-clearing":
        Probe._test_clearing = probe_a_slot_that_is_never_cleared
    elif FAULT == "short-stuck-time":
        supervisor.STUCK_SECONDS = 3
    elif FAULT == "small-parts":
        checkpoints.PART_BYTES = 5000
    elif FAULT == "full-shared-memory":
        shutil.disk_usage = usage_with_full_shared_memory
    elif FAULT in ("future-version", "wrong-rows"):
        LlamaClient.save = save_and_damage
    else:
        raise SystemExit(f"There is no fault named {FAULT}.")
    main()
