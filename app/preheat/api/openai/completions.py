"""The body of `POST /v1/completions`, which continues raw text or tokens, and the translator for it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import accumulate
from operator import countOf
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from preheat.api.openai.fields import (
    MAX_LOGPROBS,
    UNLIMITED,
    GenerationBody,
    check_alternatives,
    count_choices,
    invalid,
)
from preheat.api.openai.unsupported import refuse_unsupported
from preheat.api.openai.usage import completion_usage
from preheat.api.translator import GenerationTranslator, Json, TranslatorInput
from preheat.chat import MAX_CHOICES, GenerationRequest
from preheat.events import ChatEvent, ChoiceEnded, Echo, Finished, Logprob, Started, TextDelta

_Prompt = str | tuple[int, ...]


def _is_one_prompt(value: Any) -> bool:
    """Says whether a JSON value is a string or a list of token ids. A boolean is no token id."""
    return isinstance(value, str) or (isinstance(value, list) and countOf(map(type, value), int) == len(value))


def _as_prompts(value: Any) -> list[_Prompt]:
    if _is_one_prompt(value):
        prompts = [value]
    elif isinstance(value, list) and all(map(_is_one_prompt, value)):
        prompts = value
    else:
        raise ValueError("it must be a string, a list of token ids, or a list of either")
    return [prompt if isinstance(prompt, str) else tuple(prompt) for prompt in prompts]


class CompletionsBody(GenerationBody):
    """This body asks for `n` continuations of each prompt. No chat template is applied."""

    prompt: Annotated[
        list[_Prompt], PlainValidator(_as_prompts, json_schema_input_type=str | list[int] | list[str | list[int]])
    ]
    max_tokens: int = Field(16, ge=UNLIMITED)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False
    suffix: str = ""


def count_completions(fields: Mapping[str, Any]) -> int:
    """Returns how many replies a body asks for: `n` for each of its prompts. A list of token ids is one prompt."""
    prompts = fields.get("prompt")
    if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int):
        return count_choices(fields) * len(prompts)
    return count_choices(fields)


def is_completions_body(fields: Mapping[str, Any]) -> bool:
    """Recognizes this API's body among those that are sent to /cache/explain."""
    return fields.get("prompt") is not None and fields.get("messages") is None


class CompletionsTranslator(GenerationTranslator):
    """Reads a completions body, and writes `text_completion` objects. Each prompt has `n` consecutive choices."""

    def __init__(self, source: TranslatorInput) -> None:
        super().__init__(source)
        self._body = body = CompletionsBody.read(source.fields)
        refuse_unsupported(source.fields, {"best_of": (1, body.n), "response_format": ({"type": "text"},)})
        total_choices = len(body.prompt) * body.n
        if total_choices > MAX_CHOICES:
            raise invalid("prompt", f"with n, that makes over {MAX_CHOICES} choices")
        check_alternatives(total_choices, body.logprobs or 0, "logprobs")
        if body.suffix and not all(isinstance(prompt, str) for prompt in body.prompt):
            raise invalid("suffix", "it needs a prompt that is text, and not token ids")
        if body.suffix and body.echo:
            raise invalid("echo", "it cannot be combined with a suffix")
        self._prompt_lengths = [len(prompt) if isinstance(prompt, str) else 0 for prompt in body.prompt]
        self._characters_by_choice: Counter[int] = Counter()  # generated so far, for `text_offset`
        self.request = GenerationRequest(
            body.prompt,
            "prompt",
            body.n,
            logprobs=body.logprobs,
            echo=body.echo,
            suffix=body.suffix,
            **body.request_options(body.max_tokens),
        )

    def whole(self, events: Sequence[ChatEvent]) -> Json:
        started, *choice_events, finished = events
        assert isinstance(started, Started)
        assert isinstance(finished, Finished)
        deltas_by_choice: list[list[TextDelta]] = [[] for _ in range(started.choices)]
        finish_reasons = {}
        for event in choice_events:
            if isinstance(event, TextDelta):
                deltas_by_choice[event.choice].append(event)
            elif isinstance(event, ChoiceEnded):
                finish_reasons[event.choice] = event.reason
        echoes = self._echoes(started)
        choices = []
        for choice, deltas in enumerate(deltas_by_choice):
            text = "".join(delta.text for delta in deltas)
            entries = [entry for delta in deltas for entry in delta.logprobs]
            reply = self._choice(choice, text, entries, finish_reasons[choice])
            choices.append(_after_echo(echoes[choice], reply) if echoes else reply)
        return self._completion(choices) | {"usage": completion_usage(finished)}

    def chunks(self, event: ChatEvent) -> list[Json]:
        match event:
            case Started():
                return [self._completion([echo]) for echo in self._echoes(event)]
            case TextDelta(choice, text, logprobs):
                return [self._completion([self._choice(choice, text, logprobs)])]
            case ChoiceEnded(choice, reason):
                return [self._completion([self._choice(choice, "", (), reason)])]
            case Finished() if self._body.stream_options.include_usage:
                return [self._completion([]) | {"usage": completion_usage(event)}]
        return []

    def _echoes(self, started: Started) -> list[Json]:
        """Returns the start of each choice, which repeats its prompt, or nothing if the body asks for no echo."""
        choices: list[Json] = []
        for prompt_index, echo in enumerate(started.echoes):
            self._prompt_lengths[prompt_index] = len(echo.text)
            logprobs = _prompt_logprobs(echo) if echo.logprobs else None
            for _ in range(self._body.n):
                choices.append({"index": len(choices), "text": echo.text, "logprobs": logprobs, "finish_reason": None})
        return choices

    def _choice(self, choice: int, text: str, entries: Sequence[Logprob] = (), reason: str | None = None) -> Json:
        logprobs = None if self._body.logprobs is None else self._next_logprobs(choice, entries)
        return {"index": choice, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _next_logprobs(self, choice: int, entries: Sequence[Logprob]) -> Json:
        """Describes a choice's next tokens, and advances its text offset, which counts from the prompt's start."""
        prompt_length = self._prompt_lengths[choice // self._body.n]
        offsets = []
        for entry in entries:
            offsets.append(prompt_length + self._characters_by_choice[choice])
            self._characters_by_choice[choice] += _count_characters(entry.token)
        return _logprobs(entries, offsets)

    def _completion(self, choices: list[Json]) -> Json:
        header = {"id": f"cmpl-{self.id}", "object": "text_completion", "created": self.created, "model": self.model}
        return header | {"choices": choices}


def _after_echo(echo: Json, reply: Json) -> Json:
    """Joins the two parts of a choice."""
    logprobs = echo["logprobs"] and {
        name: values + reply["logprobs"][name] for name, values in echo["logprobs"].items()
    }
    return reply | {"text": echo["text"] + reply["text"], "logprobs": logprobs}


def _prompt_logprobs(echo: Echo) -> Json:
    """Describes a prompt's tokens.

    Their offsets are counted back from the text's end, since a tokenizer may add a token or a space at its start.
    """
    starts = list(accumulate((_count_characters(entry.token) for entry in echo.logprobs), initial=0))
    added_characters = starts.pop() - len(echo.text)
    logprobs = _logprobs(echo.logprobs, [0, *(max(start - added_characters, 0) for start in starts[1:])])
    logprobs["token_logprobs"][0] = logprobs["top_logprobs"][0] = None
    return logprobs


def _logprobs(entries: Sequence[Logprob], offsets: list[int]) -> Json:
    return {
        "tokens": [_spelling(entry) for entry in entries],
        "token_logprobs": [entry.logprob for entry in entries],
        "top_logprobs": [_top_logprobs(entry) for entry in entries],
        "text_offset": offsets,
    }


def _count_characters(token: bytes) -> int:
    """Counts the characters that start in a token: every UTF-8 byte but the continuation bytes, 10xxxxxx."""
    return sum(1 for byte in token if byte >> 6 != 0b10)


def _top_logprobs(entry: Logprob) -> dict[str, float]:
    """Maps the most likely tokens, and the sampled one, to their log probabilities."""
    return {_spelling(candidate): candidate.logprob for candidate in (*entry.top, entry)}


def _spelling(entry: Logprob) -> str:
    """Returns a token's text. Bytes that are not UTF-8 are escaped, since different tokens need different keys."""
    try:
        return entry.token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token)
