"""The values that pass between the front end and an engine: a tokenized prompt goes in, and outputs come back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from preheat.cache import LookupResult, WriteOptions
from preheat.chat import Conversation, GenerationRequest, Sampling
from preheat.events import Logprob, PromptUsage
from preheat.frontend.landmarks import PromptLandmarks
from preheat.identity import Namespace
from preheat.text.tool_format import ToolFormat

_SEED_STRIDE = 0x9E3779B1  # it is large, so that no choice gets the seed of another request with a nearby one


@dataclass(frozen=True)
class EngineRequest:
    """One prompt of a request, tokenized and ready for an engine."""

    request: GenerationRequest
    tokens: Sequence[int]
    """The prompt's tokens. If it has media, these are only the tokens before the first image or sound."""
    namespace: Namespace
    write_options: WriteOptions
    tool_format: ToolFormat
    conversation: Conversation | None = None
    """The conversation as the client sent it, before `adapt`. It is None for a raw prompt."""
    adapt: Callable[[Conversation], Conversation] = lambda conversation: conversation
    """Puts a conversation into the shape that the model's chat template accepts."""
    rendered: str = ""
    """The text that the chat template made of the conversation."""
    breakpoints: tuple[int, ...] = ()
    """The number of tokens before each of the client's cache breakpoints."""
    landmarks: PromptLandmarks = PromptLandmarks()
    """Later prompts will branch off this one here. A conversation's are found only if the engine asks."""
    starts_in_reasoning: bool = False
    """True if the prompt ends with the marker that opens the model's reasoning."""
    is_parsed_by_engine: bool = False
    """True if the engine is sent the conversation, and itself separates the reply's reasoning and tool calls."""
    echoed_text: str = ""
    """If the request asks for an echo, this is the prompt's text, even where it came as token ids."""
    infill_end_tokens: frozenset[int] = frozenset()
    """If the reply fills in a middle, these tokens end it, beside the model's usual ones."""
    former_namespace: Namespace | None = None
    """An earlier release kept this scope's snapshots in this namespace, and they are still read."""
    base_namespace: Namespace | None = None
    """If the engine has LoRA adapters, this is the namespace that the prompt would have with none applied."""

    @property
    def markers(self) -> tuple[str, ...]:
        """Returns the markers of tool calls and reasoning, which must reach the parser even as special tokens."""
        call_markers = self.tool_format.call_markers if self.request.constraint.tools else ()
        return (*call_markers, *self.tool_format.framing_markers)

    def max_tokens(self, context: int) -> int:
        """Returns the most tokens that a reply may have, in a context of this size.

        A request for no tokens still samples one. That costs little, since the token is never fed to the model.
        """
        room = context - len(self.tokens)
        if self.request.max_tokens is None:
            return room
        return min(max(self.request.max_tokens, 1), room)

    def sampling(self, choice: int) -> Sampling:
        """Returns the sampling options of one choice. Each choice gets its own seed, so that the replies differ."""
        sampling = self.request.sampling
        if sampling.seed is None:
            return sampling
        return replace(sampling, seed=sampling.seed + choice * _SEED_STRIDE)


@dataclass(frozen=True)
class PrefillStarted:
    """A choice's prompt has been looked up. This comes before the cache holds any of what the choice computes."""

    lookup: LookupResult


@dataclass(frozen=True)
class PrefillDone:
    """This output comes before a choice's reply, and says how much of the prompt was cached."""

    usage: PromptUsage
    lookup: LookupResult
    prompt_logprobs: Sequence[Logprob] = ()
    """A choice that scores its prompt has an entry for each of the prompt's tokens."""


@dataclass(frozen=True)
class TextChunk:
    """The next piece of a reply's text, which may still hold the markers of reasoning and tool calls."""

    text: str
    tokens: int
    """The length of the whole reply so far, here as in the other outputs."""
    logprobs: Sequence[Logprob] = ()


@dataclass(frozen=True)
class TextRun:
    """Consecutive pieces of a reply's text, without logprobs, which piled up and are read together."""

    chunks: Sequence[TextChunk]


@dataclass(frozen=True)
class ReasoningChunk:
    """The next piece of the reasoning, from an engine that separates reasoning itself."""

    text: str
    tokens: int


@dataclass(frozen=True)
class ToolCallChunk:
    """The next piece of a tool call, from an engine that parses calls itself. Only a call's first has its name."""

    index: int
    name: str
    arguments: str
    tokens: int


@dataclass(frozen=True)
class SequenceFinished:
    """The last output of every choice, which says why the reply has ended."""

    reason: Literal["stop", "length"]
    tokens: int
    stop_string: str | None = None
    """This is the request's stop string that ended the reply, if one did."""
    end_marker: str = field(default="", compare=False)
    """This is the spelling of the end token that ended the reply, which a `response_template` may look for."""


ReplyOutput = TextChunk | ReasoningChunk | ToolCallChunk | SequenceFinished
EngineOutput = PrefillStarted | PrefillDone | TextRun | ReplyOutput
