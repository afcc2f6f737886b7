"""`preheat`, whose llama-server seems to write slot files that it does not understand. FAULTS holds which kind."""

import os

from preheat.backends.llamacpp.client import LlamaClient
from preheat.cli import main

save = LlamaClient.save


async def faulty_save(client, slot, file):
    seconds = await save(client, slot, file)
    data = bytearray(file.path.read_bytes())
    if "future-version" in os.listdir(os.environ["FAULTS"]):
        data[4] = 99
    else:  # the last layer's values, in a form that still parses
        data[-9600:-100] = bytes(9500)
    file.path.write_bytes(data)
    return seconds


if __name__ == "__main__":
    LlamaClient.save = faulty_save
    main()
