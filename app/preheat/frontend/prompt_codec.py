"""The interface to a model's chat template and tokenizer, whether they run in this process or in an engine's."""

from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from preheat.chat import Conversation, check_tokens
from preheat.frontend.blocking import Arguments, Result, run_blocking
from preheat.identity import Namespace
from preheat.text.infill import InfillFormat
from preheat.utils.tokens import common_prefix


class PromptCodec(ABC):
    """A codec turns conversations into text with a model's chat template, and text into tokens and back.

    Its methods block, and several threads may call them at once. The event loop calls them through `run`.
    """

    template: str
    """The source of the chat template, which is empty if the model has none."""
    response_template: Mapping[str, Any] | None = None
    """A checkpoint may declare with this how its replies are read, in the format of the transformers library."""
    vocabulary: int
    """The number of tokens that the model accepts."""
    infill_format: InfillFormat | None = None
    """These are the model's fill-in-the-middle tokens, if it has any."""
    media_marker = ""
    """`render` writes this in place of each image or sound."""

    @property
    def reads_clock(self) -> bool:
        """Says whether the template writes today's date into the prompt."""
        return "strftime_now" in self.template

    async def run(
        self, work: Callable[[*Arguments], Result], *arguments: *Arguments, may_block: bool = False
    ) -> Result:
        """Runs work that uses this codec: on a thread, or inline if the caller allows it to block the event loop."""
        return await run_blocking(work, *arguments, inline=may_block)

    @abstractmethod
    def render(self, conversation: Conversation) -> str:
        """Applies the chat template."""

    def spelled(self, rendered: str) -> str:
        """Returns a rendered prompt with each special token written as it is spelled."""
        return rendered

    @abstractmethod
    def encode(self, rendered: str, namespace: Namespace) -> Sequence[int]:
        """Tokenizes a rendered prompt, or the start of one."""

    def encode_uncached(self, rendered: str, namespace: Namespace) -> Sequence[int]:
        """Tokenizes a rendered prompt that is not to be cached whole, so that a codec need not remember it."""
        return self.encode(rendered, namespace)

    def tokens_before(self, offset: int, rendered: str, tokens: Sequence[int], namespace: Namespace) -> int:
        """Counts those of a rendered prompt's `tokens` that end at or before this character."""
        return common_prefix(self.encode(rendered[:offset], namespace), tokens)

    @abstractmethod
    def encode_raw(self, text: str, namespace: Namespace) -> Sequence[int]:
        """Tokenizes a client's own text. Special spellings become their tokens, and any start token is added."""

    @abstractmethod
    def encode_text(self, text: str) -> Sequence[int]:
        """Tokenizes a text in which special spellings stay text. No start token is added."""

    @abstractmethod
    def decode(self, tokens: Sequence[int]) -> str:
        """Returns the tokens' text, with the special tokens spelled out."""

    @abstractmethod
    def token_of(self, spelling: str) -> int | None:
        """Returns the token that has this spelling, or None if it takes more than one."""


def checked_array(tokens: Sequence[int], vocabulary: int, param: str) -> Sequence[int]:
    """Refuses token ids outside the vocabulary, and returns the others as an array, which is quick to copy and hash."""
    try:
        packed = array("I", tokens)
    except OverflowError:
        check_tokens(tokens, vocabulary, param)
        raise
    check_tokens([int(np.asarray(packed).max(initial=0))], vocabulary, param)
    return packed
