"""Runs `preheat` with faults, which a test switches on by making files in the folder that $FAULTS names.

file    while it exists
hold    each step makes the file `held`, and waits
slow    each read of a snapshot makes the file `held`, and waits
lose    the next step finds its GPU destroyed
bug     the next step raises, and removes the file
garble  decoding the next token raises, and removes the file

After a drain, it waits only a second for the requests that are left. The server keeps the number of requests that have
reached the engine in the file `submitted`.
"""

import os
import time
from itertools import count
from pathlib import Path

from preheat.api import server
from preheat.backends.embedded.runner import PendingOutput, Runner
from preheat.backends.embedded.worker import Worker
from preheat.cache.tiers import disk
from preheat.cli import main
from preheat.text.detokenizer import Detokenizer

FAULTS = Path(os.environ["FAULTS"])

real_submit_sequence = Worker.submit
real_submit_step = Runner.submit
real_load_snapshot = disk.load
real_push_token = Detokenizer.push
submission_numbers = count(1)


def wait_while(fault):
    while (FAULTS / fault).exists():
        (FAULTS / "held").touch()
        time.sleep(0.01)


def raise_once_if(fault):
    if (FAULTS / fault).exists():
        (FAULTS / fault).unlink()
        raise ZeroDivisionError("injected")


def counted_submit_sequence(*arguments):
    real_submit_sequence(*arguments)
    (FAULTS / "submitted").write_text(str(next(submission_numbers)))


def faulty_submit_step(runner, batch):
    """Puts the step off until its result is wanted, so that the last step's text is sent before any fault strikes."""

    def run_step():
        wait_while("hold")
        if (FAULTS / "lose").exists():
            runner.store.context.device.destroy()
        raise_once_if("bug")
        return real_submit_step(runner, batch).result()

    return PendingOutput(run_step)


def faulty_load_snapshot(path, buffers):
    wait_while("slow")
    return real_load_snapshot(path, buffers)


def faulty_push_token(detokenizer, token):
    raise_once_if("garble")
    return real_push_token(detokenizer, token)


if __name__ == "__main__":
    Worker.submit = counted_submit_sequence
    Runner.submit = faulty_submit_step
    disk.load = faulty_load_snapshot
    Detokenizer.push = faulty_push_token
    server._GRACE_SECONDS = 1
    main()
