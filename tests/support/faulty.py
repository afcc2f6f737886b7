"""`preheat`, with faults that a test switches on by making files in the folder that FAULTS names.

hold    steps wait while it exists, once they have made the file `held`
lose    the next step finds its GPU destroyed
slow    reading a snapshot waits while it exists, once it has made the file `held`
bug     the next step raises
garble  the next token cannot be decoded

The file `submitted` holds the number of requests that have reached the engine.
"""

import os
import time
from itertools import count
from pathlib import Path

from preheat.backends.embedded.models.llama import Llama
from preheat.backends.embedded.worker import Worker
from preheat.cache.snapshot import folder
from preheat.cache.tiers import disk
from preheat.cli import main
from preheat.text.detokenizer import Detokenizer

FAULTS = Path(os.environ["FAULTS"])
forward, submit, submissions = Llama.forward, Worker.submit, count(1)
push = Detokenizer.push


def counted_submit(*arguments):
    submit(*arguments)
    (FAULTS / "submitted").write_text(str(next(submissions)))


def wait_while(fault):
    while (FAULTS / fault).exists():
        (FAULTS / "held").touch()
        time.sleep(0.01)


def faulty_load(path):
    wait_while("slow")
    return folder.load(path)


def faulty_forward(model, spans, store, meanwhile=lambda: None):
    meanwhile()
    wait_while("hold")
    if (FAULTS / "lose").exists():
        store.context.device.destroy()
    if (FAULTS / "bug").exists():
        (FAULTS / "bug").unlink()
        raise ZeroDivisionError("injected")
    return forward(model, spans, store)


def faulty_push(text, token):
    if (FAULTS / "garble").exists():
        (FAULTS / "garble").unlink()
        raise ZeroDivisionError("injected")
    return push(text, token)


if __name__ == "__main__":
    Detokenizer.push = faulty_push
    Llama.forward, Worker.submit = faulty_forward, counted_submit
    disk.load = faulty_load
    main()
