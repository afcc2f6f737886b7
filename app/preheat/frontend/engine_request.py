"""What an engine is asked for, and what it gives."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from preheat.cache import LookupResult, WriteOptions
from preheat.chat import Conversation, GenerationRequest, Sampling
from preheat.events import Logprob, PromptUsage
from preheat.identity import Namespace
from preheat.text.tool_format import ToolFormat


@dataclass(frozen=True)
class EngineRequest:
    """One prompt of a request."""

    request: GenerationRequest
    tokens: Sequence[int]
    """If it has media, these are only the tokens before the first."""
    namespace: Namespace
    write_options: WriteOptions
    tool_format: ToolFormat
    conversation: Conversation | None = None
    """In the request's own terms, not the dialect's."""
    rendered: str = ""
    breakpoints: tuple[int, ...] = ()
    is_thinking: bool = False
    """Whether the prompt has opened the reasoning."""
    is_parsed_by_engine: bool = False
    """It is True if the engine is sent the conversation, and sets the reply's reasoning and calls apart itself."""
    former_namespace: Namespace | None = None
    """An earlier release kept this scope's snapshots here, and they are still read."""

    @property
    def markers(self) -> tuple[str, ...]:
        """They must reach the parser, even where they are special tokens."""
        calls = self.tool_format.call_markers if self.request.constraint.tools else ()
        return (*calls, *(self.tool_format.thinking or ()))

    def max_tokens(self, context: int) -> int:
        """A request for none still samples one, which is never computed."""
        wanted = self.request.max_tokens
        return min(context if wanted is None else max(wanted, 1), context - len(self.tokens))

    def sampling(self, choice: int) -> Sampling:
        asked = self.request.sampling
        return asked if asked.seed is None else replace(asked, seed=asked.seed + choice * 0x9E3779B1)


@dataclass(frozen=True)
class PrefillDone:
    """A choice's first event."""

    usage: PromptUsage
    lookup: LookupResult


@dataclass(frozen=True)
class TextChunk:
    text: str
    tokens: int
    """Of the reply so far."""
    logprobs: Sequence[Logprob] = ()


@dataclass(frozen=True)
class ReasoningChunk:
    """This is reasoning that the engine has set apart."""

    text: str
    tokens: int


@dataclass(frozen=True)
class ToolCallChunk:
    """This is a part of a tool call that the engine has read. Only a call's first part has its name."""

    index: int
    name: str
    arguments: str
    tokens: int


@dataclass(frozen=True)
class SequenceFinished:
    reason: Literal["stop", "length"]
    tokens: int


EngineOutput = PrefillDone | TextChunk | ReasoningChunk | ToolCallChunk | SequenceFinished
