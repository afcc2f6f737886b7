"""This module sends a saved request so that its prompt is cached, and as little as possible is generated."""

import json
from dataclasses import dataclass
from http import HTTPStatus
from typing import NamedTuple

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
_TAIL_TOKENS = 100  # llama-server's last checkpoint of a hybrid model may be about so far before the prompt's end


class Usage(NamedTuple):
    """These are an answer's counts of its prompt's tokens. A count that the server did not give is None."""

    prompt_tokens: int | None
    hit_tokens: int | None


class Gaps(NamedTuple):
    """These count the tokens of a prompt that the cache does not hold."""

    unkept_tokens: int
    excluded_tokens: int
    """The request itself asks that these be left out, in explicit mode."""


@dataclass(frozen=True)
class Warmer:
    """Sends requests one at a time, and asks the server what it has kept of each."""

    client: Client
    overrides: Json
    """These fields replace the bodies' own."""
    ttl: float | None
    timeout: float

    def warm(self, request: SavedRequest) -> Usage:
        answer = self._send(request.api, request.body)
        # A hybrid model resumes only at the end of a message, so there one newline more or less loses the whole prompt.
        if request.trimmed_body and self._lacks_checkpoint(request.api, request.trimmed_body):
            self._send(request.api, request.trimmed_body)
        return _read_usage(answer, request.api)

    def gaps(self, request: SavedRequest) -> Gaps | None:
        """Returns what the cache lacks of the prompt now, or None if the server cannot tell, as with an upstream."""
        explanation = self._explain(request.api, request.body)
        if explanation is None:
            return None
        lost = explanation["lost_tokens"]
        unkept = sum(tokens for cause, tokens in lost.items() if cause not in ("recomputed", "not_written"))
        is_only_the_tail = unkept == lost.get("no_snapshot") and unkept <= _TAIL_TOKENS
        return Gaps(0 if is_only_the_tail else unkept, lost.get("not_written", 0))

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

    def _lacks_checkpoint(self, api: Api, body: Json) -> bool:
        explanation = self._explain(api, body)
        return explanation is not None and explanation["lost_tokens"].get("no_snapshot", 0) > 0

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


def _read_usage(answer: Json, api: Api) -> Usage:
    usage = answer.get("usage") or {}
    if api == "messages":  # Anthropic counts the tokens that were read, those that were written, and the rest apart
        parts = [usage.get(f"{kind}input_tokens") for kind in ("", "cache_creation_", "cache_read_")]
        return Usage(sum(part or 0 for part in parts) or None, usage.get("cache_read_input_tokens"))
    field = "input_tokens" if api == "responses" else "prompt_tokens"
    return Usage(usage.get(field), (usage.get(f"{field}_details") or {}).get("cached_tokens"))
