"""Runs `preheat` as if its event loop lagged behind the engine: a reply's tokens are handed over several at a time."""

from preheat.backends.embedded.outbox import Outbox
from preheat.cli import main
from preheat.frontend.engine_request import TextChunk

PILE_TOKENS = 10

real_flush = Outbox.flush


def lagging_flush(outbox, *, urgent=False):
    messages = [message for _, message in outbox._messages]
    if len(messages) >= PILE_TOKENS or not all(isinstance(message, TextChunk) for message in messages):
        real_flush(outbox, urgent=urgent)


if __name__ == "__main__":
    Outbox.flush = lagging_flush
    main()
