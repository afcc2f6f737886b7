"""The detokenizer turns a reply's tokens into text as they are generated, and ends the text at a stop string."""

from collections.abc import Mapping, Sequence
from functools import lru_cache

from preheat.text.overlap import partial_match_start
from preheat.text.tokenizer import ChatTokenizer

_MAX_TOKENS_PER_CHARACTER = 4  # UTF-8 takes up to four bytes, and each may be a token


class StopScanner:
    """A stop scanner passes text on up to the first stop string, and holds back what may be the start of one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stop_string: str | None = None
        """This is the stop string that the text has reached."""
        self._stops = stops
        self._initials = frozenset(stop[0] for stop in stops)
        self._held = ""

    @property
    def stopped(self) -> bool:
        return self.stop_string is not None

    def push(self, text: str) -> str:
        """Takes the next piece of text, and returns what is now certain to come before any stop string."""
        text = self._held + text
        if self._initials.isdisjoint(text):  # as for most tokens
            return text
        matches = []
        for stop in self._stops:
            start = text.find(stop)
            if start >= 0:
                matches.append((start + len(stop), start, stop))
        if matches:
            # The stop string that is complete first wins, so that the result does not depend on how the text is cut.
            _, start, self.stop_string = min(matches)
            self._held = ""
            return text[:start]
        certain_end = min((partial_match_start(stop, text) for stop in self._stops), default=len(text))
        self._held = text[certain_end:]
        return text[:certain_end]

    def flush(self) -> str:
        """Returns the text that was held back, once the reply has ended without completing a stop string."""
        held = self._held
        self._held = ""
        return held


class Detokenizer:
    """A detokenizer decodes one reply incrementally. It never gives part of a character, or of a stop string."""

    def __init__(
        self, tokenizer: ChatTokenizer, stops: Sequence[str], markers: Sequence[str] = (), after: Sequence[int] = ()
    ) -> None:
        """Special tokens give no text, except those that are spelled within one of the `markers`.

        `after` holds the tokens whose text the reply continues, such as a completion's prompt.
        """
        self._tokenizer = tokenizer
        self._markers_by_token = _tokens_within(tokenizer, tuple(markers))
        self._stop_scanner = StopScanner(stops)
        self._stream = tokenizer.decode_stream()
        self._undecoded: list[int] = []
        # Some decoders drop the space before a text's first word, so the stream starts with the end of the prompt.
        for token in self._last_whole_characters(after):
            self._decode(token)
        self._undecoded.clear()

    @property
    def stopped(self) -> bool:
        """Returns whether the text has reached a stop string."""
        return self._stop_scanner.stop_string is not None

    @property
    def stop_string(self) -> str | None:
        return self._stop_scanner.stop_string

    def push(self, token: int) -> str:
        """Returns the text that this token makes certain. That may be none, since a character can span tokens."""
        text = self._decode(token)
        return self._stop_scanner.push(text or self._markers_by_token.get(token, ""))

    def flush(self) -> str:
        """Returns the text that is still held back at the reply's end. An unfinished character becomes U+FFFD."""
        if self.stopped:
            return ""
        unfinished = self._tokenizer.decode(self._undecoded)
        return self._stop_scanner.push(unfinished) + self._stop_scanner.flush()

    def _decode(self, token: int) -> str:
        """Returns the text that this token completes, which is empty while a character is unfinished."""
        self._undecoded.append(token)
        try:
            text = self._stream.step(token)
        except Exception:  # the library has no narrower type
            # With byte fallback, one bad byte spoils its whole run of bytes, including text that the stream has
            # already given. The stream fails on that, so a new one takes over from this token.
            text = self._tokenizer.decode(self._undecoded)
            self._stream = self._tokenizer.decode_stream()
            self._stream.step(token)  # this only gives it context for the next token; its text is already in `text`
        if text is None:
            return ""
        self._undecoded.clear()
        return text

    def _last_whole_characters(self, tokens: Sequence[int]) -> Sequence[int]:
        """Returns the last few tokens, from one that starts a character."""
        if not tokens:  # as for every chat
            return tokens
        for count in range(_MAX_TOKENS_PER_CHARACTER, 2 * _MAX_TOKENS_PER_CHARACTER):
            if self._starts_with_whole_character(tokens[-count:]):
                return tokens[-count:]
        return tokens[-1:]

    def _starts_with_whole_character(self, tokens: Sequence[int]) -> bool:
        for length in range(1, _MAX_TOKENS_PER_CHARACTER + 1):
            text = self._tokenizer.decode(tokens[:length])
            if text and not text.startswith("\N{REPLACEMENT CHARACTER}"):
                return True
        return False


@lru_cache(maxsize=64)
def _tokens_within(tokenizer: ChatTokenizer, markers: tuple[str, ...]) -> Mapping[int, str]:
    """Returns the added tokens that the markers hold. A tokenizer may have thousands, so the result is kept."""
    spellings = "\n".join(markers)
    return {token_id: token.content for token_id, token in tokenizer.added.items() if token.content in spellings}
