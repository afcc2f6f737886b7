"""The typed request that every API's body is translated into, and that generating and pooling backends take."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from preheat.errors import InvalidRequest, NotFound, PromptTooLong

Role = Literal["system", "developer", "user", "assistant", "tool"]
Schema = Mapping[str, Any]

MAX_CHOICES = 128
INSTRUCTION_ROLES = ("system", "developer")


@dataclass(frozen=True)
class Source:
    """Names the request field that a piece of the prompt came from, and holds the TTL of its cache breakpoint."""

    json_path: str = ""
    """The path in the request's body, such as `messages[0].content`."""
    ttl: float | None = None
    """The breakpoint's lifetime in seconds, or None if no breakpoint follows the piece."""
    offset: int = 0
    """The piece starts at this character of the field's text."""


@dataclass(frozen=True)
class TextPart:
    """Says which field of the request gave the characters `start` to `end` of a message's content."""

    start: int
    end: int
    source: Source


@dataclass(frozen=True)
class ToolCall:
    """The assistant made this call earlier in the conversation."""

    id: str
    name: str
    arguments: Mapping[str, Any]
    source: Source = Source()

    def in_openai_form(self, arguments: object) -> dict[str, Any]:
        """Returns the call with its arguments as the caller has written them: as an object, or as JSON text."""
        return {"id": self.id, "type": "function", "function": {"name": self.name, "arguments": arguments}}


@dataclass(frozen=True)
class Message:
    """One message of a conversation. `content` is all of its text, joined."""

    role: Role
    content: str
    name: str | None = None
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    tool_call_id: str | None = None
    parts: tuple[Mapping[str, Any], ...] = ()
    """If the message has media, this holds all of its content as OpenAI's parts. Otherwise it is empty."""
    text_parts: tuple[TextPart, ...] = ()
    """These map the ranges of `content` back to the request's fields."""

    @property
    def is_instruction(self) -> bool:
        return self.role in INSTRUCTION_ROLES

    def optional_fields(self, tool_calls: list[dict[str, Any]]) -> dict[str, Any]:
        """Returns the optional fields that are set, under chat templates' names. The caller formats the tool calls."""
        fields = {
            "name": self.name,
            "reasoning_content": self.reasoning,
            "tool_calls": tool_calls,
            "tool_call_id": self.tool_call_id,
        }
        return {key: value for key, value in fields.items() if value}


@dataclass(frozen=True)
class Tool:
    """A function that is offered to the model. `parameters` is the JSON schema of its arguments."""

    name: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False
    source: Source = Source()

    @property
    def definition(self) -> dict[str, Any]:
        """Returns the tool in OpenAI's form, which chat templates expect."""
        function = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": {key: value for key, value in function.items() if value is not None}}


@dataclass(frozen=True)
class Conversation:
    """A chat template renders this into the prompt's text."""

    messages: tuple[Message, ...]
    tools: tuple[Tool, ...] = ()
    variables: Mapping[str, Any] = field(default_factory=dict)
    continues_final_message: bool = False
    """If this is True, the reply goes on with the last message's text, which is also called assistant prefill."""

    @property
    def has_media(self) -> bool:
        return any(message.parts for message in self.messages)

    @property
    def sources(self) -> Iterator[Source]:
        """Yields the source of every part that can carry a cache breakpoint."""
        for message in self.messages:
            yield from (part.source for part in message.text_parts)
            yield from (call.source for call in message.tool_calls)
        yield from (tool.source for tool in self.tools)


@dataclass(frozen=True)
class OutputConstraint:
    """Says which tools a reply may call, and what form its text must have."""

    tools: tuple[Tool, ...] = ()
    """The reply may call these, which can be fewer than the prompt describes."""
    must_call: bool = False
    parallel: bool = True
    """Says whether the reply may make more than one call."""
    schema: Schema | None = None
    """The reply's text must match this JSON schema."""
    schema_path: str = ""
    """An error in the schema is reported at this path in the request's body."""
    original: "OutputConstraint | None" = None
    """Once the schemas have been fitted to a grammar, this is the constraint as the client gave it."""
    has_unenforced_promise: bool = False
    """True if a grammar lacks a keyword of the answer's schema or of a strict tool's, so the reply must be checked."""

    @property
    def is_forced(self) -> bool:
        """Says whether free text is ruled out."""
        return self.must_call or self.schema is not None


@dataclass(frozen=True)
class Sampling:
    """Says how each token is sampled. A field that is None takes the model's own generation default."""

    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


@dataclass(frozen=True)
class CacheControl:
    """Says how much of a request is cached, where, and for how long."""

    caches_whole_prompt: bool = True
    """If this is False, the prompt is cached only as far as its last breakpoint."""
    ttl: float | None = None
    """The whole prompt is to be kept for at least this many seconds."""
    in_memory: bool = False
    """If this is True, the request's pages never leave the process's memory."""
    max_age: float = float("inf")
    """The request's pages expire after this many seconds."""


@dataclass(frozen=True)
class Speech:
    """A speech model transcribes this prompt."""

    data: bytes
    """These are the bytes of an audio file, not yet decoded."""
    language: str | None = None
    hint: str = ""
    """The model takes this text for what was said just before the audio."""
    wants_times: bool = False
    """If this is True, a model that can time its own segments is asked to."""


Prompt = Conversation | Speech | str | tuple[int, ...]
"""A string or a tuple of token ids goes to the model as it is, with no chat template."""


@dataclass(frozen=True)
class GenerationRequest:
    """Holds all that a backend needs to answer a request, whichever API the request came through."""

    prompts: Sequence[Prompt]
    prompt_field: str = "messages"
    """Errors name this field of the body as the one that held the prompts."""
    choices: int = 1
    """Each prompt gets this many replies."""
    sampling: Sampling = field(default_factory=Sampling)
    max_tokens: int | None = None
    """With 0, the request only fills the cache."""
    min_tokens: int = 0
    """The model's end tokens are banned until the reply has this many tokens."""
    ignore_eos: bool = False
    """If this is True, no end token ends the reply."""
    stop: tuple[str, ...] = ()
    names_stop_string: bool = False
    """If this is True, the answer must say which stop string ended a reply, even where that takes more work."""
    logprobs: int | None = None
    """Each token's logprob is reported with this many alternatives. With None, no logprobs are reported."""
    adapters: Mapping[int, float] | None = None
    """These are the scales of LoRA adapters, by id, and the others are off. With None, the server's defaults apply."""
    echo: bool = False
    """If this is True, the answer repeats each prompt. With `logprobs`, it has those of the prompt's tokens too."""
    suffix: str = ""
    """If there is a suffix, each reply is to fill in what lies between its prompt and this text."""
    constraint: OutputConstraint = OutputConstraint()
    caching: CacheControl = CacheControl()
    unrendered: Sequence[str] = ()
    """Once the prompt is rendered, these name what the answer does without, such as texts that have no place in it."""
    query: str | None = None
    """If there is a query, the prompts are documents to be ranked against it."""

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    @property
    def conversation(self) -> Conversation:
        """Returns the one prompt of a request that came through an API for conversations."""
        [conversation] = self.prompts
        assert isinstance(conversation, Conversation)
        return conversation


def sorted_keys(value: Any) -> Any:
    """Returns a JSON value with every object's keys sorted, so that it is the same however its sender ordered it.

    A `required` list is sorted too, because in a JSON schema it is a set.
    """
    if isinstance(value, list):
        return list(map(sorted_keys, value))
    if not isinstance(value, Mapping):
        return value
    ordered = {key: sorted_keys(value[key]) for key in sorted(value)}
    if isinstance(ordered.get("required"), list):
        ordered["required"].sort(key=str)
    return ordered


def check_room(prompt_tokens: int, context: int, param: str) -> None:
    """Refuses a prompt that leaves no room for a reply in the model's context."""
    if prompt_tokens >= context:
        raise PromptTooLong(prompt_tokens, context, param)


def check_tokens(tokens: Collection[int], vocabulary: int, param: str) -> None:
    """Refuses token ids that are outside the model's vocabulary."""
    if not tokens:
        return
    for token in (min(tokens), max(tokens)):
        if not 0 <= token < vocabulary:
            raise InvalidRequest(
                f"{param} has token {token}, but this model's tokens are 0 to {vocabulary - 1}.", param=param
            )


def unknown_response(response_id: str) -> NotFound:
    """Returns the same error whether a response does not exist or is another tenant's."""
    return NotFound(f"There is no response {response_id[:200]!r} for this key.", code="response_not_found")
