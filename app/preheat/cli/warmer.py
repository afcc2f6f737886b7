"""This module sends a saved request so that its prompt is cached, and as little as possible is generated."""

import json
from dataclasses import dataclass
from http import HTTPStatus

from preheat.cli.client import Client, Json, RequestFailed
from preheat.cli.saved_requests import Api, SavedRequest

_REPLY_FIELDS = (
    "stream",
    "stream_options",
    "background",
    "store",
    "n",
    "best_of",
    "echo",
    "min_tokens",
    "max_tokens",
    "max_completion_tokens",
    "max_output_tokens",
)
"""These fields say how much is generated and how it is delivered. None of them changes the prompt."""
_MIN_OUTPUT_TOKENS = 16  # OpenAI refuses a lower limit on a response
_REFUSALS = (HTTPStatus.BAD_REQUEST, HTTPStatus.UNPROCESSABLE_ENTITY)
_TAIL_TOKENS = 16  # some engines compute a prompt's last few tokens again, however warm it is


@dataclass(frozen=True)
class Warmed:
    """These are the counts for one request's prompt. A count that the server did not give is None."""

    prompt_tokens: int | None
    cached_before: int | None
    uncached_tokens: int | None
    """So many tokens would still miss. Only the server's own engines can tell, and an upstream cannot."""

    @property
    def is_incomplete(self) -> bool:
        return (self.uncached_tokens or 0) > _TAIL_TOKENS


@dataclass(frozen=True)
class Warmer:
    """Sends requests one at a time, and asks the server what it has kept of each."""

    client: Client
    overrides: Json
    """These fields replace the bodies' own."""
    ttl: float | None
    timeout: float

    def warm(self, request: SavedRequest) -> Warmed:
        answer = self._send(request.api, request.body)
        # A hybrid model resumes only at the end of a message, so there one newline more or less loses the whole prompt.
        if request.trimmed_body and self._misses_most(request.api, request.trimmed_body):
            self._send(request.api, request.trimmed_body)
        explanation = self._explain(request.api, request.body)
        uncached_tokens = explanation["prompt_tokens"] - explanation["cached_tokens"] if explanation else None
        return Warmed(*_read_usage(answer, request.api), uncached_tokens)

    def _send(self, api: Api, saved_body: Json) -> Json:
        """Asks for `prewarm`, which generates nothing. An upstream that refuses it is asked for a very short reply."""
        body = {field: value for field, value in (saved_body | self.overrides).items() if field not in _REPLY_FIELDS}
        if api == "responses":
            body["store"] = False
        limit_field = _limit_field(api, saved_body)
        try:
            return self._post(api, body | {limit_field: 1, "prompt_cache_options": self._prewarm_options(body)})
        except RequestFailed as error:
            if error.status not in _REFUSALS:
                raise
        try:
            return self._post(api, body | {limit_field: _MIN_OUTPUT_TOKENS if api == "responses" else 1})
        except RequestFailed as error:
            if (api, error.param) != ("chat/completions", "max_tokens"):
                raise
        return self._post(api, body | {"max_completion_tokens": 1})  # OpenAI's reasoning models take only this limit

    def _prewarm_options(self, body: Json) -> Json:
        saved_options = body.get("prompt_cache_options")
        options = dict(saved_options) if isinstance(saved_options, dict) else {}
        if self.ttl is not None:
            options["ttl"] = f"{self.ttl:.0f}s"
        return options | {"prewarm": True}

    def _post(self, api: Api, body: Json) -> Json:
        return self.client.post(f"/v1/{api}", json.dumps(body), self.timeout)

    def _misses_most(self, api: Api, body: Json) -> bool:
        explanation = self._explain(api, body)
        return explanation is not None and 2 * explanation["cached_tokens"] < explanation["prompt_tokens"]

    def _explain(self, api: Api, body: Json) -> Json | None:
        """Returns what would hit now, or None if the server cannot say that in tokens."""
        try:
            content = json.dumps(body | self.overrides)
            explanation = self.client.post("/cache/explain", content, self.timeout, {"api": api})
        except RequestFailed:
            return None  # the prompt has been sent, and is reported as only that
        return explanation if "cached_tokens" in explanation else None


def _limit_field(api: Api, saved_body: Json) -> str:
    """Returns the field that limits the reply. Chat has two, and the one that was saved is known to be understood."""
    if api == "responses":
        return "max_output_tokens"
    is_newer_field = api == "chat/completions" and saved_body.get("max_completion_tokens")
    return "max_completion_tokens" if is_newer_field else "max_tokens"


def _read_usage(answer: Json, api: Api) -> tuple[int | None, int | None]:
    """Returns the prompt's tokens, and how many of them hit."""
    usage = answer.get("usage") or {}
    if api == "messages":  # Anthropic counts the tokens that were read, those that were written, and the rest apart
        parts = [usage.get(f"{kind}input_tokens") for kind in ("", "cache_creation_", "cache_read_")]
        return sum(part or 0 for part in parts) or None, usage.get("cache_read_input_tokens")
    field = "input_tokens" if api == "responses" else "prompt_tokens"
    return usage.get(field), (usage.get(f"{field}_details") or {}).get("cached_tokens")
