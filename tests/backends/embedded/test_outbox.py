"""Tests how the engine's outputs reach their requests: which go at once, which wait for a turn, and which go as one."""

import asyncio

import pytest

from preheat.backends.embedded.outbox import MAX_RUN_CHUNKS, STREAMS_PER_TURN, Inbox, Outbox
from preheat.cache import LookupResult
from preheat.errors import Unavailable
from preheat.events import Logprob, PromptUsage
from preheat.frontend.engine_request import PrefillDone, SequenceFinished, TextChunk, TextRun

PREFILLED = PrefillDone(PromptUsage(1, {}, 0), LookupResult())
FINISHED = SequenceFinished("length", 1)


class HandTimedLoop(asyncio.SelectorEventLoop):
    """An event loop whose clock moves only when a test moves it."""

    now = 0.0

    def time(self):
        return self.now


class Streams:
    """An outbox and its inboxes, with a reader for each that puts all its outputs in `received`."""

    def __init__(self, runner, count):
        self._runner = runner
        self._outbox = Outbox()
        self._outbox.loop = self._loop = runner.get_loop()
        self._inboxes = [Inbox(self._outbox.turns) for _ in range(count)]
        self.received = [[] for _ in range(count)]
        self.readers = [self._loop.create_task(self._read(stream)) for stream in range(count)]
        self._settle()

    async def _read(self, stream):
        try:
            while True:
                self.received[stream].append(await self._inboxes[stream].get())
        except Unavailable as error:
            self.received[stream].append(error)

    def post(self, stream, *outputs):
        for output in outputs:
            self._outbox.post(self._inboxes[stream].put, output)

    def step(self, chunk):
        """Gives every stream a chunk, as a decode step does."""
        for stream in range(len(self._inboxes)):
            self.post(stream, chunk)
        self.flush()

    def flush(self):
        self._outbox.flush()
        self._settle()

    def end_pause(self):
        self._loop.now += 1
        self._settle()

    def _settle(self):
        """Runs the event loop until only timers are left."""
        for _ in range(5):
            self._runner.run(asyncio.sleep(0))


@pytest.fixture
def open_streams():
    with asyncio.Runner(loop_factory=HandTimedLoop) as runner:
        yield lambda count: Streams(runner, count)


def chunks(count):
    return [TextChunk("a", tokens) for tokens in range(1, count + 1)]


def test_a_few_streams_get_each_token_at_once(open_streams):
    streams = open_streams(STREAMS_PER_TURN)
    for chunk in chunks(3):
        streams.step(chunk)
    assert streams.received == [chunks(3)] * STREAMS_PER_TURN


def test_many_streams_take_turns_in_order_and_each_gets_what_has_piled_up_as_one_run(open_streams):
    streams = open_streams(3 * STREAMS_PER_TURN)
    first, second = chunks(2)
    run = TextRun([first, second])
    streams.step(first)
    streams.step(second)
    assert streams.received[::STREAMS_PER_TURN] == [[first], [], []]
    streams.end_pause()
    assert streams.received[::STREAMS_PER_TURN] == [[first], [run], []]
    streams.end_pause()
    streams.end_pause()
    assert streams.received == [[first, second]] * STREAMS_PER_TURN + [[run]] * 2 * STREAMS_PER_TURN


@pytest.mark.parametrize(
    "outputs",
    [(PREFILLED, *chunks(1)), (*chunks(1), FINISHED), (*chunks(1), Unavailable("It failed."))],
    ids=["a first token", "an ending", "an error"],
)
def test_only_the_middle_of_a_reply_waits_for_a_turn(open_streams, outputs):
    *others, last = range(2 * STREAMS_PER_TURN + 1)
    streams = open_streams(last + 1)
    for stream in others:
        streams.post(stream, *chunks(1))
    streams.flush()
    streams.post(last, *outputs)
    streams.flush()
    assert streams.received[-2:] == [[], list(outputs)]


def test_a_long_backlog_comes_in_runs_of_bounded_length(open_streams):
    streams = open_streams(1)
    backlog = chunks(MAX_RUN_CHUNKS + 2)
    streams.post(0, *backlog, FINISHED)
    streams.flush()
    assert streams.received == [[TextRun(backlog[:-2]), TextRun(backlog[-2:]), FINISHED]]


def test_tokens_with_logprobs_stay_apart(open_streams):
    streams = open_streams(1)
    backlog = [TextChunk("a", tokens, [Logprob(b"a", -1)]) for tokens in (1, 2)]
    streams.post(0, *backlog)
    streams.flush()
    assert streams.received == [backlog]


def test_a_reader_that_leaves_before_its_turn_holds_no_other_up(open_streams):
    streams = open_streams(STREAMS_PER_TURN + 2)
    streams.step(*chunks(1))
    streams.readers[-2].cancel()
    streams.end_pause()
    assert streams.received[-2:] == [[], chunks(1)]
