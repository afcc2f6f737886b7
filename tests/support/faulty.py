"""`preheat`, with faults that a test switches on by making files in the folder that FAULTS names.

hold    steps wait while it exists, once they have made the file `held`
lose    the next step finds its GPU destroyed
bug     the next step raises

The file `submitted` holds the number of requests that have reached the engine.
"""

import os
import time
from itertools import count
from pathlib import Path

from preheat.backends.embedded.models.llama import Llama
from preheat.backends.embedded.worker import Worker
from preheat.cli import main

FAULTS = Path(os.environ["FAULTS"])
forward, submit, submissions = Llama.forward, Worker.submit, count(1)


def counted_submit(*arguments):
    submit(*arguments)
    (FAULTS / "submitted").write_text(str(next(submissions)))


def faulty_forward(model, spans, store):
    while (FAULTS / "hold").exists():
        (FAULTS / "held").touch()
        time.sleep(0.01)
    if (FAULTS / "lose").exists():
        store.context.device.destroy()
    if (FAULTS / "bug").exists():
        (FAULTS / "bug").unlink()
        raise ZeroDivisionError("injected")
    return forward(model, spans, store)


if __name__ == "__main__":
    Llama.forward, Worker.submit = faulty_forward, counted_submit
    main()
