"""One request's answer, from logits to events."""

from collections.abc import Callable, Sequence

from preheat.backends.embedded.sampling import Sampler
from preheat.backends.text_files import TextModel
from preheat.chat import ChatRequest, Event, Finished, PromptUsage, TextDelta, check_room
from preheat.devices.base import Floats
from preheat.errors import RequestError
from preheat.text.reply import ReplyText

Emit = Callable[[Event | RequestError], None]


class Reply:
    def __init__(self, request: ChatRequest, prompt: Sequence[int], text: TextModel, context: int, emit: Emit) -> None:
        check_room(len(prompt), context)
        self.emit = emit
        self.ending: Finished | None = None
        """Set with the last token. The engine sends it once the sequence's pages are back in the cache."""
        self._sampler = Sampler(request.sampling, text.defaults, prompt, text.vocabulary)
        self._text = ReplyText(text.tokenizer, request.stop)
        self._end_tokens = text.end_tokens
        self._limit = min(request.max_tokens or context, context - len(prompt))
        self._length = 0

    def advance(self, logits: Floats, usage: PromptUsage) -> int:
        """Choose the next token, and send the text that it completes."""
        if self._length == 0:
            self.emit(usage)
        token = self._sampler.sample(logits)
        self._length += 1
        ended = token in self._end_tokens
        text = "" if ended else self._text.push(token)
        if ended or self._text.stopped or self._length == self._limit:
            text += self._text.flush()
            self.ending = Finished("stop" if ended or self._text.stopped else "length", usage, self._length)
        if text:
            self.emit(TextDelta(text))
        return token
