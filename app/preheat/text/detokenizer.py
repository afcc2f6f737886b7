"""Turns a reply's tokens into text as they come."""

from collections.abc import Sequence

from preheat.text.overlap import start_of
from preheat.text.tokenizer import ChatTokenizer

_CHARACTER_TOKENS = 4  # a character takes at most so many
_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"


class StopScanner:
    """Passes text on up to the first stop string, holding back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""

    def push(self, text: str) -> str:
        text = self._held + text
        # The stop that is complete first wins, so that the result does not depend on how the text is cut.
        found = [(at + len(stop), at) for stop in self._stops if (at := text.find(stop)) >= 0]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = min((start_of(stop, text) for stop in self._stops), default=len(text))
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held


class Detokenizer:
    def __init__(
        self, tokenizer: ChatTokenizer, stops: Sequence[str], markers: Sequence[str] = (), after: Sequence[int] = ()
    ) -> None:
        """Special tokens are no text, but for those that `markers` spell. It continues the text of `after`."""
        self._tokenizer = tokenizer
        self._markers = {tokenizer.token_id(marker): marker for marker in markers}
        self._scanner = StopScanner(stops)
        self._stream = tokenizer.decode_stream()
        self._undecoded: list[int] = []
        for token in self._last_characters(after):  # some decoders drop the space before a text's first word
            self._decode(token)
        self._undecoded.clear()

    @property
    def stopped(self) -> bool:
        return self._scanner.stopped

    def push(self, token: int) -> str:
        """The text that this token makes certain. A character can span tokens."""
        text = self._decode(token)
        return self._scanner.push(text or self._markers.get(token, ""))

    def flush(self) -> str:
        """What was still held back at the end. An unfinished character becomes U+FFFD."""
        if self.stopped:
            return ""
        return self._scanner.push(self._tokenizer.decode(self._undecoded)) + self._scanner.flush()

    def _decode(self, token: int) -> str:
        self._undecoded.append(token)
        try:
            text = self._stream.step(token)
        except Exception:  # the library has no narrower type
            # With byte fallback, one bad byte spoils its whole run, and so text that the stream has already given.
            text = self._tokenizer.decode(self._undecoded)
            self._stream = self._tokenizer.decode_stream()
            self._stream.step(token)
        if text is not None:
            self._undecoded.clear()
        return text or ""

    def _last_characters(self, tokens: Sequence[int]) -> Sequence[int]:
        """Returns the last few tokens, from one that starts a character."""
        if not tokens:  # as for every chat
            return tokens
        for count in range(_CHARACTER_TOKENS, 2 * _CHARACTER_TOKENS):
            last = tokens[-count:]
            starts = (self._tokenizer.decode(last[:length]) for length in range(1, _CHARACTER_TOKENS + 1))
            if any(text and not text.startswith(_REPLACEMENT) for text in starts):
                return last
        return tokens[-1:]
