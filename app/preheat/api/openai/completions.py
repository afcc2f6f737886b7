"""`POST /v1/completions`"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated, Any

from pydantic import Field, PlainValidator

from preheat.api.openai.fields import MAX_LOGPROBS, Body, check_alternatives, count_choices, invalid, refuse_unbuilt
from preheat.api.openai.usage import completion_usage
from preheat.api.translator import GenerationTranslator, Json, TranslatorInput
from preheat.chat import MAX_CHOICES, GenerationRequest
from preheat.events import ChatEvent, ChoiceEnded, Finished, Logprob, Started, TextDelta

_Prompt = str | tuple[int, ...]


def _as_prompts(value: Any) -> list[_Prompt]:
    def is_tokens(item: Any) -> bool:
        return isinstance(item, list) and all(type(token) is int for token in item)

    prompts = [value] if isinstance(value, str) or is_tokens(value) else value
    if not (isinstance(prompts, list) and all(isinstance(prompt, str) or is_tokens(prompt) for prompt in prompts)):
        raise ValueError("it must be a string, a list of token ids, or a list of either")
    return [prompt if isinstance(prompt, str) else tuple(prompt) for prompt in prompts]


class CompletionsBody(Body):
    prompt: Annotated[
        list[_Prompt], PlainValidator(_as_prompts, json_schema_input_type=str | list[int] | list[str | list[int]])
    ]
    max_tokens: int = Field(16, ge=0)
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    logprobs: int | None = Field(None, ge=0, le=MAX_LOGPROBS)
    echo: bool = False


def count_completions(fields: Mapping[str, Any]) -> int:
    """Returns how many replies a body asks for: `n` for each of its prompts. A list of token ids is one prompt."""
    prompts = fields.get("prompt")
    if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int):
        return count_choices(fields) * len(prompts)
    return count_choices(fields)


def is_completions_body(fields: Mapping[str, Any]) -> bool:
    return fields.get("prompt") is not None and fields.get("messages") is None


class CompletionsTranslator(GenerationTranslator):
    def __init__(self, source: TranslatorInput) -> None:
        super().__init__(source)
        self._body = body = CompletionsBody.read(source.fields)
        refuse_unbuilt(source.fields, {"suffix": ("",), "best_of": (1, body.n)})
        if len(body.prompt) * body.n > MAX_CHOICES:
            raise invalid("prompt", f"with n, that makes over {MAX_CHOICES} choices")
        check_alternatives(len(body.prompt) * body.n, body.logprobs or 0, "logprobs")
        if body.echo and (body.logprobs is not None or not all(isinstance(prompt, str) for prompt in body.prompt)):
            raise invalid("echo", "it works with text prompts and without logprobs, since a cached prompt has none")
        self._offsets: Counter[int] = Counter()
        self.request = GenerationRequest(
            body.prompt, "prompt", body.n, logprobs=body.logprobs, **body.shared(body.max_tokens)
        )

    def whole(self, events: Sequence[ChatEvent]) -> Json:
        start, *rest, end = events
        assert isinstance(start, Started)
        assert isinstance(end, Finished)
        texts: list[list[TextDelta]] = [[] for _ in range(start.choices)]
        reasons = {event.choice: event.reason for event in rest if isinstance(event, ChoiceEnded)}
        for event in rest:
            if isinstance(event, TextDelta):
                texts[event.choice].append(event)
        choices = []
        for at, own in enumerate(texts):
            text = self._echo(at) + "".join(delta.text for delta in own)
            choices.append(self._choice(at, text, [entry for delta in own for entry in delta.logprobs], reasons[at]))
        return self._completion(choices) | {"usage": completion_usage(end)}

    def chunks(self, event: ChatEvent) -> list[Json]:
        match event:
            case Started(choices=choices) if self._body.echo:
                return [self._completion([self._choice(at, self._echo(at))]) for at in range(choices)]
            case TextDelta(choice, text, logprobs):
                return [self._completion([self._choice(choice, text, logprobs)])]
            case ChoiceEnded(choice, reason):
                return [self._completion([self._choice(choice, "", (), reason)])]
            case Finished() if self._body.stream_options.include_usage:
                return [self._completion([]) | {"usage": completion_usage(event)}]
        return []

    def _echo(self, choice: int) -> str:
        return self._prompt_text(choice) if self._body.echo else ""

    def _prompt_text(self, choice: int) -> str:
        return prompt if isinstance(prompt := self._body.prompt[choice // self._body.n], str) else ""

    def _choice(self, index: int, text: str, entries: Sequence[Logprob] = (), reason: str | None = None) -> Json:
        logprobs: Json | None = None
        if self._body.logprobs is not None:
            offsets = []
            for entry in entries:
                offsets.append(len(self._prompt_text(index)) + self._offsets[index])
                self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in entry.token)  # characters that start in it
            logprobs = {
                "tokens": [_spelling(entry) for entry in entries],
                "token_logprobs": [entry.logprob for entry in entries],
                "top_logprobs": [{_spelling(own): own.logprob for own in (*entry.top, entry)} for entry in entries],
                "text_offset": offsets,
            }
        return {"index": index, "text": text, "logprobs": logprobs, "finish_reason": reason}

    def _completion(self, choices: list[Json]) -> Json:
        head = {"id": f"cmpl-{self.id}", "object": "text_completion", "created": self.created, "model": self.model}
        return head | {"choices": choices}


def _spelling(entry: Logprob) -> str:
    try:
        return entry.token.decode()
    except UnicodeDecodeError:  # these are keys, so they must differ
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in entry.token)
